"""The operators in `torch.ops.rooftop`, which traces record, and the derivative of `mix`.

An eager call goes around the dispatcher, which takes longer than the kernel does for a few tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..runtime.operators import LIBRARY, define
from . import eager

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


def is_traced(tensors: Sequence[object]) -> bool:
    return (
        torch.compiler.is_compiling()
        or not PLAIN_TYPES.issuperset(map(type, tensors))
        or torch._C._len_torch_dispatch_stack() > 0
    )


def _attn_res(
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
    tensors = qk_weight, norm_weight, output_norm_weight, prefix, delta, blocks, out
    eager.step(tensors, (num_blocks, block_write_idx, eps, output_norm_eps))(tensors)


def _mix(
    sources: Sequence[Tensor],
    stacked: bool,
    query: Tensor,
    norm_weight: Tensor,
    output_norm_weight: Tensor | None,
    eps: float,
    output_norm_eps: float,
    scale: float,
    keeps_scores: bool,
) -> tuple[Tensor, Tensor]:
    tensors = query, norm_weight, output_norm_weight, *sources
    out, scores = eager.mix(tensors, (stacked, eps, output_norm_eps, scale, keeps_scores))(tensors)
    return out, out.new_empty(0) if scores is None else scores


def _mix_backward(
    d_out: Tensor,
    sources: Sequence[Tensor],
    stacked: bool,
    query: Tensor,
    norm_weight: Tensor,
    output_norm_weight: Tensor | None,
    eps: float,
    output_norm_eps: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors = query, norm_weight, output_norm_weight, *sources, d_out
    return eager.mix_backward(tensors, (stacked, eps, output_norm_eps, scale))(tensors)


def _empty_mix(sources: Sequence[Tensor], stacked: bool, *rest: Any) -> tuple[Tensor, Tensor]:
    out, keeps_scores = sources[0].new_empty(sources[0].shape[stacked:]), rest[-1]
    return out, eager.empty_scores(sources, stacked) if keeps_scores else out.new_empty(0)


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    d_out, sources, stacked, query, _, gain, *_ = arguments
    return eager.empty_gradients(d_out, sources, stacked, query, gain)


def _define(
    name: str, function: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str] = ()
) -> Any:
    schema = torch.library.infer_schema(function, mutates_args=mutates, op_name=name)
    return define(schema, function, fake)


attn_res = _define("attn_res", _attn_res, lambda *_: None, ("prefix", "blocks", "out"))
mix = _define("attn_res_mix", _mix, _empty_mix)
mix_backward = _define("attn_res_mix_backward", _mix_backward, _empty_gradients)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    sources, stacked, *weights, eps, output_norm_eps, scale, keeps_scores = inputs
    ctx.numbers = stacked, eps, output_norm_eps, scale, keeps_scores
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*weights, *sources)


def _gradients(ctx: Any, d_out: Tensor, _d_scores: object) -> tuple[Any, ...]:
    query, norm_weight, gain, *sources = saved = ctx.saved_tensors
    stacked, *numbers, _ = ctx.numbers
    # Through the registered operator a second derivative raises, and does not come out zero.
    step = mix_backward if torch.is_grad_enabled() or is_traced((d_out, *saved)) else _mix_backward
    stack, *weights, d_gain = step(d_out, sources, stacked, query, norm_weight, gain, *numbers)
    d_sources = [stack] if stacked else list(stack.unbind())
    return d_sources, None, *weights, None if gain is None else d_gain, None, None, None, None


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError("mix has no second derivative")


torch.library.register_autograd(mix, _gradients, setup_context=_save, lib=LIBRARY)
torch.library.register_autograd(mix_backward, _refuse, lib=LIBRARY)


class EagerMix(torch.autograd.Function):
    """Autograd does not look into lists, so the tensors of `eager.Mix` come one by one."""

    @staticmethod
    def forward(ctx: Any, numbers: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, Tensor | None]:
        out, scores = eager.mix(tensors, numbers)(tensors)
        ctx.numbers = numbers
        ctx.save_for_backward(*tensors)
        if scores is not None:
            ctx.mark_non_differentiable(scores)
        return out, scores

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_scores: object) -> tuple[Any, ...]:
        d_sources, _, d_query, d_norm_weight, d_gain, *_ = _gradients(ctx, d_out, d_scores)
        return None, d_query, d_norm_weight, d_gain, *d_sources
