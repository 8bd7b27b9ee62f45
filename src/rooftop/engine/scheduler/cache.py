"""All of a program's cache groups, behind one interface."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...runtime.integers import ceil_div
from ..capacity import Room
from .pages import PagePool, Prefix, Table, Tokens
from .request import Request
from .states import States


class Match(NamedTuple):
    """A match is the longest prefix of a request that every group can resume from."""

    found: list[list[Prefix]]
    pages: int
    known: int  # pages of KV, which are more if a recurrent model has no snapshot after them

    @property
    def prefix(self) -> Prefix | None:
        """Snapshots hang on the prefixes of the first group."""
        return self.found[0][-1] if self.pages else None


class Cache:
    """A request holds some number of pages, of which a window's group has only those in sight."""

    def __init__(
        self, pools: Sequence[PagePool], states: int, page_tokens: int, keeps_prefixes: bool
    ) -> None:
        self.states = States(states, page_tokens) if states else None
        self.pools, self.page_tokens, self.keeps_prefixes = pools, page_tokens, keeps_prefixes
        self.held = 0  # by all requests, where a shared page counts for each

    @property
    def free(self) -> int:
        return min(len(pool.free) for pool in self.pools)

    @property
    def available(self) -> int:
        return min(pool.available for pool in self.pools)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_tokens)

    def shares(self, request: Request) -> bool:
        return self.keeps_prefixes or request.has_twins

    def match(self, request: Request) -> Match:
        numbers = range(request.reusable_tokens // self.page_tokens)
        found = [
            pool.find(request.cache_salt, (self._content(request, n) for n in numbers))
            for pool in self.pools
        ]
        holders: list[tuple[PagePool | States, list[Prefix]]] = [
            *zip(self.pools, found, strict=True)
        ]
        pages = known = _resumable(holders, min(map(len, found)))
        if self.states:
            pages = _resumable([*holders, (self.states, found[0])], known)
        return Match([own[:pages] for own in found], pages, known)

    def cost_of_start(self, match: Match, pages: int) -> list[int]:
        """Counts the available pages of each group that it takes to resume and hold `pages`."""
        costs = []
        for pool, found in zip(self.pools, match.found, strict=True):
            seen = pool.seen(match.pages, pages)
            costs.append(len(seen) - sum(prefix.readers > 0 for prefix in found[seen.start :]))
        return costs

    def cost_of_resize(self, request: Request, pages: int) -> list[int]:
        return [seen.stop - len(table.pages) for _, table, seen in self._sights(request, pages)]

    def resume(self, request: Request, match: Match) -> None:
        groups = zip(self.pools, match.found, strict=True)
        request.tables = [pool.resume(request.cache_salt, found) for pool, found in groups]
        request.pages = [table.pages for table in request.tables]
        request.held_pages = request.committed_pages = match.pages
        request.position = request.sound_tokens = match.pages * self.page_tokens
        self.held += match.pages
        if self.states:
            kept = self._kept(request, len(request.tokens))
            self.states.start(request, match.prefix, match.known * self.page_tokens, kept)

    def resize(self, request: Request, pages: int) -> None:
        self.held += pages - request.held_pages
        request.held_pages = pages
        for pool, table, seen in self._sights(request, pages):
            pool.resize(table, seen.stop)

    def trim(self, request: Request, pages: int) -> None:
        """Gives back the pages beyond these. Unlike `resize`, it takes none for a window."""
        self.held += pages - request.held_pages
        request.held_pages = pages
        for pool, table in zip(self.pools, request.tables, strict=True):
            pool.resize(table, min(pages, len(table.pages)))

    def commit(self, request: Request) -> None:
        """Caches the full pages that a finite result has vouched for."""
        sound = self._kept(request, request.sound_tokens) // self.page_tokens
        for number in range(request.committed_pages, sound):
            content = self._content(request, number)
            for pool, table in zip(self.pools, request.tables, strict=True):
                pool.commit(table, number, content)
            request.committed_pages += 1
            if self.states and isinstance(prefix := request.tables[0].prefix, Prefix):
                self.states.commit(request, (number + 1) * self.page_tokens, prefix)
        if self.states:
            self.states.settle(request)

    def slide(self, request: Request, is_pressed: bool = False) -> None:
        """Lets go of pages that have left a window. Unless pressed, they wait to be cached."""
        waits = self.keeps_prefixes or (request.has_twins and not self._has_prompt(request))
        waits &= not is_pressed
        for pool, table, seen in self._sights(request, request.held_pages):
            pool.slide(table, min(seen.start, request.committed_pages) if waits else seen.start)

    def release(self, request: Request) -> None:
        self.held -= request.held_pages
        for pool, table in zip(self.pools, request.tables, strict=True):
            pool.release(table)
        request.tables = []
        if self.states:
            self.states.release(request)

    def forget(self) -> None:
        """Empties the prefix cache. No request may hold pages."""
        for pool in self.pools:
            pool.forget()
        if self.states:
            self.states.forget()

    def grow(self, room: Room) -> None:
        for pool, pages in zip(self.pools, room.pages, strict=True):
            pool.grow(pages)
        if self.states:
            self.states.grow(room.states)

    def shrink(self, room: Room) -> None:
        """Forgets all. No request may be running."""
        self.forget()
        for pool, pages in zip(self.pools, room.pages, strict=True):
            pool.shrink(pages)
        if self.states:
            self.states.shrink(room.states)

    def _kept(self, request: Request, tokens: int) -> int:
        """Counts those of a request's first tokens that others may find."""
        if self.keeps_prefixes:
            return tokens
        return min(tokens, request.prompt_length) if request.has_twins else 0

    def _has_prompt(self, request: Request) -> bool:
        return request.committed_pages >= request.prompt_length // self.page_tokens

    def _sights(self, request: Request, pages: int) -> Iterator[tuple[PagePool, Table, range]]:
        page = request.position // self.page_tokens
        for pool, table in zip(self.pools, request.tables, strict=True):
            yield pool, table, pool.seen(page, pages)

    def _content(self, request: Request, number: int) -> Tokens:
        return tuple(request.tokens[number * self.page_tokens : (number + 1) * self.page_tokens])


def _resumable(holders: Sequence[tuple[PagePool | States, list[Prefix]]], pages: int) -> int:
    while (fewer := min(holder.resumable(found, pages) for holder, found in holders)) < pages:
        pages = fewer
    return pages
