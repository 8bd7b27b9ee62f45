"""Which requests run and which pages they hold: first come, first served.

A request starts with the pages for its prompt, and gets more as it grows. When there are none the
youngest goes back to the head of the queue, to be computed again from its tokens. The oldest is
never sent back, since a request fits the pool by itself, so every request ends.
"""

from collections import deque

from ..options import ROWS
from .pages import PagePool
from .request import Request
from .updates import Update

# The kernel runs on by itself only as far as a request's pages reach, so it is lent some ahead.
FAR_TOKENS = 1024  # of free pages
NEAR_TOKENS = 64  # at the expense of the cache


class Policy:
    def __init__(self, pool: PagePool, prefix_cache: bool) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.preemptions = 0
        self._pool, self._caches = pool, prefix_cache
        self._held: Request | None = None  # the head of the queue, if `plan` left it there
        self._leader: Request | None = None  # whose prompt that request waits to reuse

    def plan(self) -> None:
        """No executor may be running."""
        for request in list(self.running):
            if self._caches:
                self._pool.share(request)
            if request.is_over:
                self._remove(request)
            else:
                self._pool.resize(request, min(len(request.pages), self._pages_for(request, 1)))
        self._make_room()
        self._admit()
        self._lend_ahead()

    def is_stale(self) -> bool:
        """Whether `plan` would change something. The executor polls this, so it is kept cheap."""
        for request in self.running:
            if request.finished:
                if self.waiting:
                    return True
            elif request.cancelled or len(request.tokens) == request.limit < request.max_length:
                return True
        if not self.waiting or len(self.running) == ROWS:
            return False
        if (first := self.waiting[0]) is not self._held or first.cancelled:
            return True
        return self._leader is not None and not _is_fresh(self._leader)

    def fail(self, error: BaseException) -> None:
        for request in (*self.running, *self.waiting):
            request.fail(error)

    def _pages_for(self, request: Request, new_tokens: int) -> int:
        return self._pool.pages_for(min(len(request.tokens) + new_tokens, request.max_length))

    def _remove(self, request: Request) -> None:
        self.running.remove(request)
        self._pool.release(request)

    def _make_room(self) -> None:
        """For every running request's next token."""
        while (
            sum(self._pages_for(r, 1) - len(r.pages) for r in self.running) > self._pool.available
        ):
            self.waiting.appendleft(youngest := self.running[-1])
            self._remove(youngest)
            self.preemptions += 1
        for request in self.running:
            self._pool.resize(request, self._pages_for(request, 1))

    def _admit(self) -> None:
        self._held = self._leader = None
        while self.waiting and (len(self.running) < ROWS or self.waiting[0].is_over):
            if not self.waiting[0].is_over and not self._start(self.waiting[0]):
                self._held = self.waiting[0]
                return
            self.waiting.popleft()

    def _start(self, request: Request) -> bool:
        if self.running and any(isinstance(r, Update) for r in (request, self.running[0])):
            return False
        pool, found = self._pool, self._pool.find(request)
        self._leader = self._leader_of(request, (len(found) + 1) * pool.page_tokens)
        taken = self._pages_for(request, 1) - sum(page not in pool.idle for page in found)
        # Without a page to spare for each that still grows, it would soon be sent back.
        spare = sum(len(r.pages) < pool.pages_for(r.max_length) for r in self.running)
        if self._leader is not None or taken + spare > pool.available:
            return False
        pool.start(request, found)
        pool.resize(request, self._pages_for(request, 1))
        if request.cached_tokens is None:
            request.cached_tokens = request.position
        self.running.append(request)
        return True

    def _leader_of(self, request: Request, length: int) -> Request | None:
        """A request that is about to cache this one's first `length` tokens, as n samples do."""
        if not self._caches or length > request.reusable_tokens:
            return None
        prefix = request.tokens[:length]
        return next((r for r in self.running if _is_fresh(r) and r.tokens[:length] == prefix), None)

    def _lend_ahead(self) -> None:
        pool = self._pool
        for request in self.running:
            affordable = len(request.pages) + pool.available
            pool.resize(request, min(self._pages_for(request, NEAR_TOKENS), affordable))
        share = len(pool.free) // max(len(self.running), 1)
        for request in self.running:
            pool.resize(
                request, min(self._pages_for(request, FAR_TOKENS), len(request.pages) + share)
            )
            request.limit = min(request.max_length, len(request.pages) * pool.page_tokens)


def _is_fresh(request: Request) -> bool:
    """It has yet to give its first token."""
    return len(request.tokens) == request.prompt_length
