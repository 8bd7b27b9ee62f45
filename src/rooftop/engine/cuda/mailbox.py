"""The memory through which the host and running kernels talk."""

import ctypes
import itertools
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from ...runtime.card import Card
from ..executor import Progress, Work
from ..reference.sampling import ranked_count
from .config import SEQUENCE_ROWS, STEP_ROWS, round_up
from .decode.structs import Control
from .flight import MOST_RUNS, Run
from .sampler.journal import Journal
from .sampler.structs import Sequence
from .staging import Staging

LINE_BYTES = 256  # so that the arrival counter has a cache line to itself
JOURNAL_ENTRIES = 1 << 16


class Mailbox:
    """A run's sequences go up in one copy and come back in one. Tokens come by the journal."""

    def __init__(self, card: Card, slots: int, steps: int, vocabulary: int) -> None:
        sizes = {
            "control": ctypes.sizeof(Control),
            "arrivals": 8,
            "tokens": 4 * STEP_ROWS * SEQUENCE_ROWS,
            "sequences": ctypes.sizeof(Sequence) * max(slots, STEP_ROWS),
        }
        lengths = [round_up(size, LINE_BYTES) for size in sizes.values()]
        staging = self._staging = Staging(card, sum(lengths))
        self.stop = (stop := card.host_memory(4)).numpy()
        self.buffers = dict(zip(sizes, staging.device.split(lengths), strict=True), stop=stop)
        control, arrivals, tokens, sequences = (p.numpy() for p in staging.host.split(lengths))
        self.control, self._counters = Control.from_buffer(control), (control, arrivals)
        self._tokens = tokens.view(np.int32)
        self.sequences = sequences[: sizes["sequences"]].view(np.dtype(Sequence))
        self._first_sequence = sum(lengths[:-1])
        entries = max(JOURNAL_ENTRIES, STEP_ROWS * (steps + 1))
        self._journals = itertools.cycle([Journal(card, entries) for _ in range(MOST_RUNS)])
        self._most_steps, self._vocabulary = steps, vocabulary

    def post(self, work: list[Work], records: npt.NDArray[np.void], has_pass: bool) -> Run:
        """Only the passes of the run before may be running.

        With a pass, a sequence's record starts at its last token.
        """
        counts = np.array([len(each.tokens) for each in work])
        ends = counts + [each.position for each in work]
        records["length"], records["limit"] = ends, [each.limit for each in work]
        records["newest"] = [each.tokens[-1] for each in work]
        records["position"] = ends - (1 if has_pass else counts)
        if has_pass:
            records["row"] = np.cumsum(counts) - 1
        elif counts.max() > 1:
            self._tokens[: counts.sum()] = [token for each in work for token in each.tokens]
            origins = np.cumsum(counts) - ends  # where each one's position 0 would be
            records["tokens"] = self.buffers["tokens"].data_ptr() + 4 * origins

        journal = next(self._journals)
        steps = min(self._most_steps, journal.size // len(work) - 1)
        lengths = np.minimum(records["limit"] - ends, steps)
        tops = [ranked_count(each.setup.sampling, self._vocabulary) for each in work]
        records["journal"], records["rankings"] = journal.open(lengths, tops)

        for counter in (self.stop, *self._counters):
            counter.fill(0)
        self.control.steps_left = steps - has_pass
        idle = self.sequences[len(work) : STEP_ROWS]
        idle["position"] = idle["length"] = 0
        idle["row"], self.sequences[: len(work)] = -1, records
        self._size = self._first_sequence + max(len(work), STEP_ROWS) * self.sequences.itemsize
        self._staging.upload(self._size)
        return Run(work, ends, lengths, journal)

    def read_back(self) -> None:
        """Queues the copy that brings `control` and `sequences` up to date."""
        self._staging.read_back(self._size)

    def rearm(self) -> None:
        """Queues what must come between two launches of the persistent kernel."""
        self.read_back()
        self.buffers["arrivals"].zero_()

    def conclude(self, run: Run) -> Iterator[Progress]:
        """Reports on the sequences that sampled nothing. The kernels must have been read back."""
        for number in np.flatnonzero(run.sampled == 0).tolist():
            yield Progress(run.work[number], int(self.sequences["position"][number]))
