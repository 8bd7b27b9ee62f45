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
from .config import SEQUENCE_ROWS, STEP_ROWS, STEPPED_TOKENS, shape_of
from .decode.kernel import PersistentKernel, kernel_source
from .mailbox import Mailbox
from .memory import Memory, logit_rows, pass_spans
from .prefill.launches import pass_sources
from .prefill.runner import Passes
from .slots import Slots

DEFAULT_STEPS = 1024
POLL_SECONDS = 20e-6
# Of wide steps. Another thread may hold the GIL for 5 ms, but a new request waits for them all.
QUEUED_SECONDS = 0.012


class KernelExecutor:
    def __init__(
        self, program: Program, weights: Weights, capacity: Capacity, launch: Launch, card: Card
    ) -> None:
        self.name = f"CUDA kernel on {card.name}"
        self.program, self.capacity, self.device, self._card = program, capacity, card.device, card
        self.shape = shape_of(program)
        self.page_tokens = self.shape.page
        formats = weights.formats
        card.compile([kernel_source(program, formats, card), *pass_sources(program, formats, card)])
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
            slots, vocabulary = self.capacity.sequences, self.program.model.vocabulary
            self._mailbox = Mailbox(self._card, slots, steps, vocabulary)
        self.bind()

    def bind(self) -> None:
        """Tells the kernels where the memory is now. No sequence may be running."""
        memory, mailbox, card = self.memory, self._mailbox, self._card
        with card.current():
            memory.bind()
            self._slots = Slots(self.program.model, memory)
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
        is_wide = len(work) > STEP_ROWS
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
                    self.kernel.launch()
                mailbox.read_back()
                while not self._card.is_idle():
                    yield from mailbox.deliver()
                    if should_stop():
                        mailbox.stop.fill_(1)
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
        prompts = [each for each in work if len(each.tokens) > 1]
        is_cut = any(len(each.tokens) == self.chunk for each in prompts)  # and so more will follow
        is_long = is_cut or sum(len(each.tokens) for each in prompts) > STEPPED_TOKENS
        return is_long and self.chunk > SEQUENCE_ROWS

    def _step_widely(self, should_stop: Callable[[], Stop]) -> Iterator[Progress]:
        """Keeps some passes queued behind the first, until a smaller size would serve."""
        mailbox, queued, depth, began = self._mailbox, 1, 2, 0.0
        smaller = max(STEP_ROWS, logit_rows(len(mailbox.sampled)) // 2)
        while queued < mailbox.steps:
            is_idle = self._card.is_idle()
            yield from mailbox.deliver()
            done = int(mailbox.sampled.max())
            live = int((mailbox.sampled >= done - 1).sum())
            if should_stop() or live <= smaller or (is_idle and done < queued):
                return
            if done and not began:
                began, first = time.perf_counter(), done
            elif done and done > first:
                depth = 2 + int(QUEUED_SECONDS * (done - first) / (time.perf_counter() - began))
            while queued < min(mailbox.steps, done + depth):
                self._passes.repeat()
                queued += 1
            time.sleep(POLL_SECONDS)
