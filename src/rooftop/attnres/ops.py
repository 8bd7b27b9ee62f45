"""How a checked call reaches the kernels, or on a CPU the reference.

Under tracing it goes through `torch.ops.rooftop`. An eager call goes around the dispatcher, which
takes longer than the kernel does for a few tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.card import shared_card
from . import kernels, reference
from .overlap import check_writes
from .reference import Gradients, Weights


def is_traced(tensor: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
    )


def run(function: str, device: torch.device, *arguments: Any) -> None:
    """One of the functions that `kernels` and `reference` both have."""
    if device.type == "cpu":
        getattr(reference, function)(*arguments)
        return
    card = shared_card(device.index)
    if card.capability < (8, 0):
        raise RuntimeError(f"rooftop.attnres needs an Ampere or newer GPU, not {card.name}")
    with torch.cuda.device(device.index):
        getattr(kernels, function)(card, *arguments)


def attn_res_eagerly(
    prefix: Tensor,
    delta: Tensor | None,
    blocks: Tensor,
    norm_weight: Tensor,
    qk_weight: Tensor,
    output_norm_weight: Tensor | None,
    out: Tensor,
    num_blocks: int,
    block_write_idx: int,
    eps: float,
    output_norm_eps: float,
) -> None:
    """Strides and addresses are checked here, because a trace does not know them."""
    if prefix.shape[0] == 0:
        return
    tensors = {
        "prefix": prefix,
        "delta": delta,
        "blocks": blocks,
        "norm_weight": norm_weight,
        "qk_weight": qk_weight,
        "output_norm_weight": output_norm_weight,
        "out": out,
    }
    for name, x in tensors.items():
        if x is not None and x.stride(-1) != 1 and x.shape[-1] > 1 and x.numel():
            raise ValueError(f"{name} must have stride 1 in its last dimension, not {x.stride(-1)}")
    check_writes(tensors, ["out"] if delta is None else ["out", "prefix"], block_write_idx)

    weights = Weights(qk_weight, norm_weight, output_norm_weight, eps, output_norm_eps)
    run("attn_res", out.device, prefix, delta, blocks, weights, num_blocks, block_write_idx, out)
    # So that autograd refuses a backward which saved one of these.
    written = [out] + [prefix] * (delta is not None) + [blocks] * (block_write_idx >= 0)
    torch.autograd.graph.increment_version(written)


def _mix(
    sources: Sequence[Tensor],
    stacked: bool,
    query: Tensor,
    norm_weight: Tensor,
    output_norm_weight: Tensor | None,
    eps: float,
    output_norm_eps: float,
) -> Tensor:
    out = _empty_mix(sources, stacked)
    if out.numel():
        weights = _weights(query, norm_weight, output_norm_weight, eps, output_norm_eps)
        run("mix", out.device, _stacks(sources, stacked), weights, out.view(-1, out.shape[-1]))
    return out


def _mix_backward(
    d_out: Tensor,
    sources: Sequence[Tensor],
    stacked: bool,
    query: Tensor,
    norm_weight: Tensor,
    output_norm_weight: Tensor | None,
    eps: float,
    output_norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    results = _empty_gradients(d_out, sources, stacked, query, norm_weight, output_norm_weight)
    if d_out.numel():
        weights = _weights(query, norm_weight, output_norm_weight, eps, output_norm_eps)
        gradients = Gradients(_stack(results[0], True), *results[1:])
        rows = _stack(d_out, False)[0]
        run("mix_backward", d_out.device, _stacks(sources, stacked), weights, rows, gradients)
    else:
        for result in results:
            result.zero_()
    return results


def _empty_mix(sources: Sequence[Tensor], stacked: bool, *_: Any) -> Tensor:
    return sources[0].new_empty(sources[0].shape[stacked:])


def _empty_gradients(
    d_out: Tensor,
    sources: Sequence[Tensor],
    stacked: bool,
    query: Tensor,
    norm_weight: Tensor,
    output_norm_weight: Tensor | None,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count, hidden = sources[0].shape[0] if stacked else len(sources), query.shape[0]
    return (
        d_out.new_empty((count, *d_out.shape)),
        query.new_empty(hidden),
        query.new_empty(hidden),
        query.new_empty(0 if output_norm_weight is None else hidden),
    )


def _weights(query: Tensor, norm: Tensor, output_norm: Tensor | None, *eps: float) -> Weights:
    gain = None if output_norm is None else output_norm.contiguous()
    return Weights(query.contiguous(), norm.contiguous(), gain, *eps)


def _stacks(sources: Sequence[Tensor], stacked: bool) -> list[Tensor]:
    return [_stack(source, stacked) for source in sources]


def _stack(rows: Tensor, stacked: bool) -> Tensor:
    """As [sources, tokens, hidden]. It is a copy only if no such view has its rows in one piece."""
    stack = rows.reshape(rows.shape[0] if stacked else 1, -1, rows.shape[-1])
    return stack if stack.stride(2) == 1 else stack.contiguous()


def _define(name: str, function: Any, fake: Any, mutates: Sequence[str] = ()) -> Any:
    op = torch.library.custom_op(f"rooftop::{name}", function, mutates_args=mutates)
    op.register_fake(fake)
    return op


attn_res = _define("attn_res", attn_res_eagerly, lambda *_: None, ("prefix", "blocks", "out"))
mix = _define("attn_res_mix", _mix, _empty_mix)
mix_backward = _define("attn_res_mix_backward", _mix_backward, _empty_gradients)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    sources, ctx.stacked, *weights, eps, output_norm_eps = inputs
    ctx.eps = eps, output_norm_eps
    ctx.save_for_backward(*weights, *sources)


def _gradients(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    query, norm_weight, gain, *sources = ctx.saved_tensors
    # The registered operator has no derivative, so a second one raises and does not come out zero.
    step = mix_backward if torch.is_grad_enabled() or is_traced(d_out) else _mix_backward
    stack, *weights, d_gain = step(d_out, sources, ctx.stacked, query, norm_weight, gain, *ctx.eps)
    d_sources = [stack] if ctx.stacked else list(stack.unbind())
    return d_sources, None, *weights, None if gain is None else d_gain, None, None


mix.register_autograd(_gradients, setup_context=_save)


class _EagerMix(torch.autograd.Function):
    """Autograd does not look into lists, so the sources come last, one by one."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs: tuple[Any, ...] = arguments[6:], *arguments[:6]
        _save(ctx, inputs)
        return _mix(*inputs)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        d_sources, *rest = _gradients(ctx, d_out)
        return *rest, *d_sources


def mix_eagerly(sources: Sequence[Tensor], *rest: Any) -> Any:
    return _EagerMix.apply(*rest, *sources)
