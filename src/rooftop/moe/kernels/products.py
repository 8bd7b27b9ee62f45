"""The two plain grouped GEMMs. `gemm` says what they compute."""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.integers import ceil_div
from ..plan import most_row_tiles
from .launching import early, launch, strided, take_turn
from .tiling import accumulate, banded, choose_tiles, find_tile, row_starts, tile_options


@triton.jit(do_not_specialize=["groups"])
def multiply_kernel(
    a, a_row_stride, a_k_stride,
    b, b_group_stride, b_k_stride, b_column_stride,
    bias, bias_group_stride, bias_column_stride,
    out, out_row_stride, out_column_stride,
    offsets, sources, groups, depth, width,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    group, first, end, column_tile = find_tile(offsets, groups, width, BLOCK_M, BLOCK_N)
    if first == end:
        return
    row = first + tl.arange(0, BLOCK_M)
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    column_exists = column < width
    column = column.to(tl.int64)

    a_rows = row_starts(a, a_row_stride, sources, row, end)
    b_columns = b + group * b_group_stride + column * b_column_stride
    sums, _ = accumulate(
        a_rows, a_k_stride, b_columns, b_k_stride, None, None, column_exists, depth, BLOCK_K
    )
    if bias is not None:
        bias_columns = bias + group * bias_group_stride + column * bias_column_stride
        sums += tl.load(bias_columns, column_exists, 0.0).to(tl.float32)[None, :]
    target = out + row.to(tl.int64)[:, None] * out_row_stride + column[None, :] * out_column_stride
    tl.store(target, sums, (row < end)[:, None] & column_exists[None, :])


def multiply(
    a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None, bias: Tensor | None, out: Tensor
) -> None:
    rows, (groups, depth, width) = len(out), b.shape
    tiles = choose_tiles("forward", rows, groups, width, a, b, out)
    launch(
        multiply_kernel, most_row_tiles(rows, groups, tiles.m) * ceil_div(width, tiles.n),
        *strided(a), *strided(b), *strided(bias, 2), *strided(out),
        offsets, sources, groups, depth, width, **tile_options(tiles), **early(a, starts=False),
    )  # fmt: skip


@triton.jit
def multiply_transposed_kernel(
    a, a_row_stride, a_column_stride,
    b, b_row_stride, b_column_stride,
    out, out_group_stride, out_row_stride, out_column_stride,
    offsets, sources, height, width,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program sums all of a group's rows for its tile, in order."""
    row_tiles, column_tiles = tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N)
    group = (tl.program_id(0) // (row_tiles * column_tiles)).to(tl.int64)
    tile = tl.program_id(0) % (row_tiles * column_tiles)
    row_tile, column_tile = banded(tile, row_tiles, column_tiles)
    m = (row_tile * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    n = (column_tile * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    a_columns = a + m.to(tl.int64) * a_column_stride
    b_columns = b + n.to(tl.int64) * b_column_stride

    first, end = tl.load(offsets + group), tl.load(offsets + group + 1)
    k = tl.arange(0, BLOCK_K)
    if sources is not None:
        next_source = tl.load(sources + first + k, first + k < end, 0)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(first, end, BLOCK_K):
        row = start + k
        if sources is None:
            source = row
        else:  # read a step ahead, so that the copy of b does not wait for it
            source = next_source
            next_source = tl.load(sources + row + BLOCK_K, row + BLOCK_K < end, 0)
        a_tile = a_columns + row.to(tl.int64)[None, :] * a_row_stride
        b_tile = b_columns + source.to(tl.int64)[:, None] * b_row_stride
        a_values = tl.load(a_tile, (m < height) & (row < end)[None, :], 0.0)
        b_values = tl.load(b_tile, (row < end)[:, None] & (n < width), 0.0)
        sums = tl.dot(a_values, b_values, sums, input_precision="ieee")

    target = out + group * out_group_stride + m.to(tl.int64) * out_row_stride
    tl.store(target + n.to(tl.int64) * out_column_stride, sums, (m < height) & (n < width))


def multiply_transposed(
    a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None, out: Tensor
) -> None:
    groups, height, width = out.shape
    # Groups begin at any row, so a vector that ran along the rows would not be aligned.
    tiles = choose_tiles("transposed", len(a), groups, width, a[:, None], b[:, None], out)
    launch(
        multiply_transposed_kernel, groups * ceil_div(height, tiles.m) * ceil_div(width, tiles.n),
        *strided(a), *strided(b), *strided(out),
        offsets, sources, height, width, **tile_options(tiles),
    )  # fmt: skip
