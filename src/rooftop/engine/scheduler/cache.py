"""All of a program's cache groups, behind one interface. Its sizes are in pages of each group."""

from typing import NamedTuple

from ...runtime.integers import ceil_div
from .pages import PagePool
from .request import Request


class Match(NamedTuple):
    """A match is the longest prefix of a request that every group can resume from."""

    tables: list[list[int]]
    pages: int
    in_use: int  # of those pages, by running requests; the others now count as available


class Cache:
    def __init__(self, groups: int, pages: int, page_tokens: int, keeps_prefixes: bool) -> None:
        self.pools = [PagePool(pages) for _ in range(groups)]
        self.held = 0  # by all requests, where a shared page counts for each
        self.size, self.page_tokens, self.keeps_prefixes = pages, page_tokens, keeps_prefixes

    @property
    def free(self) -> int:
        return min(len(pool.free) for pool in self.pools)

    @property
    def available(self) -> int:
        """These pages can be had by evicting cached ones too."""
        return min(len(pool.free) + len(pool.idle) for pool in self.pools)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_tokens)

    def match(self, request: Request) -> Match:
        numbers = range(request.reusable_tokens // self.page_tokens)
        found = [
            pool.find(request.cache_salt, (self._content(request, n) for n in numbers))
            for pool in self.pools
        ]
        pages = min(map(len, found))
        tables = [table[:pages] for table in found]
        idle = max(
            sum(page in pool.idle for page in table)
            for pool, table in zip(self.pools, tables, strict=True)
        )
        return Match(tables, pages, pages - idle)

    def resume(self, request: Request, match: Match) -> None:
        for pool, table in zip(self.pools, match.tables, strict=True):
            for page in table:
                pool.use(page)
        request.pages, request.committed_pages = match.tables, match.pages
        self.held += match.pages
        request.position = request.sound_tokens = match.pages * self.page_tokens

    def resize(self, request: Request, pages: int) -> None:
        if pages != request.held_pages:
            self.held += pages - request.held_pages
            for pool, table in zip(self.pools, request.pages, strict=True):
                pool.resize(table, pages)

    def commit(self, request: Request) -> None:
        """Caches the full pages that a finite result has vouched for."""
        sound = request.sound_tokens // self.page_tokens if self.keeps_prefixes else 0
        for number in range(request.committed_pages, sound):
            content = self._content(request, number)
            for pool, table in zip(self.pools, request.pages, strict=True):
                before = table[number - 1] if number else request.cache_salt
                table[number] = pool.commit(table[number], (before, content))
            request.committed_pages += 1

    def release(self, request: Request) -> None:
        self.held -= request.held_pages
        for pool, table in zip(self.pools, request.pages, strict=True):
            pool.release(table, request.committed_pages)

    def forget(self) -> None:
        """Empties the prefix cache. No request may hold pages."""
        for pool in self.pools:
            pool.forget()

    def _content(self, request: Request, number: int) -> tuple[int, ...]:
        return tuple(request.tokens[number * self.page_tokens : (number + 1) * self.page_tokens])
