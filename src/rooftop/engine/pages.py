"""The KV pool: how large it is, and which of its pages are free."""

import logging
from dataclasses import dataclass

from ..runtime.checks import integer
from .models import Model
from .options import ROWS

DEFAULT_CONTEXT = 4096
DEFAULT_KV_BYTES = 2 << 30
MAX_KV_TOKENS = 1 << 30

logger = logging.getLogger("rooftop")


@dataclass(frozen=True)
class Capacity:
    context: int  # tokens of one sequence
    kv_tokens: int  # of all sequences together

    def pages(self, page_tokens: int) -> int:
        return -(-self.kv_tokens // page_tokens)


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
        whole_pages = -(-max_context // 64) * 64
        kv_tokens = max(whole_pages, min(ROWS * whole_pages, affordable))
    return Capacity(int(max_context), integer("kv_tokens", kv_tokens, 2, MAX_KV_TOKENS))


class PagePool:
    def __init__(self, pages: int, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self.free = list(reversed(range(pages)))

    def fits(self, tokens: int) -> bool:
        return tokens <= len(self.free) * self._page_tokens

    def take(self, tokens: int) -> list[int]:
        return [self.free.pop() for _ in range(0, tokens, self._page_tokens)]

    def give_back(self, pages: list[int]) -> None:
        self.free.extend(reversed(pages))
