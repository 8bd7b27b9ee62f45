"""Which requests run, which pages they hold and how much each reads: first come, first served.

A request starts with the pages for its prompt, and gets more as it grows. When there are none the
youngest goes back to the head of the queue, to be computed again from its tokens. The oldest is
never sent back, since a request fits the pool by itself, so every request ends.
"""

from collections import OrderedDict
from collections.abc import Iterable
from queue import SimpleQueue

from ..capacity import Capacity
from ..executor import Work
from ..options import PASS_ROWS
from .cache import Cache
from .request import Command, Request, Ticket

# An executor runs on by itself only as far as a request's pages reach, so it is lent some ahead.
FAR_TOKENS = 1024  # of free pages
NEAR_TOKENS = 64  # at the expense of the cache
# Rows of prompts bound the pause between another sequence's tokens. A wide step is long anyway.
ROWS_BESIDE_DECODING = 512
ROWS_A_DECODER = 32


class Policy:
    def __init__(self, cache: Cache, capacity: Capacity) -> None:
        self.waiting: OrderedDict[Ticket, None] = OrderedDict()
        self.running: list[Request] = []  # the oldest first
        self.command: Command | None = None  # whose turn it is, with nothing running
        self.preemptions = 0
        self.cancellations: SimpleQueue[Ticket] = SimpleQueue()
        self._cache = cache
        self._free_slots = list(reversed(range(capacity.sequences)))
        self._most_held = cache.pages_for(capacity.attended_tokens)
        self._has_lent = False
        self._has_arrivals = False  # that `plan` has not seen, at the head of the queue
        self._leader: Request | None = None  # whose prompt the head of the queue waits to reuse

    def enqueue(self, tickets: Iterable[Ticket]) -> None:
        self._has_arrivals |= not self.waiting
        for ticket in tickets:
            ticket.cancellations, self.waiting[ticket] = self.cancellations, None

    def drop_cancelled(self) -> None:
        """Removes cancelled tickets from the queue. `plan` removes those that run."""
        while not self.cancellations.empty():
            ticket = self.cancellations.get()
            self._has_arrivals |= ticket is next(iter(self.waiting), None)
            self.waiting.pop(ticket, None)

    def plan(self) -> None:
        """Decides who runs next, and with which pages. No executor may be running."""
        self.drop_cancelled()
        for request in list(self.running):
            self._cache.commit(request)
            if request.is_over:
                self._remove(request)
        self._make_room()
        self._admit()
        self._lend_ahead()

    def work(self, chunk: int) -> list[Work]:
        """Shares a pass's rows out among the prompts, of which each reads `chunk` at most."""
        rows, counts = PASS_ROWS, {}
        if decoders := sum(request.unread == 1 for request in self.running):
            rows = min(max(ROWS_BESIDE_DECODING, ROWS_A_DECODER * decoders), PASS_ROWS - decoders)
        for request in self.running:
            counts[request] = 1 if request.unread == 1 else min(request.unread, chunk, rows)
            rows -= counts[request] * (request.unread > 1)
        has_backlog = any(count < request.unread for request, count in counts.items())
        return [self._work(r, count, has_backlog) for r, count in counts.items() if count]

    def is_stale(self) -> bool:
        """Tells whether `plan` would change something. It is polled, so it is kept cheap."""
        page = self._cache.page_tokens
        for request in self.running:
            if request.finished:
                if self.waiting:
                    return True
            elif request.cancelled or (
                len(request.tokens) == request.held_pages * page < request.max_length
            ):
                return True
        if not self.waiting or not self._free_slots:
            return False
        return self._has_arrivals or (self._leader is not None and not _is_fresh(self._leader))

    def fail(self, error: BaseException) -> None:
        for ticket in (*self.running, *self.waiting, *filter(None, [self.command])):
            ticket.finish(error)

    def _work(self, request: Request, count: int, has_backlog: bool) -> Work:
        start, end = request.position, request.position + count
        limit = min(request.max_length, request.held_pages * self._cache.page_tokens)
        if has_backlog:  # so that the next chunk need not wait
            limit = min(limit, end + (count == request.unread))
        unscored = request.unscored
        scored = range(max(start, unscored.start), min(end, unscored.stop))
        tokens = request.tokens[start:end]
        return Work(request.slot, request.setup, start, tokens, limit, request.pages, scored)

    def _pages_for(self, request: Request, new_tokens: int) -> int:
        return self._cache.pages_for(min(len(request.tokens) + new_tokens, request.max_length))

    def _remove(self, request: Request) -> None:
        self.running.remove(request)
        self._cache.release(request)
        self._free_slots.append(request.slot)

    def _at_most(self, pages: int, shared: int = 0) -> int:
        """Cuts a supply of pages to what may still be held, beside some that will be shared."""
        return min(pages, self._most_held - self._cache.held - shared)

    def _can_take(self, pages: int, shared: int = 0) -> bool:
        """What was lent ahead comes back before a cached page is evicted, or anyone waits."""
        if pages > self._at_most(self._cache.free, shared) and self._has_lent:
            self._has_lent = False
            for request in self.running:
                self._cache.resize(request, min(request.held_pages, self._pages_for(request, 1)))
        return pages <= self._at_most(self._cache.available, shared)

    def _make_room(self) -> None:
        """Gives every running request the room for its next token."""
        short = {r: n for r in self.running if (n := self._pages_for(r, 1) - r.held_pages) > 0}
        while not self._can_take(sum(short.values())):
            self._remove(youngest := self.running[-1])
            short.pop(youngest, None)
            self.waiting[youngest] = None
            self.waiting.move_to_end(youngest, last=False)
            self.preemptions += 1
        for request, pages in short.items():
            self._cache.resize(request, request.held_pages + pages)

    def _admit(self) -> None:
        self._has_arrivals, self._leader, self.command = False, None, None
        while self.waiting and not self.command:
            ticket = next(iter(self.waiting))
            if isinstance(ticket, Request) and not ticket.is_over and not self._start(ticket):
                return
            if isinstance(ticket, Command) and not ticket.is_over:
                if self.running:
                    return
                self.command = ticket
            del self.waiting[ticket]

    def _start(self, request: Request) -> bool:
        if not self._free_slots:
            return False
        cache, match = self._cache, self._cache.match(request)
        self._leader = self._leader_of(request, (match.pages + 1) * cache.page_tokens)
        if self._leader is not None or not self._fits(self._pages_for(request, 1), match.in_use):
            return False
        cache.resume(request, match)
        cache.resize(request, self._pages_for(request, 1))
        request.take_slot(self._free_slots.pop())
        self.running.append(request)
        return True

    def _fits(self, pages: int, shared: int) -> bool:
        """A newcomer must leave a page for each request that grows, or it is soon sent back."""
        if pages - shared + len(self.running) <= self._at_most(self._cache.free, shared):
            return True
        last_page = self._cache.pages_for
        spare = sum(self._pages_for(r, 1) < last_page(r.max_length) for r in self.running)
        return self._can_take(pages - shared + spare, shared)

    def _leader_of(self, request: Request, length: int) -> Request | None:
        """Finds a request that is about to cache the same first tokens, as n samples do."""
        if not self._cache.keeps_prefixes or length > request.reusable_tokens:
            return None
        salt, prefix = request.cache_salt, request.tokens[:length]
        fresh = (r for r in self.running if _is_fresh(r) and r.cache_salt == salt)
        return next((r for r in fresh if r.tokens[:length] == prefix), None)

    def _lend_ahead(self) -> None:
        cache = self._cache
        self._can_take(
            sum(max(0, self._pages_for(r, NEAR_TOKENS) - r.held_pages) for r in self.running)
        )
        hungry = [r for r in self.running if r.held_pages < self._pages_for(r, FAR_TOKENS // 2)]
        self._has_lent |= bool(hungry)
        for request in hungry:
            near = max(request.held_pages, self._pages_for(request, NEAR_TOKENS))
            cache.resize(request, min(near, request.held_pages + self._at_most(cache.available)))
        share = self._at_most(cache.free) // max(len(hungry), 1)
        for request in hungry:
            far = self._pages_for(request, FAR_TOKENS)
            cache.resize(request, min(far, request.held_pages + share))


def _is_fresh(request: Request) -> bool:
    """Tells whether a request has yet to give its first token."""
    return len(request.tokens) == request.prompt_length
