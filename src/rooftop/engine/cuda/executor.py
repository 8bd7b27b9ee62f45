"""The executor on a GPU. It takes each run by the faster of two paths, which give the same bits.

The persistent kernel takes steps of a few rows. Prompts and wider steps go through passes.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator
from itertools import accumulate

from ...runtime.card import Card
from ..capacity import Capacity
from ..executor import Progress, Stop, Work
from ..options import PASS_ROWS, Launch
from ..program import Program
from ..weights.binding import Parts, Weights
from . import slots
from .config import SEQUENCE_ROWS, STEP_ROWS, shape_of
from .decode.kernel import SLICE_SECONDS, PersistentKernel, kernel_source
from .mailbox import Mailbox
from .memory import Memory, pass_spans
from .prefill.launches import pass_sources
from .prefill.runner import Passes, body_rows

DEFAULT_STEPS = 1024
NARROW_CHOICES = 72  # of an expert by a row
POLL_SECONDS, WIDE_POLL_SECONDS = 20e-6, 500e-6
# Of wide steps. Another thread may hold the GIL for 5 ms, but a new request waits for them all.
QUEUED_SECONDS = 0.012


class KernelExecutor:
    def __init__(
        self, program: Program, weights: Weights, capacity: Capacity, launch: Launch, card: Card
    ) -> None:
        self.name = f"CUDA kernel on {card.name}"
        self.program, self.capacity, self.device, self._card = program, capacity, card.device, card
        self.shape = shape_of(program)
        self.page_tokens, self._narrow = self.shape.page, narrow_rows(program)
        formats = weights.formats
        of_passes = pass_sources(program, formats, card)
        card.compile([kernel_source(program, formats, card), *of_passes, slots.SOURCE])
        self.kernel = PersistentKernel(program, formats, card)
        self.memory = Memory(program, formats, capacity, card.device)
        self.memory.operands.fill(weights.parts)
        card.wait_for_current_stream()
        self.configure(launch)

    def configure(self, launch: Launch) -> None:
        """No matrix and no kernel depends on the launch."""
        self._launch, self.chunk = launch, launch.chunk or PASS_ROWS
        steps = 1 if launch.per_phase else launch.steps or DEFAULT_STEPS
        with self._card.current():
            vocabulary = self.program.model.vocabulary
            self._mailbox = Mailbox(self._card, self.capacity.sequences, steps, vocabulary)
        self.bind()

    def bind(self) -> None:
        """Tells the kernels where the memory is now. No sequence may be running."""
        memory, mailbox, card = self.memory, self._mailbox, self._card
        with card.current():
            memory.bind()
            self._slots = slots.Slots(self.program.model, memory, card)
            self.kernel.bind(memory, mailbox, self._launch)
            blocks = self.kernel.blocks
            self._passes = Passes(self.program, self.capacity, memory, mailbox, card, blocks)
            card.synchronize()

    def update(self, parts: Parts) -> None:
        with self._card.current():
            self.memory.operands.fill(parts)
        self.bind()

    def run(
        self, work: list[Work], should_stop: Callable[[], Stop]
    ) -> Generator[Progress, None, None]:
        work, mailbox = sorted(self._fitting(work), key=lambda w: len(w.tokens) > 1), self._mailbox
        is_wide = len(work) > self._narrow
        has_pass = is_wide or self._prompts_need_pass(work)
        with self._card.current():
            try:
                self._slots.prepare(work)
                mailbox.post(work, records := self._slots.records(work), has_pass)
                if has_pass:
                    yield from self._passes.start(work, records["pages"])
                # The result of one that samples nothing is handed over only at the run's end.
                goes_on = mailbox.steps > 1 and all(each.samples for each in work)
                if is_wide and goes_on:
                    yield from self._step_widely(should_stop)
                elif goes_on or not has_pass:
                    yield from self._step_narrowly(should_stop)
                mailbox.read_back()
                while not self._card.is_idle():
                    yield from mailbox.deliver()
                    time.sleep(POLL_SECONDS)
            finally:  # whatever happened, the kernels must be gone before their memory is reused
                mailbox.stop.fill_(1)
                self._card.synchronize()
            yield from mailbox.deliver()
            if fault := mailbox.control.fault:
                self.memory.step_buffers["span_tickets"].zero_()
                raise TimeoutError(self.kernel.explain(fault))
            yield from mailbox.conclude()

    def _fitting(self, work: list[Work]) -> list[Work]:
        """Sequences that share long prefixes can have more spans than a pass has room for."""
        spans = list(accumulate(self.shape.spans(each.limit) for each in work))
        return work[: bisect_right(spans, pass_spans(self.shape, self.capacity))]

    def _prompts_need_pass(self, work: list[Work]) -> bool:
        if any(each.scored for each in work):
            return True
        prompts = [len(each.tokens) for each in work if len(each.tokens) > 1]
        # Two steps are quicker than a pass, unless further chunks are to come.
        is_long = sum(prompts) > 2 * self._narrow or self.chunk in prompts
        return is_long and self.chunk > SEQUENCE_ROWS

    def _step_narrowly(self, should_stop: Callable[[], Stop]) -> Iterator[Progress]:
        """Launches the persistent kernel, and halfway through its slice of time the next."""
        mailbox, launched, due = self._mailbox, 0, 0.0
        while not launched or not self._card.is_idle():
            if not launched or (launched < mailbox.control.slices + 2 and time.monotonic() > due):
                if launched:
                    mailbox.rearm()
                self.kernel.launch()
                due, launched = time.monotonic() + SLICE_SECONDS / 2, launched + 1
            yield from mailbox.deliver()
            if should_stop():
                mailbox.stop.fill_(1)
                return
            time.sleep(POLL_SECONDS)

    def _step_widely(self, should_stop: Callable[[], Stop]) -> Iterator[Progress]:
        """Keeps some passes queued behind the first, until a smaller size would serve."""
        mailbox, queued, depth, rows = self._mailbox, 1, 2, body_rows(len(self._mailbox.sampled))
        first: tuple[int, float] | None = None  # steps done, and when
        while queued < mailbox.steps:
            is_idle = self._card.is_idle()
            yield from mailbox.deliver()
            done, now = int(mailbox.sampled.max()), time.monotonic()
            live = int((mailbox.sampled >= done - 1).sum())
            has_shrunk = live <= self._narrow or body_rows(live) < rows
            if has_shrunk or (is_idle and done < queued) or should_stop():
                return
            if first is None:
                first = (done, now) if done else None
            elif done > first[0]:
                depth = 2 + int(QUEUED_SECONDS * (done - first[0]) / (now - first[1]))
            while queued < min(mailbox.steps, done + depth):
                self._passes.repeat()
                queued += 1
            time.sleep(WIDE_POLL_SECONDS)


def narrow_rows(program: Program) -> int:
    """The persistent kernel is the faster path for up to this many sequences.

    It multiplies every row by every expert that some row chose, and a pass only those that did.
    """
    chosen = max((phase.experts.chosen for phase in program.products() if phase.experts), default=1)
    return max(1, min(STEP_ROWS, NARROW_CHOICES // chosen))
