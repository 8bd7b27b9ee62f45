"""One cache group's pages: those that are free, and those that hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable

# The page before, or the request's salt if there is none, and this page's tokens.
Prefix = tuple[int | str | None, tuple[int, ...]]


class PagePool:
    """A page is free, or one request's own, or in the prefix cache, where any number may read it.

    A cached page is found by its tokens and the page before it, so a hit is exact and no hash is
    trusted. Whoever uses a page uses those before it and lets go of them later. Pages are
    therefore evicted from the end of a prefix, and no key names a page that has gone.
    """

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.free = list(reversed(range(pages)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, the oldest first
        self._pages: dict[Prefix, int] = {}
        self._prefixes: dict[int, Prefix] = {}
        self._users: dict[int, int] = {}

    def resize(self, table: list[int], pages: int) -> None:
        """Takes or gives back pages at the table's end, which hold nothing yet."""
        self.free += reversed(table[pages:])
        table[pages:] = [
            self.free.pop() if self.free else self._evict() for _ in range(pages - len(table))
        ]

    def find(self, salt: str | None, contents: Iterable[tuple[int, ...]]) -> list[int]:
        """Returns the cached pages of as many of the leading contents as it has."""
        found: list[int] = []
        for tokens in contents:
            if (page := self._pages.get((found[-1] if found else salt, tokens))) is None:
                break
            found.append(page)
        return found

    def use(self, page: int) -> None:
        self.idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def commit(self, own: int, prefix: Prefix) -> int:
        """Caches a full page, and returns the one to use from now on, which may be its twin."""
        if (page := self._pages.setdefault(prefix, own)) != own:
            self.free.append(own)
        self._prefixes[page] = prefix
        self.use(page)
        return page

    def release(self, table: list[int], committed: int) -> None:
        self.resize(table, committed)
        while table:
            page = table.pop()
            self._users[page] -= 1
            if not self._users[page]:
                self.idle[page] = None

    def forget(self) -> None:
        """Empties the cache. No request may hold pages."""
        self.free += [self._evict() for _ in range(len(self.idle))]

    def _evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        del self._pages[self._prefixes.pop(page)], self._users[page]
        return page
