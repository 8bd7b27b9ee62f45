"""What the GEMM kernels share: choosing tiles, finding a program's tile, and the main loop."""

from typing import Any, Literal

import triton
import triton.language as tl
from torch import Tensor

from .. import plan

BAND = tl.constexpr(8)
GROUPS_AT_ONCE = tl.constexpr(256)


def choose_tiles(
    kind: Literal["forward", "activation_backward", "transposed"],
    rows: int,
    groups: int,
    columns: int,
    *matrices: Tensor,
) -> plan.Tiles:
    shape = plan.Shape(kind, rows, groups, columns, all(map(_is_vectorised, matrices)))
    return plan.plan(shape, plan.gpu_of(matrices[0].device))


def _is_vectorised(matrix: Tensor) -> bool:
    """All that Triton learns of an integer argument is whether it is 1 or a multiple of 16."""
    strides = matrix.stride()
    along = -1 if strides[-1] == 1 else -2
    others = [*strides[:-2], strides[-3 - along], matrix.shape[along], matrix.data_ptr()]
    return matrix.itemsize == 2 and strides[along] == 1 and not any(n % 16 for n in others)


def tile_options(tiles: plan.Tiles) -> dict[str, Any]:
    sizes = {"BLOCK_M": tiles.m, "BLOCK_N": tiles.n, "BLOCK_K": tiles.k}
    return {**sizes, "num_warps": tiles.warps, "num_stages": tiles.stages}


@triton.jit
def banded(program, row_tiles, column_tiles):
    """Programs sweep a band of rows column by column, so those that run together share the L2."""
    first = program // (BAND * column_tiles) * BAND
    height = tl.minimum(row_tiles - first, BAND)
    within = program % (BAND * column_tiles)
    return first + within % height, within // height


@triton.jit
def find_tile(offsets, groups, width, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Returns this program's group, first row, end of the group's rows, and column tile.

    Every group starts a new tile. The grid is a bound, and programs beyond the need get no rows.
    """
    column_tiles = tl.cdiv(width, BLOCK_N)
    tile, column_tile = banded(tl.program_id(0), tl.num_programs(0) // column_tiles, column_tiles)
    found, first, end = 0, 0, 0
    for start in range(0, groups, GROUPS_AT_ONCE):
        group = start + tl.arange(0, GROUPS_AT_ONCE)
        firsts = tl.load(offsets + group, group < groups, 0)
        ends = tl.load(offsets + group + 1, group < groups, 0)
        tiles = tl.cdiv(ends - firsts, BLOCK_M)
        within = tile - (tl.cumsum(tiles, 0) - tiles)
        is_it = (within >= 0) & (within < tiles)
        found += tl.sum(tl.where(is_it, group, 0))
        first += tl.sum(tl.where(is_it, firsts + within * BLOCK_M, 0))
        end += tl.sum(tl.where(is_it, ends, 0))
        tile -= tl.sum(tiles)
    return tl.cast(found, tl.int64), first, end, column_tile


@triton.jit
def row_starts(matrix, row_stride, sources, row, end):
    """Finds where each row of a tile begins. Rows past the end repeat the last, so need no mask."""
    row = tl.minimum(row, end - 1)
    if sources is not None:
        row = tl.load(sources + row)
    return matrix + row.to(tl.int64) * row_stride


@triton.jit
def accumulate(
    a, a_stride, b, b_stride, second_b, second_stride, column_exists, depth, BLOCK_K: tl.constexpr
):
    """Computes `a @ b` and any `a @ second_b`, given where their rows and columns begin."""
    k = tl.arange(0, BLOCK_K)
    a = a[:, None] + k.to(tl.int64)[None, :] * a_stride
    b = b[None, :] + k.to(tl.int64)[:, None] * b_stride
    if second_b is not None:
        second = second_b[None, :] + k.to(tl.int64)[:, None] * second_stride
    sums = tl.zeros([a.shape[0], b.shape[1]], tl.float32)
    second_sums = tl.zeros([a.shape[0], b.shape[1]], tl.float32)
    for start in range(0, depth, BLOCK_K):
        k_exists = k < depth - start
        b_exists = k_exists[:, None] & column_exists[None, :]
        a_tile = tl.load(a, k_exists[None, :], 0.0)
        sums = tl.dot(a_tile, tl.load(b, b_exists, 0.0), sums, input_precision="ieee")
        a += BLOCK_K * tl.cast(a_stride, tl.int64)
        b += BLOCK_K * tl.cast(b_stride, tl.int64)
        if second_b is not None:
            second_tile = tl.load(second, b_exists, 0.0)
            second_sums = tl.dot(a_tile, second_tile, second_sums, input_precision="ieee")
            second += BLOCK_K * tl.cast(second_stride, tl.int64)
    return sums, second_sums
