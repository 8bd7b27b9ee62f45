"""MegaBlocks' eight native operations, also found under `torch.ops.rooftop`.

They write into their output arguments and return the first, take any strides, never wait for the
GPU, and are not differentiable. A `bins` vector holds the inclusive running totals of the bins'
sizes. As in MegaBlocks, a failed check raises RuntimeError.
"""

import functools

import torch
from torch import Tensor

from ..runtime.overlap import overlap, overlaps_itself
from . import gemm
from .checks import FLOATS, INTEGERS, MOST_ROWS, check_bins, check_tensor
from .dispatch import implementation, operator, writer
from .steps import offsets_of_sizes

__all__ = [
    "exclusive_cumsum",
    "gmm",
    "histogram",
    "inclusive_cumsum",
    "indices",
    "replicate_backward",
    "replicate_forward",
    "sort",
]

_check = functools.partial(check_tensor, error=RuntimeError)


def _check_range(name: str, value: int, low: int, high: int = MOST_ROWS) -> None:
    if not low <= value <= high:
        raise RuntimeError(f"{name} must be from {low} to {high}, not {value}")


def _check_apart(name: str, output: Tensor, **others: Tensor) -> None:
    """A kernel's programs run in no order, so shared memory would make the result a race."""
    if overlaps_itself(output):
        raise RuntimeError(
            f"{name} must not have elements that share memory, but its shape is "
            f"{list(output.shape)} and its strides are {list(output.stride())}"
        )
    for other, tensor in others.items():
        if overlap(output, tensor):
            raise RuntimeError(f"{name} must not share memory with {other}")


def _cumsum(x: Tensor, dim: int, out: Tensor, exclusive: bool) -> Tensor:
    _check("x", x, ("rows", "length"), INTEGERS)
    _check("out", out, x.shape, [x.dtype], x.device)
    _check_range("the length of x", x.shape[1], 0)
    if dim != 1:
        raise RuntimeError(f"dim must be 1, not {dim}")
    is_in_place = out.data_ptr() == x.data_ptr() and out.stride() == x.stride()
    _check_apart("out", out, **({} if is_in_place else {"x": x}))
    implementation(x).cumsum(x, exclusive, out)
    return out


@writer("out")
def inclusive_cumsum(x: Tensor, dim: int, out: Tensor) -> Tensor:
    """`out[b, j]` is the sum of `x[b, : j + 1]`. Overflow wraps. `out` may be `x`."""
    return _cumsum(x, dim, out, exclusive=False)


@writer("out")
def exclusive_cumsum(x: Tensor, dim: int, out: Tensor) -> Tensor:
    """`out[b, j]` is the sum of `x[b, :j]`. Overflow wraps. `out` may be `x`."""
    return _cumsum(x, dim, out, exclusive=True)


@operator(fake=lambda x, num_bins: x.new_empty(*x.shape[:-1], num_bins, dtype=torch.int32))
def histogram(x: Tensor, num_bins: int) -> Tensor:
    """Counts each value from 0 to `num_bins - 1` in `x`, or in each of its rows."""
    _check("x", x, ("length",) if x.dim() < 2 else ("rows", "length"), INTEGERS)
    _check_range("the length of x", x.shape[-1], 0)
    _check_range("num_bins", num_bins, 0)
    counts: Tensor = implementation(x).histogram(torch.atleast_2d(x), num_bins)
    return counts if x.dim() == 2 else counts[0]


@writer("x_out", "iota_out")
def sort(x: Tensor, end_bit: int, x_out: Tensor, iota_out: Tensor) -> Tensor:
    """Sorts stably by the lowest `end_bit` bits. `iota_out` gets the original positions."""
    _check("x", x, ("length",), INTEGERS)
    _check("x_out", x_out, x.shape, [x.dtype], x.device)
    _check("iota_out", iota_out, x.shape, [x.dtype], x.device)
    _check_range("end_bit", end_bit, 0, 8 * x.itemsize)
    longest = min(torch.iinfo(x.dtype).max + 1, MOST_ROWS)
    _check_range(f"the length of x, whose positions are {x.dtype},", len(x), 0, longest)
    _check_apart("x_out", x_out, x=x)
    _check_apart("iota_out", iota_out, x=x, x_out=x_out)
    values, order = implementation(x).sort(x, end_bit)
    x_out.copy_(values)
    iota_out.copy_(order)
    return x_out


@writer("out")
def indices(
    padded_bins: Tensor,
    block_size: int,
    output_block_rows: int,
    output_block_columns: int,
    out: Tensor,
) -> Tensor:
    """Lists the column of each block of a block-sparse matrix.

    The matrix gives every expert its own columns.
    """
    _check("padded_bins", padded_bins, ("experts",), [torch.int32])
    _check_range("block_size", block_size, 1)
    _check_range("output_block_rows", output_block_rows, 0)
    _check_range("output_block_columns", output_block_columns, 0)
    blocks = output_block_rows, output_block_columns
    _check("out", out, [blocks[0] * blocks[1]], [torch.int16], padded_bins.device)
    _check_apart("out", out, padded_bins=padded_bins)
    if out.numel():
        rows = output_block_rows * block_size
        check_bins("padded_bins", padded_bins, rows, "output_block_rows covers", RuntimeError)
        implementation(out).indices(padded_bins, block_size, out.view(blocks))
    return out


def _check_bins(bins: Tensor, name: str, columns: int) -> None:
    _check_range(f"the length of {name}", columns, 0)
    check_bins("bins", bins, columns, f"{name} has", RuntimeError)


@writer("out")
def replicate_forward(x: Tensor, bins: Tensor, out: Tensor) -> Tensor:
    """Sets `out[b, j] = x[b, e]` for each j in bin e. Columns after the last bin are left alone."""
    _check("x", x, ("rows", "bins"), FLOATS + INTEGERS)
    _check("bins", bins, [x.shape[1]], [torch.int32], x.device)
    _check("out", out, (len(x), "length"), [x.dtype], x.device)
    _check_apart("out", out, x=x, bins=bins)
    if out.numel():
        _check_bins(bins, "out", out.shape[1])
        implementation(x).replicate(x, bins, out)
    return out


@writer("out")
def replicate_backward(grad: Tensor, bins: Tensor, out: Tensor) -> Tensor:
    """`out[b, e]` is the sum of `grad[b]` over bin e, added in float32."""
    _check("grad", grad, ("rows", "length"), FLOATS)
    _check("bins", bins, ("bins",), [torch.int32], grad.device)
    _check("out", out, (len(grad), len(bins)), [grad.dtype], grad.device)
    _check_apart("out", out, grad=grad, bins=bins)
    _check_bins(bins, "grad", grad.shape[1])
    offsets = torch.nn.functional.pad(bins.clamp(0, grad.shape[1]), (1, 0))
    implementation(grad).sum_groups(grad.T, offsets, None, None, out.T)
    return out


@writer("c")
def gmm(
    a: Tensor, b: Tensor, c: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool
) -> Tensor:
    """Computes a matrix product for each group of `batch_sizes[g]` consecutive rows of `a`.

    `c_g = a_g @ b[g]`; with `trans_b`, `c_g = a_g @ b[g].T`; with `trans_a`, `c[g] = a_g.T @ b_g`.
    `batch_sizes` is on the CPU or beside `a`. Rows after the last group are left alone.
    """
    if trans_a and trans_b:
        raise RuntimeError("trans_a and trans_b cannot both be set")
    _check("a", a, ("rows", "depth"), FLOATS)
    _check_range("the number of rows of a", len(a), 0)
    offsets = offsets_of_sizes(batch_sizes, a)
    (rows, depth), groups = a.shape, len(batch_sizes)
    if trans_a:
        _check("b", b, (rows, "width"), [a.dtype], a.device)
        _check("c", c, (groups, depth, b.shape[1]), [a.dtype], a.device)
    else:
        shape = (groups, "width", depth) if trans_b else (groups, depth, "width")
        _check("b", b, shape, [a.dtype], a.device)
        b = b.mT if trans_b else b
        _check("c", c, (rows, b.shape[2]), [a.dtype], a.device)
    _check_apart("c", c, a=a, b=b)
    if trans_a:
        gemm.multiply_transposed(a, b, offsets, None, c)
    else:
        gemm.multiply(a, b, offsets, None, None, c)
    return c
