"""Sums and dot products of gathered rows. Each result has one writer, so there are no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from ...runtime.integers import ceil_div
from .launching import early, launch, strided, take_turn
from .sorting import STRAY_ROW

BLOCK = 1024


@triton.jit(do_not_specialize=["position_stride", "weight_stride", "row_count", "top_k"])
def combine_kernel(
    rows, row_stride, column_stride,
    positions, position_stride, position_k_stride,
    weights, weight_stride, weight_k_stride,
    out, row_count, top_k, width,
    CHOICES: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    per_token = tl.cdiv(width, BLOCK)
    token = (tl.program_id(0) // per_token).to(tl.int64)
    column = tl.program_id(0) % per_token * BLOCK + tl.arange(0, BLOCK)
    rows += column.to(tl.int64)[None, :] * column_stride
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, top_k, CHOICES):
        k = (start + tl.arange(0, CHOICES)).to(tl.int64)[:, None]
        row = tl.load(positions + token * position_stride + k * position_k_stride, k < top_k, -1)
        present = (row >= 0) & (row < row_count)
        terms = tl.load(rows + row.to(tl.int64) * row_stride, present & (column < width), 0.0)
        scale = tl.where(row == STRAY_ROW, float("nan"), 1.0)
        if weights is not None:
            weight = tl.load(weights + token * weight_stride + k * weight_k_stride, present, 0.0)
            scale *= weight.to(tl.float32)
        total += tl.sum(terms.to(tl.float32) * scale, 0)
    tl.store(out + token * width + column, total, column < width)


def combine(rows: Tensor, positions: Tensor, weights: Tensor | None, out: Tensor) -> None:
    (tokens, top_k), width = positions.shape, rows.shape[1]
    launch(
        combine_kernel, tokens * ceil_div(width, BLOCK),
        *strided(rows), *strided(positions), *strided(weights, 2), out, len(rows), top_k, width,
        CHOICES=2 if top_k <= 2 else 8, BLOCK=BLOCK, **early(rows),
    )  # fmt: skip


@triton.jit(do_not_specialize=["position_stride", "row_count", "top_k"])
def dot_rows_kernel(
    x, x_stride, x_column_stride,
    rows, row_stride, column_stride,
    positions, position_stride, position_k_stride,
    out, row_count, top_k, width, BLOCK: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(0).to(tl.int64)
    token, k = slot // top_k, slot % top_k
    row = tl.load(positions + token * position_stride + k * position_k_stride).to(tl.int64)
    present = (row >= 0) & (row < row_count)
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        wanted = present & (column < width)
        column = column.to(tl.int64)
        left = tl.load(x + token * x_stride + column * x_column_stride, wanted, 0.0)
        right = tl.load(rows + row * row_stride + column * column_stride, wanted, 0.0)
        products += left.to(tl.float32) * right.to(tl.float32)
    tl.store(out + slot, tl.sum(products))


def dot_rows(x: Tensor, rows: Tensor, positions: Tensor, out: Tensor) -> None:
    launch(
        dot_rows_kernel, positions.numel(),
        *strided(x), *strided(rows), *strided(positions),
        out, len(rows), positions.shape[1], x.shape[1], BLOCK,
    )  # fmt: skip


@triton.jit
def sum_groups_kernel(
    x, row_stride, column_stride,
    out, out_stride, out_column_stride,
    offsets, sources, scales, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    per_group = tl.cdiv(width, COLUMNS)
    group = (tl.program_id(0) // per_group).to(tl.int64)
    column = tl.program_id(0) % per_group * COLUMNS + tl.arange(0, COLUMNS)
    x += column.to(tl.int64)[None, :] * column_stride
    end = tl.load(offsets + group + 1)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(tl.load(offsets + group), end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        source = row if sources is None else tl.load(sources + row, row < end, 0)
        terms = tl.load(x + source.to(tl.int64) * row_stride, (row < end) & (column < width), 0.0)
        terms = terms.to(tl.float32)
        if scales is not None:
            terms *= tl.load(scales + row, row < end, 0.0)
        sums += terms
    out += group * out_stride + column.to(tl.int64) * out_column_stride
    tl.store(out, tl.sum(sums, 0), column < width)


def sum_groups(
    x: Tensor, offsets: Tensor, sources: Tensor | None, scales: Tensor | None, out: Tensor
) -> None:
    groups, width = out.shape
    columns = 64 if width > 8 else 8
    launch(
        sum_groups_kernel, groups * ceil_div(width, columns),
        *strided(x), *strided(out), offsets, sources, scales, width,
        ROWS=4096 // columns, COLUMNS=columns, num_warps=8,
    )  # fmt: skip
