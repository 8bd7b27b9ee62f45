"""The host's side of gemm.cu: its tiles, and the choice among them."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ....runtime.card import Card
from ....runtime.compiler import Source
from ....runtime.graph import Call
from ....runtime.integers import ceil_div
from ....runtime.structs import Struct, read_struct
from ...program import Epilogue
from ...weights.formats import Format
from ..config import MOST_SPLIT_OUTPUTS, ROOT, STRIP, TILE, WARPS, constants_of, source
from ..weights.matrix import MatrixArgument, layout_constants

# Fitted on an H200, in nanoseconds. A multiprocessor takes in bytes more slowly than it multiplies.
BYTES_A_NANOSECOND, STRIP_COST, BLOCK_COST = 85, 100, 20
SUMS_A_NANOSECOND, ADDING_COST = 1000, 3000  # of `add_segments`

Arguments = read_struct(ROOT / "prefill/gemm_outputs.cuh", "Arguments", MatrixArgument)


class Tiling(NamedTuple):
    warpgroups: int  # 64 rows of the matrix each
    tokens: int

    def strip_bytes(self, format: Format) -> int:
        return format.nbytes(64 * self.warpgroups, STRIP) + 2 * self.tokens * STRIP

    def pieces(self, rows: int, tiles: int, cluster: int) -> int:
        return (
            ceil_div(rows, self.tokens)
            * cluster
            * ceil_div(tiles * TILE, 64 * self.warpgroups * cluster)
        )


TILINGS = Tiling(2, 128), Tiling(2, 64), Tiling(1, 64), Tiling(2, 32)


def gemm_source(tiling: Tiling, format: Format, card: Card) -> Source:
    return source("prefill/gemm.cu").where(
        **layout_constants([format]),
        **constants_of(Epilogue),
        EPILOGUES=(1 << len(Epilogue)) - 1,
        FETCHING_WARPS=1,
        WARPGROUPS=tiling.warpgroups,
        TOKENS=tiling.tokens,
        PORTABLE=card.is_portable,
        SHARED_BYTES=card.shared_bytes,
    )


def tilings_for(card: Card) -> tuple[Tiling, ...]:
    """Only Hopper has the registers for the largest tiling."""
    return TILINGS[1:] if card.is_portable else TILINGS


class Choice(NamedTuple):
    tiling: Tiling
    splits: int  # 1, or the number of segments if each is a piece of its own


@functools.lru_cache(1024)
def choose(
    tilings: tuple[Tiling, ...],
    rows: int,
    tiles: int,
    strips: int,
    format: Format,
    blocks: int,
    cluster: int,
) -> Choice:
    """Returns the fastest way to cut a product into pieces."""

    def time(choice: Choice) -> float:
        tiling, splits = choice
        pieces = splits * tiling.pieces(rows, tiles, cluster)
        a_strip = STRIP_COST + tiling.strip_bytes(format) / BYTES_A_NANOSECOND
        multiplying = ceil_div(pieces, blocks) * ceil_div(strips, splits) * a_strip
        adding = ADDING_COST + splits * rows * tiles * TILE / SUMS_A_NANOSECOND
        return multiplying + BLOCK_COST * min(pieces, blocks) + adding * (splits > 1)

    can_split = strips > 1 and rows * tiles * TILE <= MOST_SPLIT_OUTPUTS
    options = (1, min(WARPS, strips)) if can_split else (1,)
    return min((Choice(tiling, splits) for tiling in tilings for splits in options), key=time)


class Gemm:
    def __init__(self, card: Card, segments: Tensor, blocks: int) -> None:
        self._shared, self._tilings, self._segments = card.shared_bytes, tilings_for(card), segments
        self._cluster = 1 if card.is_portable else 2
        self._blocks = max(1, blocks // self._cluster) * self._cluster
        self._source, self._card = functools.cache(functools.partial(gemm_source, card=card)), card

    def tiling_of_groups(self, mean_rows: float) -> Tiling:
        return self._tilings[0] if mean_rows > 48 else TILINGS[1]

    def calls(self, arguments: Struct, format: Format, rows: int) -> Iterator[Call]:
        tiles, strips, cluster = arguments.expert_tiles, arguments.matrix.strips, self._cluster
        tiling, splits = choose(self._tilings, rows, tiles, strips, format, self._blocks, cluster)
        pieces = splits * tiling.pieces(rows, tiles, cluster)
        segments = self._segments.data_ptr() if splits > 1 else None
        given = arguments.bytes_with(rows=rows, segments=segments)
        yield self._call(given, format, tiling, min(pieces, self._blocks))
        if segments:
            adder = self._card.kernel(self._source(tiling, format), "add_segments")
            yield Call(adder, ceil_div(rows, 8) * ceil_div(tiles, 8), 128, given)

    def grouped(self, arguments: Struct, format: Format, rows: int, tiling: Tiling) -> Call:
        """A product with experts comes with the tiling that its rows were grouped for."""
        return self._call(arguments.bytes_with(rows=rows), format, tiling, self._blocks)

    def _call(self, arguments: bytes, format: Format, tiling: Tiling, blocks: int) -> Call:
        kernel = self._card.kernel(self._source(tiling, format), "gemm")
        return Call(kernel, blocks, 128 * (tiling.warpgroups + 1), arguments, self._shared)
