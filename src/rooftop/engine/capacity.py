"""How long a sequence may be, how many may run, and how much KV they share."""

import logging
from dataclasses import dataclass

from ..runtime.checks import integer
from ..runtime.integers import ceil_div
from .program import Program

DEFAULT_SEQUENCES = 256
MAX_SEQUENCES = 1024
DEFAULT_CONTEXT = 4096
DEFAULT_CONTEXTS = 16  # that the pool holds
DEFAULT_KV_BYTES = 2 << 30
MAX_KV_TOKENS = 1 << 30
ATTENDED_TOKENS = 1 << 21

logger = logging.getLogger("rooftop")


@dataclass(frozen=True)
class Capacity:
    context: int  # tokens of one sequence
    kv_tokens: int  # of all sequences together
    sequences: int = DEFAULT_SEQUENCES  # that run at a time, each in a slot

    @property
    def longest(self) -> int:
        """No sequence has more tokens than this."""
        return min(self.context, self.kv_tokens)

    @property
    def attended_tokens(self) -> int:
        """The running sequences' lengths add up to this at most, however many pages they share."""
        return max(self.kv_tokens, ATTENDED_TOKENS)

    def pages(self, page_tokens: int) -> int:
        return ceil_div(self.kv_tokens, page_tokens)


def choose_capacity(
    program: Program,
    max_context: int | None,
    kv_tokens: int | None,
    max_sequences: int = DEFAULT_SEQUENCES,
) -> Capacity:
    longest, steady = program.model.rope.longest, program.model.rope.steady_context()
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
        affordable = DEFAULT_KV_BYTES // program.kv_token_bytes
        whole_pages = ceil_div(max_context, 64) * 64
        kv_tokens = max(whole_pages, min(DEFAULT_CONTEXTS * whole_pages, affordable))
    return Capacity(
        int(max_context),
        integer("kv_tokens", kv_tokens, 2, MAX_KV_TOKENS),
        integer("max_sequences", max_sequences, 1, MAX_SEQUENCES),
    )
