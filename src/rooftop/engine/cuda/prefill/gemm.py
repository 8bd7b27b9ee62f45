"""The host's side of gemm.cu: its tiles, and the choice among them."""

import functools
from typing import NamedTuple

from ....runtime.card import Card
from ....runtime.compiler import Source
from ....runtime.graph import Call
from ....runtime.integers import ceil_div
from ....runtime.structs import Struct, read_struct
from ...program import Epilogue
from ...weights.formats import Format
from ..config import ROOT, STRIP, TILE, constants_of, source
from ..weights.matrix import MatrixArgument, layout_constants

L2_BYTES_A_BLOCK = 43  # in a nanosecond, when all blocks load at once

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
        WARPGROUPS=tiling.warpgroups,
        TOKENS=tiling.tokens,
        PORTABLE=card.is_portable,
        SHARED_BYTES=card.shared_bytes,
    )


def tilings_for(card: Card) -> tuple[Tiling, ...]:
    """Elsewhere than on Hopper, the registers do not allow the largest."""
    return TILINGS[1:] if card.is_portable else TILINGS


@functools.lru_cache(1024)
def choose_tiling(
    tilings: tuple[Tiling, ...], rows: int, tiles: int, blocks: int, cluster: int
) -> tuple[Tiling, int]:
    """Returns the fastest tiling, and the blocks that it needs."""

    def pieces(tiling: Tiling) -> int:
        return tiling.pieces(ceil_div(rows, tiling.tokens), tiles, cluster)

    def time(tiling: Tiling) -> float:
        loading = pieces(tiling) * tiling.loads(cluster) / (blocks * L2_BYTES_A_BLOCK)
        return max(ceil_div(pieces(tiling), blocks) * tiling.nanoseconds, loading)

    best = min(tilings, key=time)
    return best, min(blocks, pieces(best))


class Gemm:
    def __init__(self, card: Card, blocks: int) -> None:
        self._shared, self._tilings = card.shared_bytes, tilings_for(card)
        self._cluster = 1 if card.is_portable else 2
        self._blocks = max(1, blocks // self._cluster) * self._cluster
        self._kernel = functools.cache(lambda *key: card.kernel(gemm_source(*key, card), "gemm"))

    def tiling_of_groups(self, mean_rows: float) -> Tiling:
        return self._tilings[0] if mean_rows > 48 else TILINGS[1]

    def call(
        self, arguments: Struct, format: Format, rows: int, tiling: Tiling | None = None
    ) -> Call:
        """A product with experts comes with the tiling that its rows were grouped for."""
        blocks, tiles = self._blocks, arguments.expert_tiles
        if tiling is None:
            tiling, blocks = choose_tiling(self._tilings, rows, tiles, blocks, self._cluster)
        kernel, threads = self._kernel(tiling, format), 128 * (tiling.warpgroups + 1)
        return Call(kernel, blocks, threads, arguments.bytes_with(rows=rows), self._shared)
