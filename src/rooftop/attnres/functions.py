"""The two public functions, which send a traced call to `ops` and any other to `eager`."""

from collections.abc import Sequence
from typing import Any, Literal, cast, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import autocast, eager, ops
from .arguments import check_mix, check_no_derivative, check_no_transform, check_step


def attn_res(
    prefix: Tensor,
    delta: Tensor | None,
    blocks: Tensor,
    norm_weight: Tensor,
    qk_weight: Tensor,
    output_norm_weight: Tensor | None,
    num_blocks: int,
    block_write_idx: int,
    eps: float,
    output_norm_eps: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Takes one step of Attention Residuals for inference, with the signature of vLLM's.

    Adds `delta` to `prefix` [T, H] in place, copies `prefix` to slot `block_write_idx` of `blocks`
    [T, C, H] unless that is -1, and returns the `mix` of the first `num_blocks` slots and `prefix`.
    A slot that is both written and mixed is mixed with its old contents.
    """
    tensors = qk_weight, norm_weight, output_norm_weight, prefix, delta, blocks, out
    numbers = num_blocks, block_write_idx, eps, output_norm_eps
    if not ops.is_traced(tensors):
        check_no_transform("attn_res")
        if _needs_autograd(tensors):
            check_no_derivative(tensors)
        return eager.step(tensors, numbers)(tensors)
    check_step(tensors, numbers)
    check_no_derivative(tensors)
    if out is None:
        out = prefix.new_empty(prefix.shape)
    ops.attn_res(prefix, delta, blocks, norm_weight, qk_weight, output_norm_weight, out, *numbers)
    return out


@overload
def mix(
    sources: Tensor | Sequence[Tensor],
    query: Tensor,
    norm_weight: Tensor,
    output_norm_weight: Tensor | None = ...,
    eps: float = ...,
    output_norm_eps: float = ...,
    *,
    scale: float = ...,
    return_weights: Literal[False] = ...,
) -> Tensor: ...


@overload
def mix(
    sources: Tensor | Sequence[Tensor],
    query: Tensor,
    norm_weight: Tensor,
    output_norm_weight: Tensor | None = ...,
    eps: float = ...,
    output_norm_eps: float = ...,
    *,
    scale: float = ...,
    return_weights: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def mix(
    sources: Tensor | Sequence[Tensor],
    query: Tensor,
    norm_weight: Tensor,
    output_norm_weight: Tensor | None = None,
    eps: float = 1e-5,
    output_norm_eps: float = 1e-5,
    *,
    scale: float = 1.0,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sums the sources, weighted by softmax(scale * dot(rms_norm(source) * norm_weight, query)).

    `sources` is a list of tensors [..., H], or a stack of them along the first axis. `query` is [H]
    or [1, H]. With `output_norm_weight` the sum goes through an RMSNorm. It is differentiable,
    once. `return_weights` adds the softmax as a second result: float32 [sources, ...], detached.
    """
    if not isinstance(sources, (Tensor, list, tuple)):
        raise TypeError(f"sources must be a tensor or a list of tensors, not {sources!r:.40}")
    if not isinstance(return_weights, bool):
        raise TypeError(f"return_weights must be True or False, not {return_weights!r:.40}")
    stacked, listed = (True, [sources]) if isinstance(sources, Tensor) else (False, list(sources))
    if isinstance(query, Tensor) and query.ndim == 2 and query.shape[0] == 1:
        query = query.squeeze(0)
    weights: Sequence[Any] = query, norm_weight, output_norm_weight
    if listed and autocast.is_enabled(listed[0]):
        listed = autocast.alike(listed, listed[0].dtype)
        weights = autocast.alike(weights, listed[0].dtype)
    tensors, numbers = (*weights, *listed), (eps, output_norm_eps, scale)
    if ops.is_traced(tensors):
        check_mix(tensors, stacked, numbers)
        out, scores = ops.mix(listed, stacked, *weights, *numbers, return_weights)
    else:
        check_no_transform("mix")
        options = stacked, *numbers, return_weights
        if _needs_autograd(tensors):
            out, scores = ops.EagerMix.apply(options, *tensors)
        else:
            out, scores = eager.mix(tensors, options)(tensors)
    return (out, scores.softmax(0)) if return_weights else cast(Tensor, out)


def _needs_autograd(tensors: Sequence[Tensor | None]) -> bool:
    """Tells whether a call must go through autograd.

    A tangent shows in no flag of its tensor, and must be refused, not dropped.
    """
    return forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
    )
