"""Every kernel's meaning in plain PyTorch. CPU tensors run this."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .activations import Activation
from .routing import STRAY, Routing, are_strays, routing_of_sorted, sort_keys


def cumsum(x: Tensor, exclusive: bool, out: Tensor) -> None:
    totals = x.cumsum(1)
    out.copy_(totals - x if exclusive else totals)


def offsets_of(sizes: Tensor, rows: int) -> Tensor:
    ends = sizes.clamp(0, rows).cumsum(0).clamp(max=rows)
    return torch.cat([ends.new_zeros(1), ends]).int()


def histogram(x: Tensor, bins: int) -> Tensor:
    keys = sort_keys(x, bins).view(x.shape)
    counts = x.new_zeros(len(x), bins + 1, dtype=torch.int32)
    return counts.scatter_add_(1, keys, torch.ones_like(keys, dtype=torch.int32))[:, :bins].clone()


def indices(padded_bins: Tensor, block_size: int, out: Tensor) -> None:
    columns = out.shape[1]
    for expert, rows in _bins(padded_bins // block_size):
        out[rows] = torch.arange(expert * columns, (expert + 1) * columns).to(out)


def replicate(x: Tensor, bins: Tensor, out: Tensor) -> None:
    for source, columns in _bins(bins):
        out[:, columns] = x[:, source, None]


def sort(x: Tensor, end_bit: int) -> tuple[Tensor, Tensor]:
    keys = x if end_bit == 8 * x.itemsize else x & ((1 << end_bit) - 1)
    order = keys.argsort(stable=True)
    return x[order], order.int()


def route(ids: Tensor, experts: int) -> Routing:
    """Raises for a stray id, where the kernels can only mark it."""
    if len(strays := ids[are_strays(ids, experts)]):
        raise ValueError(
            f"ids must be from 0 to {experts - 1}, or -1 or {experts} to skip a slot, "
            f"but one is {int(strays[0])}"
        )
    keys, order = sort_keys(ids, experts).sort(stable=True)
    return routing_of_sorted(keys, order, ids, experts)


def combine(rows: Tensor, positions: Tensor, weights: Tensor | None, out: Tensor) -> None:
    terms, present = _picked(rows, positions)
    if weights is not None:
        terms *= weights.where(present, 0)[..., None]
    out.copy_(terms.masked_fill_((positions == STRAY)[..., None], math.nan).sum(1))


def dot_rows(x: Tensor, rows: Tensor, positions: Tensor, out: Tensor) -> None:
    terms, present = _picked(rows, positions)
    out.copy_((terms * x[:, None]).sum(2).where(present, 0))


def sum_groups(
    x: Tensor, offsets: Tensor, sources: Tensor | None, scales: Tensor | None, out: Tensor
) -> None:
    for group, rows in _groups(offsets):
        terms = _gathered(x, sources, rows).float()
        out[group] = (terms if scales is None else terms * scales[rows, None]).sum(0)


def multiply(
    a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None, bias: Tensor | None, out: Tensor
) -> None:
    for group, rows in _filled_groups(offsets):
        product = _product(_gathered(a, sources, rows), b[group])
        out[rows] = product if bias is None else product + bias[group]


def multiply_transposed(
    a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None, out: Tensor
) -> None:
    for group, rows in _groups(offsets):
        out[group] = _product(a[rows].T, _gathered(b, sources, rows))


def multiply_and_activate(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    offsets: Tensor,
    sources: Tensor,
    bias: Tensor | None,
    activation: Activation,
    pre: Tensor | None,
    hidden: Tensor,
) -> None:
    matrices = [gate] if up is None else [gate, up]
    for group, rows in _filled_groups(offsets):
        sums = torch.stack([_product(x[sources[rows]], each[group]) for each in matrices], 1)
        if bias is not None:
            sums += bias[group]
        if pre is not None:
            pre[rows] = sums
        hidden[rows], _ = _activate(sums, activation)


def multiply_and_differentiate(
    dy: Tensor,
    down: Tensor,
    offsets: Tensor,
    sources: Tensor,
    scales: Tensor,
    pre: Tensor,
    activation: Activation,
    interleave: bool,
    d_pre: Tensor,
    scaled_hidden: Tensor,
) -> Tensor:
    d_scales = torch.empty_like(scales)
    for group, rows in _filled_groups(offsets):
        d_hidden = _product(dy[sources[rows]], down[group])
        hidden, slopes = _activate(pre[rows].float(), activation)
        gradients = [scales[rows, None] * d_hidden * slope for slope in slopes]
        d_pre[rows] = torch.stack(gradients, 2 if interleave else 1).flatten(1)
        scaled_hidden[rows] = scales[rows, None] * hidden
        d_scales[rows] = (d_hidden * hidden).sum(1)
    return d_scales


def _activate(pre: Tensor, activation: Activation) -> tuple[Tensor, list[Tensor]]:
    """Returns the activation of `pre` [rows, parts, F], and its derivative by each part."""
    name, alpha, limit = activation
    if name == "clamped_swiglu":
        gate, up = pre.unbind(1)
        value, slope = _swish(gate.clamp(max=limit), alpha)
        factor = up.clamp(-limit, limit) + 1
        return value * factor, [slope * factor * (gate <= limit), value * (up.abs() <= limit)]
    value, slope = _elementwise(pre[:, 0], name)
    if pre.shape[1] == 1:
        return value, [slope]
    return value * pre[:, 1], [slope * pre[:, 1], value]


def _elementwise(x: Tensor, name: str) -> tuple[Tensor, Tensor]:
    if name == "silu":
        return _swish(x, 1.0)
    if name == "gelu":
        below = torch.special.ndtr(x)
        return x * below, below + x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    if name == "gelu_tanh":
        scale = math.sqrt(8 / math.pi)
        below = torch.sigmoid(scale * (x + 0.044715 * x**3))
        return x * below, below + x * below * (1 - below) * scale * (1 + 3 * 0.044715 * x * x)
    if name == "relu":
        return x.relu(), (x > 0).float()
    return x.relu().square(), 2 * x.relu()


def _swish(x: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    opening = torch.sigmoid(alpha * x)
    return x * opening, opening + alpha * x * opening * (1 - opening)


def _product(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def _gathered(x: Tensor, sources: Tensor | None, rows: slice) -> Tensor:
    return x[rows] if sources is None else x[sources[rows]]


def _picked(rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `rows[positions]` in float32, zero where out of range, and which are in range."""
    present = (positions >= 0) & (positions.long() < len(rows))
    picked = rows.new_zeros(*positions.shape, rows.shape[1], dtype=torch.float32)
    picked[present] = rows[positions[present].long()].float()
    return picked, present


def _groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))


def _filled_groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    return ((group, rows) for group, rows in _groups(offsets) if rows.start < rows.stop)


def _bins(ends: Tensor) -> Iterator[tuple[int, slice]]:
    return _filled_groups(torch.cat([ends.new_zeros(1), ends.clamp(min=0)]))
