"""The fused layer: two GEMMs and a sum forward, four GEMMs and a sum backward.

The backward needs only x, the pre-activation and the routing. It takes a routing weight's gradient
as a dot product over the expert's width, so the experts' outputs are never saved.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import steps
from .activations import Activation
from .checks import refuse_second_derivative
from .routing import STRAY, Routing


class Inputs(NamedTuple):
    """Holds the layer's inputs that take a gradient."""

    x: Tensor
    weights: Tensor
    gate_up: Tensor
    separate_up: Tensor | None  # where it is given, gate_up holds only the gate
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class Gating(NamedTuple):
    activation: Activation
    gated: bool
    interleaved: bool


def fused_experts(inputs: Inputs, ids: Tensor, gating: Gating) -> Tensor:
    wanted = any(tensor is not None and tensor.requires_grad for tensor in inputs)
    # In forward mode the Function refuses a tangent, which the bare steps would drop.
    if (wanted and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        y: Tensor = FusedExperts.apply(ids, gating, *inputs)
        return y
    return _forward(inputs, ids, gating, keep_pre=False)[0]


def split_parts(packed: Tensor, gated: bool, interleaved: bool) -> Tensor:
    """Views [n, parts * F, ...] as [n, parts, F, ...], gate first."""
    if not gated:
        return packed.unsqueeze(1)
    width = packed.shape[1] // 2
    if interleaved:
        return torch.unflatten(packed, 1, (width, 2)).transpose(1, 2)
    return torch.unflatten(packed, 1, (2, width))


def _forward(
    inputs: Inputs, ids: Tensor, gating: Gating, keep_pre: bool
) -> tuple[Tensor, Tensor, Routing]:
    x, weights, gate_up, separate_up, down, bias, down_bias = inputs
    activation, gated, interleaved = gating
    if separate_up is None:
        parts = split_parts(gate_up, gated, interleaved).mT
        gate, up = parts[:, 0], parts[:, 1] if gated else None
    else:
        gate, up = gate_up.mT, separate_up.mT
    if bias is not None:
        bias = split_parts(bias, gated, interleaved)

    routing = Routing(*steps.route(ids, down.shape[0]))
    pre, hidden = steps.multiply_and_activate(
        x, gate, up, routing.tokens, keep_pre, routing.offsets, bias, *activation
    )
    rows = steps.multiply(hidden, down.mT, routing.offsets, None, down_bias, False)
    return steps.combine(rows, routing.positions, weights), pre, routing


class FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, gating: Gating, *tensors: Any) -> Tensor:
        y, pre, (order, tokens, positions, offsets, _) = _forward(
            Inputs(*tensors), ids, gating, keep_pre=True
        )
        ctx.gating = gating
        ctx.save_for_backward(ids, pre, order, tokens, positions, offsets, *tensors)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("experts")
        ids, pre, order, tokens, positions, offsets, *tensors = ctx.saved_tensors
        x, weights, gate_up, separate_up, down, _, down_bias = tensors
        wanted = Inputs(*ctx.needs_input_grad[2:])
        activation, _, interleaved = ctx.gating
        dx = d_weights = d_down = d_gate_up_bias = d_down_bias = None

        dy = dy.contiguous()  # the gradient of a sum has strides of zero
        scales = weights.reshape(-1)[order].float()
        d_pre, scaled_hidden, d_scales = steps.multiply_and_differentiate(
            pre, scales, dy, down, offsets, tokens, interleaved, *activation
        )
        if wanted.down:
            d_down = steps.weight_gradient(down.mT, scaled_hidden, dy, offsets, tokens).mT
        del scaled_hidden
        if wanted.down_bias:
            d_down_bias = steps.sum_groups(dy, offsets, tokens, scales)
        if wanted.gate_up_bias:
            d_gate_up_bias = steps.sum_groups(d_pre, offsets, None, None)
        if wanted.weights:
            # SKIPPED and STRAY count from the end, and so take the zeros.
            d_weights = torch.nn.functional.pad(d_scales, (0, -STRAY))[positions]
            if down_bias is not None:
                d_weights = d_weights + steps.dot_rows(dy, down_bias, ids)
            d_weights = d_weights.to(weights.dtype)

        matrices = [gate_up] if separate_up is None else [gate_up, separate_up]
        d_matrices: list[Tensor | None] = [None, None]
        for i, d_part in enumerate(d_pre.chunk(len(matrices), 1)):
            if wanted.x:
                rows = steps.multiply(d_part, matrices[i], offsets, None, None, False)
                term = steps.combine(rows, positions, None)
                dx = term if dx is None else dx + term
                del rows
            if (wanted.gate_up, wanted.separate_up)[i]:
                d_matrices[i] = steps.weight_gradient(matrices[i], d_part, x, offsets, tokens)
        return None, None, dx, d_weights, *d_matrices, d_down, d_gate_up_bias, d_down_bias
