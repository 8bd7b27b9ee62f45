"""The KV pool: its size, its free pages, and those that hold a prefix worth keeping."""

import logging
from collections import OrderedDict
from dataclasses import dataclass

from ...runtime.checks import integer
from ...runtime.integers import ceil_div
from ..models import Model
from ..options import ROWS
from .request import Request

DEFAULT_CONTEXT = 4096
DEFAULT_KV_BYTES = 2 << 30
MAX_KV_TOKENS = 1 << 30

# The page before, or the salt if there is none, and this page's tokens.
Prefix = tuple[int | str | None, tuple[int, ...]]

logger = logging.getLogger("rooftop")


@dataclass(frozen=True)
class Capacity:
    context: int  # tokens of one sequence
    kv_tokens: int  # of all sequences together

    def pages(self, page_tokens: int) -> int:
        return ceil_div(self.kv_tokens, page_tokens)


def choose_capacity(model: Model, max_context: int | None, kv_tokens: int | None) -> Capacity:
    longest, steady = model.rope.longest, model.rope.steady_context()
    if max_context is None:
        max_context = min(longest, steady, DEFAULT_CONTEXT)
    elif integer("max_context", max_context, 2) > longest:
        raise ValueError(
            f"max_context={max_context} is beyond the {longest} positions that the model's "
            "config allows (max_position_embeddings)"
        )
    elif max_context > steady:
        logger.warning(
            "This model's RoPE changes beyond %d tokens. With max_context=%d every sequence, "
            "however short, uses the long form.",
            steady,
            max_context,
        )
    if kv_tokens is None:
        affordable = DEFAULT_KV_BYTES // (2 * model.kv_elements_per_token())
        whole_pages = ceil_div(max_context, 64) * 64
        kv_tokens = max(whole_pages, min(ROWS * whole_pages, affordable))
    return Capacity(int(max_context), integer("kv_tokens", kv_tokens, 2, MAX_KV_TOKENS))


class PagePool:
    """A page is free, or one request's own, or in the prefix cache, where any number may read it.

    A cached page is found by its tokens and the page before it, so a hit is exact and no hash is
    trusted. Whoever uses a page uses those before it and lets go of them later. Pages are
    therefore evicted from the end of a prefix, and no key names a page that has gone.
    """

    def __init__(self, pages: int, page_tokens: int) -> None:
        self.size, self.page_tokens = pages, page_tokens
        self.free = list(reversed(range(pages)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, the oldest first
        self._pages: dict[Prefix, int] = {}
        self._prefixes: dict[int, Prefix] = {}
        self._users: dict[int, int] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def pages_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_tokens)

    def take(self, tokens: int) -> list[int]:
        return [
            self.free.pop() if self.free else self._evict() for _ in range(self.pages_for(tokens))
        ]

    def resize(self, request: Request, pages: int) -> None:
        """Takes or gives back pages at the end, which hold nothing yet."""
        self.free += reversed(request.pages[pages:])
        request.pages[pages:] = self.take((pages - len(request.pages)) * self.page_tokens)

    def find(self, request: Request) -> list[int]:
        """The cached pages that could start the request."""
        found: list[int] = []
        for number in range(request.reusable_tokens // self.page_tokens):
            if (page := self._pages.get(self._prefix(request, found, number))) is None:
                break
            found.append(page)
        return found

    def start(self, request: Request, found: list[int]) -> None:
        for page in found:
            self._use(page)
        request.pages, request.shared_pages = found, len(found)
        request.position = len(found) * self.page_tokens

    def share(self, request: Request) -> None:
        """Caches the pages that the request has filled. Where there is a twin, it takes that."""
        for number in range(request.shared_pages, request.sound_tokens // self.page_tokens):
            prefix, own = self._prefix(request, request.pages, number), request.pages[number]
            page = request.pages[number] = self._pages.setdefault(prefix, own)
            if page != own:
                self.free.append(own)
            self._prefixes[page] = prefix
            self._use(page)
            request.shared_pages += 1

    def release(self, request: Request) -> None:
        self.resize(request, request.shared_pages)
        for page in reversed(request.pages):
            self._users[page] -= 1
            if not self._users[page]:
                self.idle[page] = None
        request.pages, request.shared_pages = [], 0

    def forget(self) -> None:
        """Empties the cache. No request may hold pages."""
        self.free += [self._evict() for _ in range(len(self.idle))]

    def _prefix(self, request: Request, pages: list[int], number: int) -> Prefix:
        start = number * self.page_tokens
        before = pages[number - 1] if number else request.cache_salt
        return before, tuple(request.tokens[start : start + self.page_tokens])

    def _use(self, page: int) -> None:
        self.idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def _evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        del self._pages[self._prefixes.pop(page)], self._users[page]
        return page
