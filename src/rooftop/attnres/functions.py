"""The two public functions, which check their arguments and pass them on to `ops`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import ops
from .arguments import (
    check_eps,
    check_index,
    check_is_tensor,
    check_leader,
    check_like,
    check_weights,
)
from .plan import MOST_BLOCKS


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
    """One step of Attention Residuals for inference, with the signature of vLLM's.

    Adds `delta` to `prefix` [T, H] in place, copies `prefix` to slot `block_write_idx` of `blocks`
    [T, C, H] unless that is -1, and returns the `mix` of the first `num_blocks` slots and `prefix`.
    """
    check_is_tensor("prefix", prefix)
    check_is_tensor("blocks", blocks)
    shape = prefix.shape
    if len(shape) != 2:
        raise ValueError(f"prefix must have the shape [tokens, hidden], not {list(shape)}")
    check_leader("prefix", prefix, shape)
    if blocks.ndim != 3:
        raise ValueError(
            f"blocks must have the shape [tokens, slots, hidden], not {list(blocks.shape)}"
        )
    slots = blocks.shape[1]
    check_like("blocks", blocks, (shape[0], slots, shape[1]), prefix)
    if delta is not None:
        check_like("delta", delta, shape, prefix)
    if out is not None:
        check_like("out", out, shape, prefix)
    weights = {
        "norm_weight": norm_weight,
        "qk_weight": qk_weight,
        "output_norm_weight": output_norm_weight,
    }
    check_weights(weights, prefix)

    check_index("num_blocks", num_blocks, 0, min(slots, MOST_BLOCKS))
    check_index("block_write_idx", block_write_idx, -1, slots - 1)
    if 0 <= block_write_idx < num_blocks:
        raise ValueError(
            f"block_write_idx must not be one of the {num_blocks} slots that are read, "
            f"but it is {block_write_idx}"
        )
    check_eps("eps", eps)
    check_eps("output_norm_eps", output_norm_eps)
    if torch.is_grad_enabled():
        rows = {"prefix": prefix, "delta": delta, "blocks": blocks, "out": out}
        for name, tensor in (rows | weights).items():
            if tensor is not None and tensor.requires_grad:
                raise ValueError(
                    f"{name} requires a gradient, but attn_res has no backward: "
                    "call it under torch.no_grad(), or train with mix"
                )

    if out is None:
        out = prefix.new_empty(shape)
    step = ops.attn_res if ops.is_traced(prefix) else ops.attn_res_eagerly
    tensors = prefix, delta, blocks, norm_weight, qk_weight, output_norm_weight, out
    step(*tensors, num_blocks, block_write_idx, eps, output_norm_eps)
    return out


def mix(
    sources: Tensor | Sequence[Tensor],
    query: Tensor,
    norm_weight: Tensor,
    output_norm_weight: Tensor | None = None,
    eps: float = 1e-5,
    output_norm_eps: float = 1e-5,
) -> Tensor:
    """The sum of the sources, weighted by softmax(dot(rms_norm(source) * norm_weight, query)).

    `sources` is a list of tensors [..., H], or a stack of them along the first axis. With
    `output_norm_weight` the sum goes through an RMSNorm. It is differentiable, once.
    """
    if isinstance(sources, Tensor):
        tensors, count = [sources], sources.shape[0] if sources.ndim else 0
    elif isinstance(sources, (list, tuple)):
        tensors, count = list(sources), len(sources)
    else:
        raise TypeError(f"sources must be a tensor or a list of tensors, not {sources!r:.40}")
    if not 1 <= count <= MOST_BLOCKS + 1:
        raise ValueError(f"sources must hold 1 to {MOST_BLOCKS + 1} sources, not {count}")
    first, stacked = tensors[0], isinstance(sources, Tensor)
    if stacked:
        check_leader("sources", first, first.shape[1:])
    else:
        check_is_tensor("sources[0]", first)
        check_leader("sources[0]", first, first.shape)
    for index in range(1, len(tensors)):
        check_like(f"sources[{index}]", tensors[index], first.shape, first)
    weights = {"query": query, "norm_weight": norm_weight, "output_norm_weight": output_norm_weight}
    check_weights(weights, first)
    check_eps("eps", eps)
    check_eps("output_norm_eps", output_norm_eps)

    step = ops.mix if ops.is_traced(first) else ops.mix_eagerly
    result: Tensor = step(
        tensors, stacked, query, norm_weight, output_norm_weight, eps, output_norm_eps
    )
    return result
