"""Which requests run, which pages they hold and how much each reads. Calls get equal shares.

A request starts with the pages for its prompt, and gets more as it grows. When there are none and
the pool cannot grow, the youngest of the call with the most running goes back to the queue, to be
computed again from its tokens. That is never the oldest unless it is alone, so every request ends.

Unless pages are short, a plan looks only at requests that started, ended or reached a new page.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from ..capacity import Capacity, Room, states_for
from ..executor import Progress, Promises, Work
from ..options import PASS_ROWS
from ..program import Program
from .cache import Cache, Match
from .growth import Growth
from .lending import Lender
from .pages import PagePool
from .queue import Queue
from .readiness import Readiness
from .request import Command, Listener, Request, Ticket

# Rows of prompts bound the pause between another sequence's tokens. A wide step is long anyway.
ROWS_BESIDE_DECODING = 512
ROWS_A_DECODER = 32


class MustLand(Exception):
    """The plan cannot be made while work is in flight. Make it again once there is none."""


class Policy:
    def __init__(
        self,
        program: Program,
        capacity: Capacity,
        page_tokens: int,
        keeps_prefixes: bool,
        grow: Callable[[Room], bool],
    ) -> None:
        room = self._first_room = capacity.first_room(program, page_tokens)
        groups = zip(room.pages, program.caches, strict=True)
        pools = [PagePool(pages, page_tokens, group.mixer.window) for pages, group in groups]
        self.cache = Cache(pools, room.states, page_tokens, keeps_prefixes)
        self.waiting = Queue()
        self.running: list[Request] = []  # the oldest first
        self.command: Command | None = None  # whose turn it is, with nothing running
        self.readiness = Readiness()
        self.preemptions = 0
        self.cancellations: SimpleQueue[Ticket] = SimpleQueue()
        self._grow_executor = grow
        self._growth = Growth(room, capacity.room(program, page_tokens), self._grow)
        self._free_slots = list(reversed(range(capacity.sequences)))
        self._slots: dict[int, Request] = {}
        self._shares: Counter[Listener] = Counter()  # the running requests of each call
        self._turns: dict[Request, int] = {}  # of those that have yet to sample in their slot
        self._changed: dict[Request, None] = {}  # since the last plan
        self._lender = Lender(
            self.cache, self._growth, capacity.attended_tokens, self.running, self._changed
        )
        self._is_stale = self._has_endings = False
        self._is_ahead = False  # the plan is being made while work is in flight
        self._blocked: Ticket | None = None  # the head of the queue, as the last plan left it
        self._passed: set[Listener] = set()  # calls that wait, and need not hold up others
        self._leaders: dict[Request, int] = {}  # whose next token those wait for, and their lengths

    def enqueue(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            ticket.cancellations = self.cancellations
            self.waiting.add(ticket)
        self._notice_new_head()

    def drop_cancelled(self) -> None:
        """Removes cancelled tickets from the queue. `plan` removes those that run."""
        if self.cancellations.empty():
            return
        while not self.cancellations.empty():
            if (ticket := self.cancellations.get()) in self.waiting:
                self.waiting.remove(ticket)
            elif isinstance(ticket, Request) and self._slots.get(ticket.slot) is ticket:
                self._changed[ticket], self._is_stale = None, True
        self._notice_new_head()

    def plan(self, is_ahead: bool = False) -> None:
        """Decides who runs next, and with which pages.

        Ahead of work in flight it may hand slots and pages on, since an executor keeps the order.
        But it raises `MustLand` rather than preempt, grow the pool or start a command.
        """
        self._is_ahead = is_ahead
        self.drop_cancelled()
        self._is_stale = self._has_endings = self._growth.is_wanted = False
        for request in list(self._changed):
            self.cache.commit(request)
            if request.is_over:
                self._remove(request)
            elif self._context_fits(request):
                self.cache.slide(request)
            else:
                self._preempt(request)
        self._make_room()
        self._admit()
        self._lender.lend_ahead()
        for request in self._changed:
            self._settle(request)
        self._changed.clear()

    def work(self, chunk: int) -> list[Work]:
        """Shares a pass's rows out among the prompts, of which each reads `chunk` at most."""
        unread = {request: request.unread for request in self.running}
        counts = {request: 1 for request, count in unread.items() if count == 1}
        readers = sorted((r for r in self._turns if unread[r] > 1), key=self._turns.__getitem__)
        rows = PASS_ROWS
        if decoders := len(counts):
            rows = min(max(ROWS_BESIDE_DECODING, ROWS_A_DECODER * decoders), PASS_ROWS - decoders)
        for_long = rows // 2  # prompts that fit the rest need not wait for a long one to end
        for request in readers:
            if unread[request] <= min(chunk, rows - for_long):
                counts[request], rows = unread[request], rows - unread[request]
        for request in readers:
            if request not in counts:
                counts[request] = min(unread[request], chunk, rows)
                rows -= counts[request]
        has_backlog = any(counts[request] < unread[request] for request in readers)
        return [request.work(count, has_backlog) for request, count in counts.items() if count]

    def count_on(self, promises: Promises) -> None:
        for slot, position in promises:
            request = self._slots[slot]
            request.position = position
            if position + 1 >= request.review_at:
                self._changed[request] = None

    def advance(self, progress: Progress) -> None:
        request = self._slots.get(progress.work.slot)
        if request is None or request.setup is not progress.work.setup:
            return  # it was cancelled with tokens in flight
        request.advance(progress)
        if request.finished:
            self._changed[request], self._has_endings = None, True
        elif (length := len(request.tokens)) >= request.review_at:
            self._changed[request] = None
            if length == request.limit < request.max_length:
                self._is_stale = True

    def is_stale(self) -> bool:
        """Tells whether a new plan would be worth the end of a run. It is polled."""
        return (
            self._is_stale
            or (self._has_endings and bool(self.waiting))
            or any(len(leader.tokens) > length for leader, length in self._leaders.items())
            or self._growth.is_due
        )

    def start_afresh(self) -> None:
        """Follows an executor that has lost its KV, and will have its first room. Nothing runs."""
        self.cache.shrink(self._first_room)
        self._growth.room = self._first_room

    def fail_running(self, error: BaseException) -> None:
        for request in self.running:
            request.sound_tokens = 0  # its newest pages are not to be trusted, nor cached
            request.finish(error)
            self._changed[request] = None
        if self.command:
            self.command.finish(error)

    def fail(self, error: BaseException) -> None:
        self.fail_running(error)
        for ticket in self.waiting:
            ticket.finish(error)

    def _notice_new_head(self) -> None:
        head = self.waiting.head(self._shares, self._passed)
        if isinstance(head, Request) and head is not self._blocked and self._has_slot_for(head):
            self._is_stale = True

    def _settle(self, request: Request) -> None:
        """Notes how far a request may run, and at which length a plan must look at it again."""
        page, length = self.cache.page_tokens, request.length
        request.limit = min(request.max_length, min(map(len, request.pages)) * page)
        if len(request.tokens) > len(request.setup.prompt) + len(request.setup.generated):
            self._turns.pop(request, None)
        request.review_at = 0 if request in self._turns else (length // page + 1) * page

    def _remove(self, request: Request) -> None:
        self.running.remove(request)
        self._lender.release(request)
        self._free_slots.append(request.slot)
        del self._slots[request.slot]
        self._turns.pop(request, None)
        self._changed.pop(request, None)
        self._shares[request.events] -= 1
        if not self._shares[request.events]:
            del self._shares[request.events]

    def _require_landing(self) -> None:
        if self._is_ahead:
            raise MustLand

    def _preempt(self, request: Request) -> None:
        self._require_landing()
        self.cache.commit(request)
        self._remove(request)
        self.waiting.put_back(request)
        self.preemptions += 1

    def _victim(self) -> Request:
        most = max(self._shares.values())
        return next(r for r in reversed(self.running) if self._shares[r.events] == most)

    def _victim_for(self, request: Request) -> Request | None:
        """Finds who must give way, if its call would still have as many running as this one."""
        is_uneven = max(self._shares.values(), default=0) >= self._shares[request.events] + 2
        return self._victim() if is_uneven else None

    def _grow(self, room: Room) -> bool:
        self._require_landing()
        has_grown = self._grow_executor(room)
        for request in self.running:
            request.take_slot(request.slot)
        if has_grown:
            self.cache.grow(room)
        return has_grown

    def _context_fits(self, request: Request) -> bool:
        length, room = request.next_length, self._growth.room
        return length <= room.context or self._growth.reach(room._replace(context=length))

    def _make_room(self) -> None:
        """Gives every running request the room for its next token, or its prompt's next chunk."""
        cache, short = self.cache, {}
        for request in self._changed:
            pages = max(self._lender.pages_for(request), request.held_pages)
            if any(costs := cache.cost_of_resize(request, pages)) or pages > request.held_pages:
                short[request] = (*costs, pages - request.held_pages)
        while short:
            *costs, held = map(sum, zip(*short.values(), strict=True))
            if self._lender.can_take(costs, held):
                break
            self._preempt(victim := self._victim())
            short.pop(victim, None)
        for request in short:
            cache.resize(request, max(self._lender.pages_for(request), request.held_pages))

    def _admit(self) -> None:
        self._leaders, self._passed, self.command = {}, set(), None
        while ticket := self.waiting.head(self._shares, self._passed):
            if ticket.is_over:
                self.waiting.remove(ticket)
            elif isinstance(ticket, Command) and not self.running:
                self._require_landing()
                self.waiting.remove(ticket)
                self.command = ticket
                break
            elif not isinstance(ticket, Request) or not self._has_slot_for(ticket):
                break
            elif refusal := self.readiness.refusal():
                ticket.finish(refusal)
            elif not self._growth.reach(self._room_for(ticket)):
                self._passed.add(ticket.events)
            elif leader := self._leader_of(ticket, match := self.cache.match(ticket)):
                self._passed.add(ticket.events)
                self._leaders[leader] = len(leader.tokens)
            elif self._start(ticket, match):
                self.waiting.remove(ticket)
            else:
                break
        self._blocked = self.waiting.head(self._shares, self._passed)

    def _has_slot_for(self, request: Request) -> bool:
        return bool(self._free_slots or self._victim_for(request))

    def _room_for(self, request: Request) -> Room:
        """It needs the pages to run alone, since others give theirs up, but a state beside them."""
        pages = self.cache.pages_for(length := request.next_length)
        states = states_for(len(self.running) + bool(self._free_slots)) if self.cache.states else 0
        return Room(length, tuple(len(pool.seen(0, pages)) for pool in self.cache.pools), states)

    def _start(self, request: Request, match: Match) -> bool:
        cache, pages = self.cache, self._lender.pages_for(request)
        can_admit = self._lender.can_admit
        while not (self._free_slots and can_admit(cache.cost_of_start(match, pages), pages)):
            if (victim := self._victim_for(request)) is None:
                return False
            if self._free_slots and not self._holds_more(victim, request, pages):
                return False
            self._preempt(victim)
        request.weights_version = self.readiness.version
        cache.resume(request, match)
        cache.resize(request, pages)
        request.take_slot(self._free_slots.pop())
        self._turns[request] = self._next_turn(request)
        self._slots[request.slot], self._changed[request] = request, None
        self._shares[request.events] += 1
        self.running.append(request)
        return True

    def _next_turn(self, request: Request) -> int:
        """Calls have their prompts read in rounds, one of each. A new call joins the next."""
        own = [turn for each, turn in self._turns.items() if each.events is request.events]
        return 1 + (own[-1] if own else min(self._turns.values(), default=0))

    def _holds_more(self, victim: Request, request: Request, pages: int) -> bool:
        """Keeps one long prompt from sending many short sequences back."""
        held: Counter[Listener] = Counter()
        for each in self.running:
            held[each.events] += each.held_pages
        return held[victim.events] > held[request.events] + pages

    def _leader_of(self, request: Request, match: Match) -> Request | None:
        """Finds a request whose first token will bring what this one needs, as with n samples.

        That is the KV of its next page, or a snapshot on its way. Or else it is any state at all,
        if the snapshots of prompts in progress have taken the last.
        """
        if (
            (states := self.cache.states)
            and self._free_slots
            and not states.can_start(match.prefix)
        ):
            return next(r for r in self.running if r.snapshots or r.origin)
        page, salt = self.cache.page_tokens, request.cache_salt
        if not self.cache.shares(request) or (match.pages + 1) * page > request.reusable_tokens:
            return None

        def brings(other: Request, length: int) -> bool:
            is_useful = match.pages * page < length <= request.reusable_tokens
            return is_useful and other.tokens[:length] == request.tokens[:length]

        fresh = (r for r in self._turns if _is_fresh(r) and r.cache_salt == salt)
        unknown = (match.known + 1) * page
        return next((r for r in fresh if any(brings(r, n) for n in (unknown, *r.snapshots))), None)


def _is_fresh(request: Request) -> bool:
    """Tells whether a request has yet to give its first token."""
    return len(request.tokens) == request.prompt_length
