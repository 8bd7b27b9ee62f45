"""The steps that layers are made of. Each allocates its results, and none is differentiable.

They are registered as `torch.ops.rooftop._moe_*` for torch.compile, and trust their arguments.
"""

import functools

import torch
from torch import Tensor

from . import gemm
from .activations import Activation
from .checks import INTEGERS, check_tensor
from .dispatch import implementation, operator
from .routing import empty_routing

step = functools.partial(operator, prefix="_moe_")


@step(fake=lambda ids, experts: tuple(empty_routing(ids, experts)))
def route(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the fields of a Routing, for ids [T, K]."""
    return tuple(implementation(ids).route(ids, experts))


@step(fake=lambda batch_sizes, a: a.new_empty(len(batch_sizes) + 1, dtype=torch.int32))
def offsets_of_sizes(batch_sizes: Tensor, a: Tensor) -> Tensor:
    """Turns sizes into offsets into the rows of `a`.

    Sizes on the GPU cannot be checked, so they are clamped.
    """
    device = None if batch_sizes.is_cpu else a.device
    check_tensor("batch_sizes", batch_sizes, ("groups",), INTEGERS, device, RuntimeError)
    if batch_sizes.is_cpu:
        if a.is_cuda and torch.cuda.is_current_stream_capturing():
            # A replay would copy from host memory that has long been freed.
            raise RuntimeError("batch_sizes must be on the GPU while a CUDA graph is captured")
        sizes = batch_sizes.tolist()
        if min(sizes, default=0) < 0:
            raise RuntimeError(f"batch_sizes must not be negative, but one is {min(sizes)}")
        if sum(sizes) > len(a):
            raise RuntimeError(f"batch_sizes add up to {sum(sizes)}, but a has {len(a)} rows")
    offsets: Tensor = implementation(batch_sizes).offsets_of(batch_sizes.long(), len(a))
    return offsets.to(a.device, non_blocking=True)


def _combined(rows: Tensor, positions: Tensor, *_: object) -> Tensor:
    return rows.new_empty(positions.shape[0], rows.shape[1])


@step(fake=_combined)
def combine(rows: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    """Token t gets the sum over k of `weights[t, k] * rows[positions[t, k]]`.

    A position of STRAY makes the sum NaN. Any other that is out of range adds nothing.
    """
    out = _combined(rows, positions)
    implementation(rows).combine(rows, positions, weights, out)
    return out


def _dots(x: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
    return x.new_empty(positions.shape, dtype=torch.float32)


@step(fake=_dots)
def dot_rows(x: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
    """Returns `x[t] . rows[positions[t, k]]`, and zero for a position that is out of range."""
    out = _dots(x, rows, positions)
    implementation(x).dot_rows(x, rows, positions, out)
    return out


def _sums(x: Tensor, offsets: Tensor, *_: object) -> Tensor:
    return x.new_empty(offsets.shape[0] - 1, x.shape[1])


@step(fake=_sums)
def sum_groups(x: Tensor, offsets: Tensor, sources: Tensor | None, scales: Tensor | None) -> Tensor:
    """Sums `scales[i] * x[sources[i]]` over the rows i of each group."""
    out = _sums(x, offsets)
    implementation(x).sum_groups(x, offsets, sources, scales, out)
    return out


def _product(a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None, *_: object) -> Tensor:
    return a.new_empty((a if sources is None else sources).shape[0], b.shape[2])


@step(fake=_product)
def multiply(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    sources: Tensor | None,
    bias: Tensor | None,
    zeroed: bool,
) -> Tensor:
    """Rows after the last group are zero if `zeroed`, and else undefined."""
    out = _product(a, b, offsets, sources)
    gemm.multiply(a, b, offsets, sources, bias, out.zero_() if zeroed else out)
    return out


@step(fake=lambda weight, *_: torch.empty_like(weight))
def weight_gradient(
    weight: Tensor, a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None
) -> Tensor:
    """Returns `gemm.multiply_transposed` in `weight`'s strides, so autograd need not copy it."""
    out = torch.empty_like(weight)
    gemm.multiply_transposed(a, b, offsets, sources, out)
    return out


def _pre_and_hidden(
    x: Tensor, gate: Tensor, up: Tensor | None, sources: Tensor, keep_pre: bool, *_: object
) -> tuple[Tensor, Tensor]:
    rows, parts, width = sources.shape[0], 1 if up is None else 2, gate.shape[2]
    return x.new_empty(rows if keep_pre else 0, parts, width), x.new_empty(rows, width)


@step(fake=_pre_and_hidden)
def multiply_and_activate(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    sources: Tensor,
    keep_pre: bool,
    offsets: Tensor,
    bias: Tensor | None,
    name: str,
    alpha: float,
    limit: float,
) -> tuple[Tensor, Tensor]:
    """Returns the pre-activation, which has no rows unless it is kept, and the activation."""
    pre, hidden = _pre_and_hidden(x, gate, up, sources, keep_pre)
    activation, kept = Activation(name, alpha, limit), pre if keep_pre else None
    gemm.multiply_and_activate(x, gate, up, offsets, sources, bias, activation, kept, hidden)
    return pre, hidden


def _d_pre_and_hidden(pre: Tensor) -> tuple[Tensor, Tensor]:
    rows, parts, width = pre.shape
    return pre.new_empty(rows, parts * width), pre.new_empty(rows, width)


@step(fake=lambda pre, scales, *_: (*_d_pre_and_hidden(pre), torch.empty_like(scales)))
def multiply_and_differentiate(
    pre: Tensor,
    scales: Tensor,
    dy: Tensor,
    down: Tensor,
    offsets: Tensor,
    sources: Tensor,
    interleave: bool,
    name: str,
    alpha: float,
    limit: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradient of `pre`, the scaled activation, and the gradient of `scales`."""
    d_pre, scaled_hidden = _d_pre_and_hidden(pre)
    activation = Activation(name, alpha, limit)
    d_scales = gemm.multiply_and_differentiate(
        dy, down, offsets, sources, scales, pre, activation, interleave, d_pre, scaled_hidden
    )
    return d_pre, scaled_hidden, d_scales
