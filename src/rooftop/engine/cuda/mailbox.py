"""The memory through which the host and running kernels talk."""

import ctypes
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch

from ...runtime.card import Card
from ..executor import Progress, Work, not_finite_error
from ..reference.sampling import NOT_FINITE
from .config import SEQUENCE_ROWS, STEP_ROWS, round_up
from .decode.structs import Control
from .sampler.journal import Journal
from .sampler.structs import Sequence

LINE_BYTES = 256  # so that the arrival counter has a cache line to itself
JOURNAL_ENTRIES = 1 << 16


class Mailbox:
    """A run's sequences go up in one copy and come back in one. Tokens come by the journal."""

    def __init__(self, card: Card, slots: int, steps: int, vocabulary: int) -> None:
        sizes = {
            "control": ctypes.sizeof(Control),
            "arrivals": 4,
            "tokens": 4 * STEP_ROWS * SEQUENCE_ROWS,
            "sequences": ctypes.sizeof(Sequence) * max(slots, STEP_ROWS),
        }
        lengths = [round_up(size, LINE_BYTES) for size in sizes.values()]
        self._staged = card.host_memory(sum(lengths))
        self._uploaded = torch.zeros_like(self._staged, device=card.device)
        self.stop = card.host_memory(4)
        self.buffers = dict(zip(sizes, self._uploaded.split(lengths), strict=True), stop=self.stop)
        control, arrivals, tokens, sequences = (p.numpy() for p in self._staged.split(lengths))
        self.control, self._counters = Control.from_buffer(control), (control, arrivals)
        self._tokens = tokens.view(np.int32)
        self.sequences = sequences[: sizes["sequences"]].view(np.dtype(Sequence))
        self._first_sequence = sum(lengths[:-1])
        self._journal = Journal(card, max(JOURNAL_ENTRIES, STEP_ROWS * (steps + 1)))
        self._most_steps, self._vocabulary = steps, vocabulary

    def post(self, work: list[Work], records: npt.NDArray[np.void], has_pass: bool) -> None:
        """No kernel may be running. With a pass, a sequence's record starts at its last token."""
        self._slots = [each.slot for each in work]
        self._ends = np.array([each.end for each in work])
        counts = np.array([len(each.tokens) for each in work])
        records["length"], records["limit"] = self._ends, [each.limit for each in work]
        records["newest"] = [each.tokens[-1] for each in work]
        records["position"] = self._ends - (1 if has_pass else counts)
        if has_pass:
            records["row"] = np.cumsum(counts) - 1
        elif counts.max() > 1:
            self._tokens[: counts.sum()] = [token for each in work for token in each.tokens]
            origins = np.cumsum(counts) - self._ends  # where each one's position 0 would be
            records["tokens"] = self.buffers["tokens"].data_ptr() + 4 * origins

        steps = min(self._most_steps, self._journal.size // len(work) - 1)
        lengths = np.minimum(records["limit"] - self._ends, steps)
        tops = [min(each.setup.sampling.top_logprobs, self._vocabulary) for each in work]
        records["journal"], records["rankings"] = self._journal.open(lengths, tops)
        self.sampled = np.zeros(len(work), np.int64)  # tokens that have arrived, of each
        self.steps = int(lengths.max())  # the most that any can sample

        self.stop.zero_()
        for counter in self._counters:
            counter.fill(0)
        self.control.steps_left = steps - has_pass
        idle = self.sequences[len(work) : STEP_ROWS]
        idle["position"] = idle["length"] = 0
        idle["row"], self.sequences[: len(work)] = -1, records
        self._size = self._first_sequence + max(len(work), STEP_ROWS) * self.sequences.itemsize
        self._uploaded[: self._size].copy_(self._staged[: self._size], non_blocking=True)

    def read_back(self) -> None:
        """Queues the copy that brings `control` and `sequences` up to date."""
        self._staged[: self._size].copy_(self._uploaded[: self._size], non_blocking=True)

    def rearm(self) -> None:
        """Queues what must come between two launches of the persistent kernel."""
        self.read_back()
        self.buffers["arrivals"].zero_()

    def deliver(self) -> Iterator[Progress]:
        """Hands over the tokens that have arrived."""
        for number, samples in self._journal.read():
            self.sampled[number] += len(samples)
            position = int(self._ends[number] + self.sampled[number]) - 1
            if samples[-1].token == NOT_FINITE:
                yield Progress(self._slots[number], position, samples[:-1], (), not_finite_error())
            else:
                yield Progress(self._slots[number], position, samples)

    def conclude(self) -> Iterator[Progress]:
        """Reports on the sequences that sampled nothing. The kernels must have been read back."""
        for number in np.flatnonzero(self.sampled == 0).tolist():
            yield Progress(self._slots[number], int(self.sequences["position"][number]))
