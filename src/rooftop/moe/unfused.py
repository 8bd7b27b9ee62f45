"""Differentiable steps, and the layer made of them for activations that have no fused form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import steps
from .checks import refuse_second_derivative
from .fused import Inputs
from .routing import Routing


def unfused_experts(
    inputs: Inputs,
    ids: Tensor,
    activate: Callable[[Tensor], Tensor],
    finish: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`activate` maps sorted rows of gate_up's width to rows of down's.

    `finish` maps the experts' outputs and their ids to the rows that are weighted and summed.
    """
    x, weights, gate_up, separate_up, down, gate_up_bias, down_bias = inputs
    routing = Routing(*steps.route(ids, down.shape[0]))
    gathering = routing.offsets, routing.tokens, routing.positions
    if separate_up is None:
        pre = grouped_linear(x, gate_up, gate_up_bias, *gathering)
    else:
        gate_bias, up_bias = (None, None) if gate_up_bias is None else gate_up_bias.chunk(2, 1)
        gate = grouped_linear(x, gate_up, gate_bias, *gathering)
        pre = torch.cat([gate, grouped_linear(x, separate_up, up_bias, *gathering)], 1)

    hidden = activate(pre)
    if hidden.shape != (pre.shape[0], down.shape[2]):
        raise ValueError(
            f"activation gave the shape {list(hidden.shape)}, but down needs "
            f"{[pre.shape[0], down.shape[2]]}"
        )
    rows = grouped_linear(hidden.to(x.dtype), down, down_bias, routing.offsets)
    if finish is not None:
        sorted_ids = ids.reshape(-1)[routing.order].clamp(0, down.shape[0] - 1)
        rows = finish(rows, sorted_ids).to(x.dtype)
    return scatter(rows, routing.positions, sorted_slots(routing), weights)


def sorted_slots(routing: Routing) -> Tensor:
    """Returns the slot in each sorted row, or -1 where it is skipped."""
    return routing.order.where(routing.positions.view(-1)[routing.order] >= 0, -1)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    tokens: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Returns `x[tokens[i]] @ weight[g].T + bias[g]` for the rows i of each group g, then zeros.

    `tokens` and `positions` are a Routing's. Without them, x is sorted already.
    """
    y: Tensor = GroupedLinear.apply(x, weight, bias, offsets, tokens, positions)
    return y


def gather(x: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
    """Copies each token to its rows, and leaves the other rows zero.

    positions: [T, K], the row of each slot. slots: [R], the slot in each row. -1 stands for none.
    """
    rows: Tensor = Combine.apply(x, None, (slots // positions.shape[1])[:, None], positions)
    return rows


def scatter(rows: Tensor, positions: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    """Reverses `gather`: each token sums its rows, times weights [T, K]."""
    y: Tensor = Combine.apply(rows, weights, positions, slots[:, None])
    return y


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offsets: Tensor,
        tokens: Tensor | None,
        positions: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, offsets, tokens, positions)
        return steps.multiply(x, weight.mT, offsets, tokens, bias, True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a grouped product")
        x, weight, offsets, tokens, positions = ctx.saved_tensors
        dy = dy.contiguous()
        dx = d_weight = d_bias = None
        if ctx.needs_input_grad[0]:
            dx = steps.multiply(dy, weight, offsets, None, None, positions is None)
            if positions is not None:
                dx = steps.combine(dx, positions, None)
        if ctx.needs_input_grad[1]:
            d_weight = steps.weight_gradient(weight, dy, x, offsets, tokens)
        if ctx.needs_input_grad[2]:
            d_bias = steps.sum_groups(dy, offsets, None, None)
        return dx, d_weight, d_bias, None, None, None


class Combine(torch.autograd.Function):
    """`readers[r]` lists the places in `positions` that hold r, so the backward gathers too."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor | None, positions: Tensor, readers: Tensor
    ) -> Tensor:
        ctx.save_for_backward(None if weights is None else rows, weights, positions, readers)
        return steps.combine(rows, positions, weights)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a gather or scatter")
        rows, weights, positions, readers = ctx.saved_tensors
        d_rows = d_weights = None
        if ctx.needs_input_grad[0]:
            scales = None if weights is None else _take(weights, readers)
            d_rows = steps.combine(dy, readers // positions.shape[1], scales)
        if ctx.needs_input_grad[1]:
            d_weights = steps.dot_rows(dy, rows, positions).to(weights.dtype)
        return d_rows, d_weights, None, None


def _take(weights: Tensor, readers: Tensor) -> Tensor:
    """A reader of -1 takes an appended zero, which exists even if there are no weights."""
    return torch.nn.functional.pad(weights.reshape(-1), (0, 1))[readers]
