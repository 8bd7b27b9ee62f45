"""The host's side of gemm.cu: its tiles, and the choice among them."""

import ctypes
import enum
import functools
from collections.abc import Collection
from ctypes import c_float, c_int, c_void_p
from typing import NamedTuple

from ....runtime.card import Card
from ....runtime.compiler import Source
from ....runtime.integers import ceil_div
from ..config import STRIP, TILE, source
from ..structures import fields
from ..weights.matrix import UNIT_BYTES, Format, MatrixArgument, layout_constants

L2_BYTES_A_BLOCK = 43  # in a nanosecond, when all blocks load at once


class Ending(enum.IntEnum):
    """What becomes of a product."""

    ADDED = 0
    STORED = enum.auto()
    GATED = enum.auto()
    OWN_GATED = enum.auto()
    LOGITS = enum.auto()


class Arguments(ctypes.Structure):
    _fields_ = (
        ("matrix", MatrixArgument),
        *fields(c_void_p, "input output scales bias own groups group_count"),
        *fields(c_int, "ending rows capacity width expert_tiles is_gelu"),
        *fields(c_float, "scale cap"),
    )


class Tiling(NamedTuple):
    warpgroups: int  # 64 rows of the matrix each
    tokens: int
    nanoseconds: int  # for a strip, when the loads keep up

    def loads(self, cluster: int) -> int:
        """Bytes of bf16 for a strip."""
        return 2 * STRIP * (64 * self.warpgroups + self.tokens // cluster)

    def pieces(self, groups: int, tiles: int, cluster: int) -> int:
        return groups * cluster * ceil_div(tiles * TILE, 64 * self.warpgroups * cluster)


TILINGS = Tiling(2, 128, 800), Tiling(2, 64, 620), Tiling(1, 64, 520)


def gemm_source(tiling: Tiling, format: Format, card: Card) -> Source:
    return source("prefill/gemm.cu").where(
        **layout_constants([format]),
        **{ending.name: ending for ending in Ending},
        FETCHING_WARPS=1,
        FORMAT=format,
        UNIT_BYTES=UNIT_BYTES[format],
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
    """And the blocks that it needs."""

    def pieces(tiling: Tiling) -> int:
        return tiling.pieces(ceil_div(rows, tiling.tokens), tiles, cluster)

    def time(tiling: Tiling) -> float:
        loading = pieces(tiling) * tiling.loads(cluster) / (blocks * L2_BYTES_A_BLOCK)
        return max(ceil_div(pieces(tiling), blocks) * tiling.nanoseconds, loading)

    best = min(tilings, key=time)
    return best, min(blocks, pieces(best))


class Gemm:
    def __init__(self, card: Card, formats: Collection[Format], blocks: int) -> None:
        self._shared, self._tilings = card.shared_bytes, tilings_for(card)
        self._early = not card.is_portable
        self._cluster = 1 if card.is_portable else 2
        self._blocks = max(1, blocks // self._cluster) * self._cluster
        self._kernels = {
            (tiling, format): card.kernel(gemm_source(tiling, format, card), "gemm")
            for tiling in self._tilings
            for format in formats
        }

    def launch(self, arguments: Arguments, rows: int) -> None:
        tiles = arguments.expert_tiles
        tiling, blocks = choose_tiling(self._tilings, rows, tiles, self._blocks, self._cluster)
        self._launch(arguments, rows, tiling, blocks)

    def tiling_of_groups(self, mean_rows: float) -> Tiling:
        return self._tilings[0] if mean_rows > 48 else TILINGS[1]

    def launch_groups(self, arguments: Arguments, rows: int, mean_rows: float) -> None:
        self._launch(arguments, rows, self.tiling_of_groups(mean_rows), self._blocks)

    def _launch(self, arguments: Arguments, rows: int, tiling: Tiling, blocks: int) -> None:
        arguments.rows, kernel = rows, self._kernels[tiling, arguments.matrix.format]
        kernel.launch(
            blocks, 128 * (tiling.warpgroups + 1), arguments, shared=self._shared, early=self._early
        )
