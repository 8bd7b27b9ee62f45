"""Where the running requests' pages come from.

Free ones go first. Then come those that were lent far ahead, the prefix cache, and all that anyone
can do without. Only after that does the pool grow.
"""

import operator
from collections.abc import Iterable

from ..capacity import Room
from .cache import Cache
from .growth import Growth
from .request import Request

# An executor runs on by itself only as far as a request's pages reach, so it is lent some ahead.
FAR_TOKENS = 1024  # of free pages; less than a pass, which is how far a window's table reaches
NEAR_TOKENS = 64  # at the expense of the cache


class Lender:
    """It reads the policy's `running`, and adds to its `changed` whoever has given pages back."""

    def __init__(
        self,
        cache: Cache,
        growth: Growth,
        attended_tokens: int,
        running: list[Request],
        changed: dict[Request, None],
    ) -> None:
        self._cache, self._growth, self._running, self._changed = cache, growth, running, changed
        self._most_held = cache.pages_for(attended_tokens)
        self._lent_far: dict[Request, None] = {}
        self._is_bare = False  # in this plan, everyone has given back all that they can

    def pages_for(self, request: Request, ahead: int = 0) -> int:
        """Counts the pages for a request's tokens, its next one and `ahead` more."""
        tokens = min(request.length + 1 + ahead, request.max_length)
        return self._cache.pages_for(min(tokens, self._growth.room.context))

    def can_take(self, costs: list[int], held: int) -> bool:
        """Finds `costs` pages in each group. `held` counts shared and unseen ones too."""
        if not self._has(costs, held, only_free=True):
            self._take_back(self._lent_far, NEAR_TOKENS)
        if not self._has(costs, held) and not self._is_bare:
            self._is_bare = True
            self._take_back(self._running, 0)
            for request in self._running:
                if request.sound_tokens < request.position:
                    self._cache.slide(request, is_pressed=True)
        groups = zip(self._cache.pools, costs, strict=True)
        pages = tuple(pool.size - pool.available + cost for pool, cost in groups)
        return held == self._at_most(held) and self._growth.reach(Room(0, pages))

    def can_admit(self, costs: list[int], held: int) -> bool:
        """A newcomer must leave a page for each request that grows, or it is soon sent back."""
        spare = len(self._running)
        if not self._has([cost + spare for cost in costs], held + spare):
            last_page = self._cache.pages_for
            spare = sum(self.pages_for(r) < last_page(r.max_length) for r in self._running)
        return self.can_take([cost + spare for cost in costs], held + spare)

    def lend_ahead(self) -> None:
        """Ends a plan, by lending to the requests that have changed."""
        cache, self._is_bare = self._cache, False
        near = sum(max(0, self.pages_for(r, NEAR_TOKENS) - r.held_pages) for r in self._changed)
        if near > self._at_most(cache.free):
            self._take_back(self._lent_far, NEAR_TOKENS)
        hungry = [r for r in self._changed if r.held_pages < self.pages_for(r, FAR_TOKENS // 2)]
        for request in hungry:
            self._lend(request, NEAR_TOKENS, self._at_most(cache.available))
        if share := self._at_most(cache.free) // max(len(self._running), 1):
            for request in hungry:
                self._lend(request, FAR_TOKENS, share)
                self._lent_far[request] = None

    def release(self, request: Request) -> None:
        self._cache.release(request)
        self._lent_far.pop(request, None)

    def _at_most(self, pages: int) -> int:
        """Cuts a supply of pages to what may still be held."""
        return min(pages, self._most_held - self._cache.held)

    def _has(self, costs: list[int], held: int, only_free: bool = False) -> bool:
        supplies = (len(p.free) if only_free else p.available for p in self._cache.pools)
        return held == self._at_most(held) and all(map(operator.le, costs, supplies))

    def _lend(self, request: Request, ahead: int, most: int) -> None:
        pages = min(self.pages_for(request, ahead), request.held_pages + most)
        if pages > request.held_pages:
            self._cache.resize(request, pages)

    def _take_back(self, requests: Iterable[Request], ahead: int) -> None:
        for request in requests:
            if (pages := self.pages_for(request, ahead)) < request.held_pages:
                self._cache.trim(request, pages)
                self._changed[request] = None
        self._lent_far.clear()
