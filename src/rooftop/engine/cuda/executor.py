"""The executor on a GPU. It takes each run by the faster of two paths, which give the same bits.

The persistent kernel takes steps of a few rows. Prompts and wider steps go through passes.
"""

import time
from collections.abc import Callable, Generator, Iterator

from ...runtime.card import Card
from ..capacity import Capacity, Room
from ..executor import PROMISED, Plan, Progress, Stop, Work
from ..kv import try_resize
from ..options import PASS_ROWS, Launch
from ..parking import Parking
from ..program import Program
from ..weights.binding import Parts, Weights
from ..weights.formats import Format
from . import slots
from .config import SEQUENCE_ROWS, STEP_ROWS, shape_of
from .decode.kernel import SLICE_SECONDS, PersistentKernel, kernel_source
from .flight import POLL_SECONDS, Flight, Run
from .mailbox import Mailbox
from .memory import Memory, body_rows
from .prefill.launches import pass_sources
from .prefill.runner import Passes
from .sampler.masks import Masks
from .turns import Turn

DEFAULT_STEPS = 1024
NARROW_CHOICES = {8: 72, STEP_ROWS: 40}  # of an expert by a row, in steps of up to so many rows


class KernelExecutor:
    def __init__(
        self, program: Program, weights: Weights, capacity: Capacity, launch: Launch, card: Card
    ) -> None:
        self.name = f"CUDA kernel on {card.name}"
        self.program, self.capacity, self.device, self._card = program, capacity, card.device, card
        self.shape = shape_of(program)
        self.page_tokens, self.narrow_rows = self.shape.page, narrow_rows(program)
        formats = weights.formats
        of_passes = pass_sources(program, formats, card)
        card.compile([kernel_source(program, formats, card), *of_passes, slots.SOURCE])
        self.kernel = PersistentKernel(program, formats, card)
        card.wait_for_current_stream()
        with card.current():  # so that PyTorch reuses what we free only after our kernels
            self.memory = Memory(program, formats, capacity, card.device)
        self._flight, self._turn = Flight(card), Turn(card.device)
        self._masks = Masks(card, capacity.sequences, drafts=bool(program.model.drafter))
        self._parking = Parking(card.device, card.large_host_memory)
        self._fill(weights.parts)
        self.configure(launch)
        self._prepare()

    @property
    def late_masks(self) -> int:
        return self._masks.misses

    def configure(self, launch: Launch, script: slots.Script | None = None) -> None:
        """Changes the launch, on which no matrix and no kernel depends."""
        self._launch, self._script, self.chunk = launch, script, launch.chunk or PASS_ROWS
        steps = 1 if launch.per_phase else launch.steps or DEFAULT_STEPS
        with self._card.current():
            vocabulary = self.program.model.vocabulary
            self._mailbox = Mailbox(self._card, self.capacity.sequences, steps, vocabulary)
        self.bind()

    def bind(self) -> None:
        """Tells the kernels where the memory is now, and forgets the slots. Nothing may run."""
        memory, mailbox, card = self.memory, self._mailbox, self._card
        with card.current():
            memory.bind()
            self._slots = slots.Slots(self.program.model, memory, self._masks, card, self._script)
            self.kernel.bind(memory, mailbox, self._launch)
            blocks = self.kernel.blocks
            self._passes = Passes(self.program, self.capacity, memory, mailbox, card, blocks)
            card.synchronize()

    def grow(self, room: Room) -> bool:
        with self._card.current():
            if self.memory.growth_bytes(room) > self._card.free_bytes():
                return False
            has_grown = try_resize(self.memory.resize, self.memory.room, room)
        self.bind()
        return has_grown

    def sleep(self, keeps_weights: bool) -> None:
        with self._card.current():
            spared = self.memory.weights(of_drafter=True)  # which no update will bring back
            self._parking.park(spared + self.memory.weights(), keeps_weights, len(spared))
            self._vacate()

    def wake(self) -> None:
        with self._card.current():
            try:
                self._parking.restore()
                self.memory.acquire()
                self.bind()
                self._prepare()
            except BaseException:
                self._vacate()
                raise
        self._parking.leave()

    def update(self, parts: Parts) -> None:
        """The graphs are kept, unless a matrix has moved."""
        places = self._places_of_matrices()
        try:
            self._fill(parts)
        except BaseException:
            own = self.program.needed_names()
            of_drafter = [] if own >= parts.keys() else self.memory.weights(of_drafter=True)
            with self._card.current():  # a matrix that is half packed could not even be read
                for tensor in self.memory.weights() + of_drafter:
                    tensor.zero_()
            raise
        finally:
            if self._places_of_matrices() != places:
                self.bind()

    def run(
        self, work: list[Work], should_stop: Callable[[], Stop], plan: Plan
    ) -> Generator[Progress, None, None]:
        with self._card.current():
            try:
                while work and (yield from self._take(work, should_stop)):
                    work = plan(self._flight.runs[-1].promises())
                yield from self._flight.land()
            finally:  # whatever happened, the kernels must be gone before their memory is reused
                self._flight.forget()
                self._turn.end_passes()
                self._mailbox.stop.fill(1)
                self._card.synchronize()
                self._masks.rest()

    def _take(
        self, work: list[Work], should_stop: Callable[[], Stop]
    ) -> Generator[Progress, None, bool]:
        """Makes a run of one plan, and says whether it has left passes for the next to follow."""
        work = sorted(work, key=lambda each: len(each.tokens) > 1)
        mailbox, flight = self._mailbox, self._flight
        is_wide = len(work) > self.narrow_rows
        has_pass = is_wide or self._prompts_need_pass(work)
        if not has_pass and any(each.tokens[0] == PROMISED for each in work):
            return False  # only a pass can take a token from the card
        if failures := list(self._masks.overdue(work)) or list(self._slots.open(work)):
            yield from failures
            return False
        self._slots.update_pages(work)
        self._slots.copy_states(work)
        records = self._slots.records(work)
        flight.runs.append(run := mailbox.post(work, records, has_pass))
        run.count_misses = self._masks.serve(work, is_wide)
        if has_pass:
            self._turn.begin_passes()
            yield from self._passes.start(work, records["pages"], self._slots.stages(work))

        # The result of one that samples nothing is handed over only at the run's end.
        goes_on = run.steps > 1 and all(each.samples for each in work)
        if has_pass and (is_wide or not goes_on):
            yield from self._step_widely(run, should_stop if goes_on else lambda: Stop.SOON)
            return run.count_misses is None  # a late mask would break a promise
        yield from self._step_narrowly(run, should_stop)
        mailbox.read_back()
        yield from flight.land()
        if fault := mailbox.control.fault:
            self.memory.step_buffers["span_tickets"].zero_()
            raise TimeoutError(self.kernel.explain(fault))
        yield from mailbox.conclude(run)
        return False

    def _prepare(self) -> None:
        with self._card.current():
            self._passes.prepare(range(self.narrow_rows + 1, self.capacity.sequences + 1))

    def _vacate(self) -> None:
        for name in "_slots", "_passes":  # which `bind` makes
            vars(self).pop(name, None)
        self.memory.release()
        self._parking.vacate()

    def _places_of_matrices(self) -> list[tuple[int, Format]]:
        return [(m.data.data_ptr(), m.format) for m in self.memory.operands.matrices.values()]

    def _fill(self, parts: Parts) -> None:
        with self._card.current():
            try:
                self.memory.operands.fill(parts)
                self.memory.bind()
            finally:  # the caller may free or change its tensors
                self._card.synchronize()

    def _prompts_need_pass(self, work: list[Work]) -> bool:
        if any(each.scored or each.snapshot for each in work):
            return True
        prompts = [len(each.tokens) for each in work if len(each.tokens) > 1]
        # Two steps are quicker than a pass, unless further chunks are to come.
        is_long = sum(prompts) > 2 * self.narrow_rows or self.chunk in prompts
        return is_long and self.chunk > SEQUENCE_ROWS

    def _step_narrowly(self, run: Run, should_stop: Callable[[], Stop]) -> Iterator[Progress]:
        """Launches the persistent kernel, and halfway through its slice of time the next."""
        mailbox, launched, due = self._mailbox, 0, 0.0
        self._turn.give_way()
        while not launched or not self._card.is_idle():
            is_due = launched < mailbox.control.slices + 2 and time.monotonic() > due
            if not launched or (is_due and not self._turn.is_wanted):
                if launched:
                    mailbox.rearm()
                self.kernel.launch()
                due, launched = time.monotonic() + SLICE_SECONDS / 2, launched + 1
            yield from self._flight.deliver()
            if run.sampled.any():
                self._turn.end_passes()
            if should_stop():
                mailbox.stop.fill(1)
                return
            time.sleep(POLL_SECONDS)

    def _step_widely(self, run: Run, should_stop: Callable[[], Stop]) -> Iterator[Progress]:
        """Repeats a run's first pass until a smaller size would serve. The last stays queued."""
        flight, rows = self._flight, body_rows(len(run.work))
        while True:
            flight.note_pass()
            yield from flight.wait_for_room()
            if (live := run.live) <= self.narrow_rows or body_rows(live) < rows or should_stop():
                break
            self._passes.repeat()
        yield from flight.wait_for_older_runs()


def narrow_rows(program: Program) -> int:
    """Returns the most sequences for which the persistent kernel is the faster path.

    It multiplies every row by every expert that some row chose, and a pass only those that did.
    """
    chosen = max((phase.experts.chosen for phase in program.products() if phase.experts), default=1)
    return max(min(rows, choices // chosen) for rows, choices in NARROW_CHOICES.items())
