"""The host's side of gemm.cu: its tiles, and the choice among them."""

import ctypes
import functools
from ctypes import c_int, c_void_p
from pathlib import Path
from typing import NamedTuple

from ...runtime.card import Card
from ...runtime.compiler import Source
from ..program import Kind
from .matrix import Format, MatrixArgument, layout_constants
from .shape import TILE
from .structures import fields

KINDS = Kind.QKV, Kind.ATTENTION_OUT, Kind.GATE_UP, Kind.DOWN


class Arguments(ctypes.Structure):
    _fields_ = (
        ("matrix", MatrixArgument),
        *fields(c_void_p, "input output scale bias"),
        *fields(c_int, "kind rows capacity width"),
    )


class Tiling(NamedTuple):
    warpgroups: int  # 64 rows of the matrix each
    tokens: int

    def pieces(self, rows: int, tiles: int) -> int:
        return -(-rows // self.tokens) * -(-tiles * TILE // (64 * self.warpgroups))


TILINGS = Tiling(2, 128), Tiling(2, 64), Tiling(1, 64), Tiling(1, 32)
TURNS = 1


@functools.lru_cache(1024)
def choose_tiling(rows: int, tiles: int, blocks: int) -> tuple[Tiling, int]:
    """And the blocks that it needs. A block's time goes with the bytes that it loads."""

    def loads(tiling: Tiling) -> int:
        return -(-tiling.pieces(rows, tiles) // blocks) * (64 * tiling.warpgroups + tiling.tokens)

    best = min(TILINGS, key=loads)
    return best, min(blocks, best.pieces(rows, tiles))


def gemm_source(tiling: Tiling, format: Format, shared_bytes: int) -> Source:
    return Source(Path(__file__).with_name("gemm.cu")).where(
        **layout_constants(format),
        **{kind.name: kind for kind in KINDS},
        WARPGROUPS=tiling.warpgroups,
        TOKENS=tiling.tokens,
        SHARED_BYTES=shared_bytes,
        TURNS=TURNS,
    )


class Gemm:
    def __init__(self, card: Card, formats: set[Format]) -> None:
        self._shared = card.shared_bytes
        self._kernels = {
            (tiling, format): card.kernel(gemm_source(tiling, format, self._shared), "gemm")
            for tiling in TILINGS
            for format in formats
        }

    def launch(self, arguments: Arguments, rows: int, blocks: int) -> None:
        arguments.rows, matrix = rows, arguments.matrix
        tiling, blocks = choose_tiling(rows, matrix.tiles, blocks)
        threads = 128 * (tiling.warpgroups + 1)
        self._kernels[tiling, matrix.format].launch(blocks, threads, arguments, shared=self._shared)
