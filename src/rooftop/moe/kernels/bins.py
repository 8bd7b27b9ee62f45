"""Counting into bins, running totals of bins, and finding the bin of a position."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.integers import ceil_div
from .launching import launch, strided

BLOCK = 1024
LOCAL_BINS = (256, 1024)  # more than these are counted straight in memory


@triton.jit(do_not_specialize=["x_row_stride", "out_row_stride", "length", "exclusive"])
def cumsum_kernel(
    x, x_row_stride, x_stride,
    out, out_row_stride, out_stride,
    length, exclusive, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros([], tl.int64)
    for start in range(0, length, BLOCK):
        index = (start + tl.arange(0, BLOCK)).to(tl.int64)
        values = tl.load(x + row * x_row_stride + index * x_stride, index < length, 0)
        values = values.to(tl.int64)
        sums = total + tl.cumsum(values, 0) - exclusive * values
        tl.store(out + row * out_row_stride + index * out_stride, sums, index < length)
        total += tl.sum(values)


def cumsum(x: Tensor, exclusive: bool, out: Tensor) -> None:
    rows, length = x.shape
    sizes = {"BLOCK": 256 if length <= 256 else BLOCK, "num_warps": 8}
    launch(cumsum_kernel, rows, *strided(x), *strided(out), length, int(exclusive), **sizes)


@triton.jit(do_not_specialize=["groups", "rows"])
def offsets_kernel(sizes, size_stride, offsets, groups, rows, BLOCK: tl.constexpr):
    total = tl.zeros([], tl.int64)
    for start in range(0, groups + 1, BLOCK):
        group = (start + tl.arange(0, BLOCK)).to(tl.int64)
        size = tl.load(sizes + group * size_stride, group < groups, 0)
        size = tl.minimum(tl.maximum(size, 0), rows)
        first = tl.minimum(total + tl.cumsum(size, 0) - size, rows)
        tl.store(offsets + group, first, group <= groups)
        total += tl.sum(size)


def offsets_of(sizes: Tensor, rows: int) -> Tensor:
    offsets = sizes.new_empty(len(sizes) + 1, dtype=torch.int32)
    launch(offsets_kernel, 1, *strided(sizes), offsets, len(sizes), rows, BLOCK=256)
    return offsets


@triton.jit(do_not_specialize=["x_row_stride", "length", "bins"])
def histogram_kernel(
    x, x_row_stride, x_stride, counts, length, bins, LOCAL_BINS: tl.constexpr, BLOCK: tl.constexpr
):
    per_row = tl.cdiv(length.to(tl.int64), BLOCK)
    row = tl.program_id(0) // per_row
    index = tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * x_row_stride + index * x_stride, index < length, -1)
    counted = (values >= 0) & (values < bins)
    counts += row * bins
    if LOCAL_BINS is None:
        tl.atomic_add(counts + values, 1, counted, sem="relaxed")
    else:
        local = tl.histogram(tl.where(counted, values, bins).to(tl.int32), LOCAL_BINS)
        value = tl.arange(0, LOCAL_BINS)
        tl.atomic_add(counts + value, local, (value < bins) & (local > 0), sem="relaxed")


def histogram(x: Tensor, bins: int) -> Tensor:
    rows, length = x.shape
    counts = x.new_zeros(rows, bins, dtype=torch.int32)
    programs = rows * ceil_div(length, BLOCK)
    launch(histogram_kernel, programs, *strided(x), counts, length, bins, local_bins(bins), BLOCK)
    return counts


def local_bins(bins: int) -> int | None:
    """Sizes a histogram in registers that has one bin to spare, for what is out of range."""
    return next((size for size in LOCAL_BINS if bins < size), None)


@triton.jit
def find_bin(ends, end_stride, bins, position):
    """Finds by binary search the first bin whose end lies beyond each position, or else `bins`."""
    low = tl.zeros(position.shape, tl.int64)
    remaining = bins
    while remaining > 0:
        middle = low + (remaining - 1) // 2
        low = tl.where(tl.load(ends + middle * end_stride) <= position, middle + 1, low)
        remaining //= 2
    return low


@triton.jit(do_not_specialize=["experts", "block_size", "rows", "columns"])
def indices_kernel(
    ends, end_stride, out, out_stride, experts, block_size, rows, columns, BLOCK: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = index // columns
    expert = find_bin(ends, end_stride, experts, (row + 1) * block_size - 1)
    column = expert * columns + index % columns
    tl.store(out + index * out_stride, column, (row < rows) & (expert < experts))


def indices(padded_bins: Tensor, block_size: int, out: Tensor) -> None:
    launch(
        indices_kernel, ceil_div(out.numel(), 256),
        *strided(padded_bins), *strided(out.view(-1)), len(padded_bins), block_size, *out.shape,
        BLOCK=256,
    )  # fmt: skip


@triton.jit(do_not_specialize=["x_row_stride", "out_row_stride", "bins", "length"])
def replicate_kernel(
    x, x_row_stride, x_stride,
    ends, end_stride,
    out, out_row_stride, out_stride,
    bins, length, BLOCK: tl.constexpr,
):  # fmt: skip
    per_row = tl.cdiv(length, BLOCK).to(tl.int64)
    row = tl.program_id(0) // per_row
    index = tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)
    source = find_bin(ends, end_stride, bins, index)
    covered = (index < length) & (source < bins)
    values = tl.load(x + row * x_row_stride + source * x_stride, covered)
    tl.store(out + row * out_row_stride + index * out_stride, values, covered)


def replicate(x: Tensor, bins: Tensor, out: Tensor) -> None:
    rows, length = out.shape
    launch(
        replicate_kernel, rows * ceil_div(length, 256),
        *strided(x), *strided(bins), *strided(out), len(bins), length, BLOCK=256,
    )  # fmt: skip
