"""The host's side of mask.cuh: a thread that makes each mask while the step that needs it runs.

One mask can take 10 ms, so this is not the scheduler's thread.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from ....runtime.card import Card
from ....runtime.structs import Struct
from ...executor import Progress, Setup, Work
from ...text.grammars import Matcher, MatcherPool
from .journal import Array
from .structs import TOKEN_BITS, MaskLine

POLL_SECONDS = 20e-6
PATIENCE_SECONDS = 0.01  # for which a step waits, if all of its sequences have masks
TIMEOUT_SECONDS = 20  # far above any mask, whose work the library bounds
YIELD_SECONDS = 50e-6  # in which a waiting thread can wake and take the GIL

_awake: set["Desk"] = set()


def yield_to_masks() -> None:
    """A busy event loop calls this, or it would starve the masks' thread for a whole step.

    The loop lets go of the GIL for each write, but too briefly for another thread to wake.
    """
    for desk in _awake.copy():
        if desk.has_questions:
            time.sleep(YIELD_SECONDS)


class Owner(NamedTuple):
    setup: weakref.ref[Setup]
    first_ticket: int  # it asks for the mask after the setup's own tokens


class Masks:
    """It takes no memory and starts no thread until a sequence has a constraint."""

    def __init__(self, card: Card, slots: int) -> None:
        self._card, self._slots = card, slots
        self._desk: Desk | None = None

    @property
    def misses(self) -> int:
        return int(self._desk.lines["misses"].sum()) if self._desk else 0

    def open(self, slot: int, setup: Setup, adjustments: Struct) -> None:
        """Asks for a sequence's first mask. No kernel may be using the slot's line."""
        assert setup.matcher
        if self._desk is None:
            self._desk = Desk(self._card, self._slots, setup.matcher.words)
            weakref.finalize(self, self._desk.close)
        desk, line = self._desk, self._desk.lines[slot : slot + 1]
        adjustments.line, adjustments.host_mask = line.ctypes.data, desk.masks[slot].ctypes.data
        adjustments.ticket, adjustments.misses = desk.hand_over(slot, setup), int(line["misses"][0])

    def overdue(self, work: list[Work]) -> Iterator[Progress]:
        """Fails the constrained sequences if the thread is stuck."""
        since = self._desk and self._desk.busy_since
        if since and time.monotonic() - since > TIMEOUT_SECONDS:
            problem = f"a constraint's mask was not ready after {TIMEOUT_SECONDS} s"
            stuck = (each for each in work if each.setup.matcher)
            yield from (
                Progress(each, each.position, error=TimeoutError(problem)) for each in stuck
            )

    def serve(self, work: list[Work]) -> Callable[[], Array] | None:
        """Answers until `rest`, if the run needs masks. The function counts each one's misses."""
        if (desk := self._desk) is None or not any(w.setup.matcher and w.samples for w in work):
            return None
        is_patient = all(each.setup.matcher for each in work)
        desk.lines["patience_ns"] = round(PATIENCE_SECONDS * 1e9) * is_patient
        desk.wake()
        slots, misses = np.array([each.slot for each in work]), desk.lines["misses"].view(np.int64)
        before = misses[slots]
        return lambda: misses[slots] - before

    def rest(self) -> None:
        if self._desk:
            _awake.discard(self._desk)


class Desk:
    """Answers the questions of all slots together, so that a step takes the GIL only twice."""

    def __init__(self, card: Card, slots: int, words: int) -> None:
        line = np.dtype(MaskLine)
        self.lines = card.host_memory(slots * line.itemsize).numpy().view(line)
        self.masks = card.host_memory(4 * slots * words).numpy().view(np.int32).reshape(slots, -1)
        self.busy_since: float | None = None
        self._questions, self._answers = self.lines["question"], self.lines["answer"]
        self._owners: list[Owner | None] = [None] * slots
        self._slots = weakref.WeakKeyDictionary[Matcher | None, int]()
        self._pool, self._bell = MatcherPool(), SimpleQueue[bool]()
        self._thread = threading.Thread(target=self._work, name="rooftop-masks", daemon=True)
        self._thread.start()

    @property
    def is_awake(self) -> bool:
        return self in _awake

    @property
    def has_questions(self) -> bool:
        return bool(np.count_nonzero(self._questions >> np.uint64(TOKEN_BITS) != self._answers))

    def hand_over(self, slot: int, setup: Setup) -> int:
        """A slot's tickets only rise, so a late answer to its last owner counts for nothing."""
        earlier = self._slots.get(setup.matcher, slot)  # from which it was preempted
        if (other := self._setup_of(self._owners[earlier])) and other.matcher is setup.matcher:
            self._owners[earlier] = None
        ticket = (int(self._questions[slot]) >> TOKEN_BITS) + 1
        self._owners[slot], self._slots[setup.matcher] = Owner(weakref.ref(setup), ticket), slot
        self._questions[slot] = ticket << TOKEN_BITS
        return ticket

    def wake(self) -> None:
        if not self.is_awake:
            _awake.add(self)
            self._bell.put(True)

    def close(self) -> None:
        _awake.discard(self)
        self._bell.put(False)
        if self._thread is not threading.current_thread():
            self._thread.join(1)  # Python must not end while it is inside the library

    def _work(self) -> None:
        while self._bell.get():
            while self.is_awake:
                if not self._answer():
                    time.sleep(POLL_SECONDS)

    def _answer(self) -> bool:
        questions = self._questions.copy()  # before the owners, which change first
        tickets = questions >> np.uint64(TOKEN_BITS)
        if not len(slots := (tickets != self._answers).nonzero()[0]):
            return False
        self.busy_since, rows = time.monotonic(), dict[Matcher, int]()
        for slot, question in zip(slots.tolist(), questions[slots].tolist(), strict=True):
            ticket, token = divmod(question, 1 << TOKEN_BITS)
            setup = self._setup_of(owner := self._owners[slot])
            if owner and setup and setup.matcher and (new := ticket - owner.first_ticket) >= 0:
                setup.matcher.follow(
                    [token] if new else setup.generated, len(setup.generated) + new
                )
                rows[setup.matcher] = slot
        self._pool.fill(rows, self.masks)
        self._answers[slots], self.busy_since = tickets[slots], None
        return True

    @staticmethod
    def _setup_of(owner: Owner | None) -> Setup | None:
        return None if owner is None else owner.setup()
