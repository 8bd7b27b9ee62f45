"""`megablocks.ops`.

`indices` gives the slot at each sorted position, `bin_ids` its expert, and `bins` where each
expert's positions end. `weights` are in the order of the slots.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import integer
from .. import native, unfused
from ..checks import FLOATS, INTEGERS, autocast, check_bins, check_tensor, refuse_second_derivative

__all__ = [
    "binned_gather",
    "binned_scatter",
    "exclusive_cumsum",
    "gather",
    "histogram",
    "inclusive_cumsum",
    "padded_gather",
    "padded_scatter",
    "repeat",
    "replicate",
    "round_up",
    "scatter",
    "sort",
    "sum",
    "topology",
]


def sort(x: Tensor, end_bit: int | None = None) -> tuple[Tensor, Tensor]:
    values, positions = torch.empty_like(x), torch.empty_like(x)
    native.sort(x, 8 * x.itemsize if end_bit is None else end_bit, values, positions)
    return values, positions


def histogram(x: Tensor, max_val: int) -> Tensor:
    return native.histogram(x, max_val)


def inclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    return _cumsum(native.inclusive_cumsum, x, dim)


def exclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    return _cumsum(native.exclusive_cumsum, x, dim)


def _cumsum(operation: Callable[[Tensor, int, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    if x.dim() == 1:
        return _cumsum(operation, x[None], 1).squeeze()
    return operation(x, dim, torch.empty_like(x))


def topology(
    padded_bins: Tensor, block_size: int, output_block_rows: int, output_block_columns: int
) -> Tensor:
    rows = integer("output_block_rows", _number(output_block_rows), 0)
    columns = integer("output_block_columns", _number(output_block_columns), 0)
    out = padded_bins.new_zeros(rows * columns, dtype=torch.int16)
    return native.indices(padded_bins, block_size, rows, columns, out)


def _number(size: int | Tensor) -> object:
    """Callers take sizes from bins and counts, and often leave them as tensors."""
    return size.item() if isinstance(size, Tensor) and size.numel() == 1 else size


def replicate(x: Tensor, bins: Tensor, num_outputs: int) -> Tensor:
    out: Tensor = _Replicate.apply(x, bins, integer("num_outputs", _number(num_outputs), 0))
    return out


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bins: Tensor, num_outputs: int) -> Tensor:
        ctx.save_for_backward(bins)
        return native.replicate_forward(x, bins, x.new_zeros(len(x), num_outputs))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("replicate")
        (bins,) = ctx.saved_tensors
        out = grad.new_empty(len(grad), len(bins))
        return native.replicate_backward(grad, bins, out), None, None


def round_up(x: Tensor, value: int) -> Tensor:
    check_tensor("x", x, x.shape, INTEGERS)
    value = integer("value", value, 1)
    return torch.div(x + (value - 1), value, rounding_mode="trunc") * value


def repeat(x: Tensor, tiling: Sequence[int]) -> Tensor:
    return x if all(factor == 1 for factor in tiling) else x.repeat(*tiling)


def sum(x: Tensor, dim: int = 0) -> Tensor:
    return x.squeeze(dim) if x.shape[dim] == 1 else x.sum(dim)


def gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Tensor:
    return _gather(x, indices, _rows(x, indices, bin_ids, bins), len(indices), top_k)


def scatter(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> Tensor:
    rows = _rows(x, indices, bin_ids, bins)
    check_tensor("x", x, (len(indices), "hidden"), FLOATS)
    return _scatter(x, indices, rows, weights, top_k)


def padded_gather(
    x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int
) -> Tensor:
    rows = _padded_rows(x, indices, bin_ids, bins, padded_bins)
    row_count = integer("the end of padded_bins", int(padded_bins[-1]), 0)
    return _gather(x, indices, rows, row_count, top_k)


def padded_scatter(
    x: Tensor,
    indices: Tensor,
    bin_ids: Tensor,
    weights: Tensor | None,
    bins: Tensor,
    padded_bins: Tensor,
    top_k: int,
) -> Tensor:
    rows = _padded_rows(x, indices, bin_ids, bins, padded_bins)
    check_tensor("x", x, ("rows", "hidden"), FLOATS)
    check_bins("padded_bins", padded_bins, x.shape[0], "x has")
    return _scatter(x, indices, rows, weights, top_k)


def binned_gather(x: Tensor, indices: Tensor, bins: Tensor, bin_size: int, top_k: int) -> Tensor:
    bin_size = integer("bin_size", _number(bin_size), 0)
    rows = _binned_rows(x, indices, bins, bin_size)
    gathered = _gather(x, indices, rows, len(bins) * bin_size, top_k)
    return gathered.view(len(bins), bin_size, x.shape[1])


def binned_scatter(
    x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, top_k: int
) -> Tensor:
    check_tensor("x", x, (bins.numel(), "bin_size", "hidden"), FLOATS)
    rows = _binned_rows(x, indices, bins, x.shape[1])
    return _scatter(x.flatten(0, 1), indices, rows, weights, top_k)


def _rows(x: Tensor, indices: Tensor, bin_ids: Tensor | None, bins: Tensor) -> Tensor:
    """Returns the row of each sorted position. The three layouts differ in nothing else."""
    check_tensor("indices", indices, ("slots",), INTEGERS, x.device)
    check_tensor("bins", bins, ("experts",), INTEGERS, x.device)
    if len(bins) == 0:
        raise ValueError("bins must have an expert at least")
    check_bins("bins", bins, len(indices), "indices has")
    if bin_ids is not None:
        check_tensor("bin_ids", bin_ids, indices.shape, INTEGERS, x.device)
    return torch.arange(len(indices), device=x.device)


def _padded_rows(
    x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor
) -> Tensor:
    position = _rows(x, indices, bin_ids, bins)
    check_tensor("padded_bins", padded_bins, bins.shape, INTEGERS, x.device)
    expert = torch.searchsorted(bins.long().contiguous(), position, right=True)
    padding = padded_bins - bins
    check_bins("padded_bins - bins", padding, torch.iinfo(padding.dtype).max, "the dtype holds")
    return position + _starts(padding)[expert]


def _binned_rows(x: Tensor, indices: Tensor, bins: Tensor, bin_size: int) -> Tensor:
    position = _rows(x, indices, None, bins)
    expert = torch.searchsorted(bins.long().contiguous(), position, right=True)
    rank = position - _starts(bins)[expert]
    return (expert * bin_size + rank).where(rank < bin_size, -1)


def _starts(ends: Tensor) -> Tensor:
    return torch.nn.functional.pad(ends, (1, 0))


def _gather(x: Tensor, indices: Tensor, rows: Tensor, row_count: int, top_k: int) -> Tensor:
    positions, slots = _maps(indices, rows, row_count, top_k)
    check_tensor("x", x, (len(positions), "hidden"), FLOATS)
    return unfused.gather(autocast(x), positions, slots)


def _scatter(
    x: Tensor, indices: Tensor, rows: Tensor, weights: Tensor | None, top_k: int
) -> Tensor:
    positions, slots = _maps(indices, rows, len(x), top_k)
    if weights is not None:
        check_tensor("weights", weights, indices.shape, FLOATS, x.device)
        weights = autocast(weights).view(positions.shape)
    return unfused.scatter(autocast(x), positions, slots, weights)


def _maps(indices: Tensor, rows: Tensor, row_count: int, top_k: int) -> tuple[Tensor, Tensor]:
    """Returns the row of each slot and the slot in each row, without pairs out of range."""
    slot_count, slots = len(indices), indices.long()
    if slot_count % integer("top_k", top_k, 1):
        raise ValueError(f"indices has {slot_count} slots, which is no multiple of top_k={top_k}")
    kept = (slots >= 0) & (slots < slot_count) & (rows >= 0) & (rows < row_count)

    def table(keys: Tensor, values: Tensor, length: int) -> Tensor:
        spare = keys.new_full([length + 1], -1)  # its last entry takes what is left out
        return spare.scatter_(0, keys.where(kept, length), values)[:length]

    return table(slots, rows, slot_count).view(-1, top_k), table(rows, slots, row_count)
