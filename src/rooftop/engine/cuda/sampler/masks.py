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
from .structs import MASKED_DRAFTS, NO_MORE_MASKS, TOKEN_BITS, TRAIL, MaskLine

POLL_SECONDS = 20e-6
PATIENCE_SECONDS = 0.01  # for which a step waits, if all of its sequences have masks
TIMEOUT_SECONDS = 20  # far above any mask, whose work the library bounds
YIELD_SECONDS = 50e-6  # in which a waiting thread can wake and take the GIL
TICKET = 1 << TOKEN_BITS  # its unit, in a word that has a token too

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


class Lookahead(NamedTuple):
    ticket: int
    depth: int  # the drafts that the matcher has taken
    matcher: Matcher


class Masks:
    """It takes no memory and starts no thread until a sequence has a constraint."""

    def __init__(self, card: Card, slots: int, drafts: bool) -> None:
        self._card, self._slots, self._drafts = card, slots, drafts
        self._desk: Desk | None = None

    @property
    def misses(self) -> int:
        return int(self._desk.lines["misses"].sum()) if self._desk else 0

    def open(self, slot: int, setup: Setup, adjustments: Struct) -> None:
        """Asks for a sequence's first mask. No kernel may be using the slot's line."""
        assert setup.matcher
        if self._desk is None:
            self._desk = Desk(
                self._card, self._slots, 1 + MASKED_DRAFTS * self._drafts, setup.matcher.words
            )
            weakref.finalize(self, self._desk.close)
        desk, line = self._desk, self._desk.lines[slot : slot + 1]
        adjustments.line, adjustments.host_mask = line.ctypes.data, desk.masks[slot].ctypes.data
        adjustments.host_mask_words = desk.masks.shape[2]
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

    def serve(self, work: list[Work], is_wide: bool) -> Callable[[], Array] | None:
        """Answers until `rest`, if the run needs masks. The function counts each one's misses."""
        if (desk := self._desk) is None or not any(w.setup.matcher and w.samples for w in work):
            return None
        is_patient = all(each.setup.matcher for each in work)
        desk.lines["patience_ns"] = round(PATIENCE_SECONDS * 1e9) * is_patient
        desk.drafting = [w.slot for w in work if w.setup.matcher and self._drafts and not is_wide]
        desk.wake()
        slots, misses = np.array([each.slot for each in work]), desk.lines["misses"].view(np.int64)
        before = misses[slots]
        return lambda: misses[slots] - before

    def rest(self) -> None:
        if self._desk:
            _awake.discard(self._desk)


class Desk:
    """Answers the questions of all slots together, so that a step takes the GIL only twice."""

    def __init__(self, card: Card, slots: int, rows: int, words: int) -> None:
        line = np.dtype(MaskLine)
        self.lines = card.host_memory(slots * line.itemsize).numpy().view(line)
        memory = card.host_memory(4 * slots * rows * words).numpy().view(np.int32)
        self.masks = memory.reshape(slots, rows, words)  # of a slot's token, and of its drafts
        self._rows = memory.reshape(-1, words)
        self.drafting: list[int] = []  # the slots that may have drafts
        self._lookaheads: dict[int, Lookahead] = {}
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
        is_open = np.count_nonzero(self._questions >> np.uint64(TOKEN_BITS) != self._answers)
        return bool(is_open) or any(map(self._awaits_draft_mask, self.drafting))

    def hand_over(self, slot: int, setup: Setup) -> int:
        """A slot's tickets only rise, so a late answer to its last owner counts for nothing."""
        earlier = self._slots.get(setup.matcher, slot)  # from which it was preempted
        if (other := self._setup_of(self._owners[earlier])) and other.matcher is setup.matcher:
            self._owners[earlier] = None
        ticket = (int(self._questions[slot]) >> TOKEN_BITS) + 1
        self._owners[slot], self._slots[setup.matcher] = Owner(weakref.ref(setup), ticket), slot
        self.lines["forced"][slot] = 0  # whose tickets lie ahead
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
                if not (self._answer() or self._answer_drafts()):
                    time.sleep(POLL_SECONDS)
            self._lookaheads.clear()

    def _answer(self) -> bool:
        questions = self._questions.copy()  # before the owners, which change first
        tickets = questions >> np.uint64(TOKEN_BITS)
        if not len(slots := (tickets != self._answers).nonzero()[0]):
            return False
        self.busy_since, asking = time.monotonic(), dict[int, Matcher]()
        for slot, question in zip(slots.tolist(), questions[slots].tolist(), strict=True):
            ticket, token = divmod(question, TICKET)
            setup = self._setup_of(owner := self._owners[slot])
            if owner and setup and setup.matcher and (new := ticket - owner.first_ticket) >= 0:
                tokens = [token] if new else setup.generated
                if new > 1 and (skipped := ticket - 1 - self._answers.item(slot)):
                    if (trail := self._trail(slot, range(ticket - skipped, ticket))) is None:
                        tickets[slot] = self._answers[slot]  # it is still on its way
                        continue
                    tokens = [*trail, token]
                setup.matcher.follow(tokens, len(setup.generated) + new)
                asking[slot] = setup.matcher
        self._pool.fill({each: self._row(slot, 0) for slot, each in asking.items()}, self._rows)
        for slot in asking.keys() & self.drafting:
            for ticket, token in enumerate(asking[slot].forced()[:TRAIL], tickets.item(slot) + 1):
                self.lines["forced"][slot, ticket % TRAIL] = ticket * TICKET + token
        self._answers[slots], self.busy_since = tickets[slots], None
        return True

    def _trail(self, slot: int, tickets: range) -> list[int] | None:
        """Returns the tokens of these earlier questions, if they have all arrived."""
        words = [self._word("trail", slot, each % TRAIL) for each in tickets]
        return [token for _, token in words] if [t for t, _ in words] == list(tickets) else None

    def _answer_drafts(self) -> bool:
        """Makes the mask of each slot's next draft. Only a copy of its matcher sees a draft."""
        taken = {slot: each for slot in self.drafting if (each := self._take_draft(slot))}
        if not taken:
            return False
        self.busy_since = time.monotonic()
        rows = {each.matcher: self._row(slot, each.depth) for slot, each in taken.items()}
        self._pool.fill({each: row for each, row in rows.items() if not each.error}, self._rows)
        for slot, (ticket, depth, matcher) in taken.items():
            answer = depth - 1 + NO_MORE_MASKS if matcher.error else depth
            self.lines["draft_answer"][slot] = ticket * TICKET + answer
        self.busy_since = None
        return True

    def _take_draft(self, slot: int) -> Lookahead | None:
        ticket, owner = self._answers.item(slot), self._owners[slot]
        setup, ahead = self._setup_of(owner), self._lookaheads.get(slot)
        if not (owner and setup and setup.matcher) or ticket < owner.first_ticket:
            return None
        if ahead is None or ahead.ticket != ticket:
            ahead = Lookahead(ticket, 0, setup.matcher)
        if ahead.depth == MASKED_DRAFTS or ahead.matcher.error:
            return None
        drafted, token = self._word("drafts", slot, ahead.depth)
        if drafted != ticket:
            return None
        matcher = ahead.matcher if ahead.depth else ahead.matcher.copy()
        matcher.take(token)
        self._lookaheads[slot] = Lookahead(ticket, ahead.depth + 1, matcher)
        return self._lookaheads[slot]

    def _awaits_draft_mask(self, slot: int) -> bool:
        ticket, (answered, masks) = int(self._answers[slot]), self._word("draft_answer", slot)
        masks *= answered == ticket
        return masks < MASKED_DRAFTS and self._word("drafts", slot, masks)[0] == ticket

    def _word(self, field: str, *place: int) -> tuple[int, int]:
        """Returns its ticket and the rest."""
        return divmod(int(self.lines[field][place]), TICKET)

    def _row(self, slot: int, depth: int) -> int:
        return slot * len(self.masks[slot]) + depth

    @staticmethod
    def _setup_of(owner: Owner | None) -> Setup | None:
        return None if owner is None else owner.setup()
