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

L2_BYTES_A_BLOCK = 43  # in a nanosecond, when all blocks load at once
ADDING_NANOSECONDS, SUMS_A_NANOSECOND = 2500, 500  # of `add_segments`
PREFETCHED_STRIPS = 4

Arguments = read_struct(ROOT / "prefill/gemm_outputs.cuh", "Arguments", MatrixArgument)


class Tiling(NamedTuple):
    warpgroups: int  # 64 rows of the matrix each
    tokens: int
    nanoseconds: int  # for a strip, when the loads keep up

    def loads(self, cluster: int) -> int:
        """Counts the bytes that a block loads for a strip in bf16."""
        return 2 * STRIP * (64 * self.warpgroups + self.tokens // cluster)

    def pieces(self, groups: int, tiles: int, cluster: int) -> int:
        return groups * cluster * ceil_div(tiles * TILE, 64 * self.warpgroups * cluster)


TILINGS = Tiling(2, 128, 800), Tiling(2, 64, 620), Tiling(1, 64, 520)


def gemm_source(tiling: Tiling, format: Format, card: Card) -> Source:
    return source("prefill/gemm.cu").where(
        **layout_constants([format]),
        **constants_of(Epilogue),
        EPILOGUES=(1 << len(Epilogue)) - 1,
        FETCHING_WARPS=1,
        PREFETCHED_STRIPS=PREFETCHED_STRIPS,
        WARPGROUPS=tiling.warpgroups,
        TOKENS=tiling.tokens,
        PORTABLE=card.is_portable,
        SHARED_BYTES=card.shared_bytes,
    )


def tilings_for(card: Card) -> tuple[Tiling, ...]:
    """Elsewhere than on Hopper, the registers do not allow the largest."""
    return TILINGS[1:] if card.is_portable else TILINGS


class Choice(NamedTuple):
    tiling: Tiling
    splits: int  # 1, or the number of segments if each is a piece of its own


@functools.lru_cache(1024)
def choose(
    tilings: tuple[Tiling, ...], rows: int, tiles: int, strips: int, blocks: int, cluster: int
) -> Choice:
    """Returns the fastest way to cut a product into pieces."""

    def time(choice: Choice) -> float:
        tiling, splits = choice
        pieces = splits * tiling.pieces(ceil_div(rows, tiling.tokens), tiles, cluster)
        loading = pieces * tiling.loads(cluster) / (blocks * L2_BYTES_A_BLOCK)
        a_strip = max(ceil_div(pieces, blocks) * tiling.nanoseconds, loading)
        adding = ADDING_NANOSECONDS + splits * rows * tiles * TILE / SUMS_A_NANOSECOND
        return a_strip * ceil_div(strips, splits) + adding * (splits > 1)

    can_split = strips > 1 and rows * tiles * TILE <= MOST_SPLIT_OUTPUTS
    options = (1, min(WARPS, strips)) if can_split else (1,)
    return min((Choice(tiling, splits) for tiling in tilings for splits in options), key=time)


class Gemm:
    def __init__(self, card: Card, segments: Tensor, blocks: int) -> None:
        self._shared, self._tilings, self._segments = card.shared_bytes, tilings_for(card), segments
        self._cluster = 1 if card.is_portable else 2
        self._blocks = max(1, blocks // self._cluster) * self._cluster
        self._kernel = functools.cache(
            lambda name, *key: card.kernel(gemm_source(*key, card), name)
        )

    def tiling_of_groups(self, mean_rows: float) -> Tiling:
        return self._tilings[0] if mean_rows > 48 else TILINGS[1]

    def calls(self, arguments: Struct, format: Format, rows: int) -> Iterator[Call]:
        tiles, strips, cluster = arguments.expert_tiles, arguments.matrix.strips, self._cluster
        tiling, splits = choose(self._tilings, rows, tiles, strips, self._blocks, cluster)
        pieces = splits * tiling.pieces(ceil_div(rows, tiling.tokens), tiles, cluster)
        segments = self._segments.data_ptr() if splits > 1 else None
        given = arguments.bytes_with(rows=rows, segments=segments)
        yield self._call(given, format, tiling, min(pieces, self._blocks))
        if segments:
            adder = self._kernel("add_segments", tiling, format)
            yield Call(adder, ceil_div(rows, 8) * ceil_div(tiles, 8), 128, given)

    def grouped(self, arguments: Struct, format: Format, rows: int, tiling: Tiling) -> Call:
        """A product with experts comes with the tiling that its rows were grouped for."""
        return self._call(arguments.bytes_with(rows=rows), format, tiling, self._blocks)

    def _call(self, arguments: bytes, format: Format, tiling: Tiling, blocks: int) -> Call:
        kernel, threads = self._kernel("gemm", tiling, format), 128 * (tiling.warpgroups + 1)
        return Call(kernel, blocks, threads, arguments, self._shared)
