"""One cache group's pages: those that are free, and those that hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from ...runtime.integers import ceil_div
from ..options import PASS_ROWS

Tokens = tuple[int, ...]  # of one page


@dataclass(eq=False, slots=True)
class Prefix:
    """A prefix is found by the one before it and its last page's tokens, so a hit is exact.

    It outlives its page for as long as anything follows it, since a window sees only the last few.
    """

    before: "Prefix | str | None"  # or the request's salt, if it is the first
    tokens: Tokens
    page: int | None = None
    readers: int = 0  # of the page
    followers: int = 0  # longer prefixes, and tables that have come this far


@dataclass(eq=False, slots=True)
class Table:
    """A table lists a request's pages in one cache group."""

    pages: list[int]
    first: int  # the entries before this have left the window, and now mean nothing
    prefix: Prefix | str | None  # that of its committed pages


class PagePool:
    """A page is free, or one request's own, or in the prefix cache, where any number may read it.

    A request lets go of its last pages first, so a prefix is evicted from its end.
    """

    def __init__(self, pages: int, page_tokens: int, window: int | None) -> None:
        self.size, self.window, self._page_tokens = pages, window, page_tokens
        self.free = list(reversed(range(pages)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # cached and unread, the oldest first
        self._prefixes: dict[tuple[Prefix | str | None, Tokens], Prefix] = {}
        self._cached: dict[int, Prefix] = {}  # by page

    @property
    def available(self) -> int:
        """These pages can be had by evicting cached ones too."""
        return len(self.free) + len(self.idle)

    def seen(self, page: int, end: int) -> range:
        """Cuts a request's `end` pages to those that a run can use if it starts in `page`."""
        if self.window is None:
            return range(end)
        behind, ahead = (ceil_div(n, self._page_tokens) for n in (self.window, PASS_ROWS))
        first = max(0, page - behind)
        return range(first, min(end, first + behind + 1 + ahead))

    def grow(self, pages: int) -> None:
        self.free[:0], self.size = reversed(range(self.size, pages)), pages

    def shrink(self, pages: int) -> None:
        """All pages must be free."""
        self.free, self.size = list(reversed(range(pages))), pages

    def find(self, salt: str | None, contents: Iterable[Tokens]) -> list[Prefix]:
        """Returns the prefixes of as many of the leading contents as it knows."""
        found: list[Prefix] = []
        for tokens in contents:
            if (prefix := self._prefixes.get((found[-1] if found else salt, tokens))) is None:
                break
            found.append(prefix)
        return found

    def resumable(self, found: list[Prefix], end: int) -> int:
        """Returns the most pages, up to `end`, after which all that a token sees is cached."""
        while gaps := [n for n in self.seen(end, end) if found[n].page is None]:
            end = gaps[0]
        return end

    def resume(self, salt: str | None, found: list[Prefix]) -> Table:
        first = self.seen(len(found), len(found)).start
        table = Table([0] * first + list(map(self._read, found[first:])), first, salt)
        self._follow(table, found[-1] if found else salt)
        return table

    def resize(self, table: Table, pages: int) -> None:
        """Takes or gives back pages at the table's end, which hold nothing yet."""
        self.free += reversed(table.pages[pages:])
        table.pages[pages:] = [
            self.free.pop() if self.free else self._evict() for _ in range(pages - len(table.pages))
        ]

    def commit(self, table: Table, number: int, tokens: Tokens) -> None:
        """Caches a table's next full page, or swaps it for its twin."""
        if (prefix := self._prefixes.get((table.prefix, tokens))) is None:
            prefix = self._prefixes[table.prefix, tokens] = Prefix(table.prefix, tokens)
            if isinstance(table.prefix, Prefix):
                table.prefix.followers += 1
        self._follow(table, prefix)
        if number >= table.first:
            own = table.pages[number]
            if prefix.page is None:
                prefix.page, self._cached[own] = own, prefix
            else:
                self.free.append(own)
            table.pages[number] = self._read(prefix)

    def slide(self, table: Table, first: int) -> None:
        """Lets go of the pages before `first`."""
        if first > table.first:
            self._let_go(table.pages[table.first : first])
            table.first = first

    def release(self, table: Table) -> None:
        self._let_go(reversed(table.pages[table.first :]))
        self._follow(table, None)

    def forget(self) -> None:
        """Empties the cache. No request may hold pages."""
        self.free += [self._evict() for _ in range(len(self.idle))]

    def _read(self, prefix: Prefix) -> int:
        assert prefix.page is not None
        self.idle.pop(prefix.page, None)
        prefix.readers += 1
        return prefix.page

    def _let_go(self, pages: Iterable[int]) -> None:
        for page in pages:
            if (prefix := self._cached.get(page)) is None:
                self.free.append(page)
                continue
            prefix.readers -= 1
            if not prefix.readers:
                self.idle[page] = None

    def _follow(self, table: Table, prefix: Prefix | str | None) -> None:
        if isinstance(prefix, Prefix):
            prefix.followers += 1
        left, table.prefix = table.prefix, prefix
        self._unfollow(left)

    def _unfollow(self, prefix: Prefix | str | None) -> None:
        while isinstance(prefix, Prefix):
            prefix.followers -= 1
            if prefix.followers or prefix.page is not None:
                return
            del self._prefixes[prefix.before, prefix.tokens]
            prefix = prefix.before

    def _evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        prefix = self._cached.pop(page)
        prefix.page = None
        if not prefix.followers:
            del self._prefixes[prefix.before, prefix.tokens]
            self._unfollow(prefix.before)
        return page
