"""The host's side of prefill_attention.cu."""

import ctypes
from ctypes import c_float, c_int, c_void_p

from ....runtime.card import Card
from ....runtime.integers import ceil_div
from ..chunks import Chunk
from ..config import WARPS, Shape, round_up, source
from ..structures import fields

FEWEST_QUERIES = 64  # of a block
MOST_PAGE_SLOTS = 6
WIDEST_SLICE = 128  # of the values, which the registers bound


class Arguments(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "rows tiles page_tables rotary gains products queries cache attended"),
        *fields(c_float, "epsilon clip scale"),
        *fields(c_int, "row_count capacity borrows"),
    )


class Plan:
    """How a block works on one variant of attention."""

    def __init__(self, shape: Shape, variant: int, card: Card) -> None:
        heads = self.heads = shape.variants[variant]
        self.slices = ceil_div(heads.width, WIDEST_SLICE)
        width, page_bytes = (
            round_up(ceil_div(heads.width, self.slices), 16),
            4 * shape.page * heads.width,
        )
        room = card.shared_bytes - 128
        self.queries = 128 if 4 * 128 * width + 3 * page_bytes <= room else FEWEST_QUERIES
        slots = min(MOST_PAGE_SLOTS, (room - 4 * self.queries * width) // page_bytes)
        self.shared_bytes = slots * page_bytes + 4 * self.queries * width + 128
        self.source = source("prefill/attention.cu").where(
            **shape.attention_constants(),
            WARPS=WARPS,
            FETCHING_WARPS=1,
            VARIANT=variant,
            QUERIES=self.queries,
            SLICE=width,
            PAGE_SLOTS=slots,
            PORTABLE=card.is_portable,
            SHARED_BYTES=self.shared_bytes,
        )

    def tiles(self, chunks: list[Chunk], page_tables: list[int]) -> list[tuple[int, ...]]:
        """Each is a `QueryTile`. The longest go first."""
        group, listed = self.heads.group, []
        for (_, start, end, row), table in zip(chunks, page_tables, strict=False):
            for first in range(start * group, end * group, self.queries):
                listed.append((first, min(first + self.queries, end * group), row - start, table))
        return sorted(listed, reverse=True)


class Attention(Plan):
    def __init__(self, shape: Shape, variant: int, card: Card) -> None:
        super().__init__(shape, variant, card)
        self._place_heads = card.kernel(self.source, "place_heads")
        self._attend = card.kernel(self.source, "attend")
        self._early = not card.is_portable
        self.tile_count = 0  # of the pass

    def launch(self, arguments: Arguments, rows: int) -> None:
        heads, threads = self.heads, 2 * self.queries
        vectors = rows * (heads.queries + (0 if arguments.borrows else 2 * heads.kv_heads))
        arguments.row_count = rows
        self._place_heads.launch(
            ceil_div(32 * vectors, threads), threads, arguments, early=self._early
        )
        blocks = self.tile_count * heads.kv_heads * self.slices
        self._attend.launch(blocks, threads, arguments, shared=self.shared_bytes, early=self._early)
