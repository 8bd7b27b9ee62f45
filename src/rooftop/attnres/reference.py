"""The operator in PyTorch, in float32. `kernels.py` launches the same functions.

Rows are [tokens, hidden], and a stack is [sources, tokens, hidden].
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    query: Tensor
    norm_weight: Tensor
    output_norm_weight: Tensor | None
    eps: float
    output_norm_eps: float
    scale: float = 1.0


class Gradients(NamedTuple):
    sources: Tensor  # one stack
    query: Tensor
    norm_weight: Tensor
    output_norm_weight: Tensor  # empty without that norm


def attn_res(
    prefix: Tensor,
    delta: Tensor | None,
    blocks: Tensor,
    weights: Weights,
    num_blocks: int,
    block_write_idx: int,
    out: Tensor,
) -> None:
    if delta is not None:
        prefix += delta
    mix([blocks[:, :num_blocks].transpose(0, 1), prefix[None]], weights, out)
    if block_write_idx >= 0:
        blocks[:, block_write_idx] = prefix


def mix(
    stacks: Sequence[Tensor], weights: Weights, out: Tensor, scores: Tensor | None = None
) -> None:
    """`scores` is [sources, tokens]. The softmax needs no score of a lone source, so that is 0."""
    attention = _attend(stacks, weights)
    if scores is not None:
        scores[:] = attention.scores[..., 0] if len(scores) > 1 else 0
    mixed = attention.mixed
    if weights.output_norm_weight is not None:
        mixed = mixed * _inverse_rms(mixed, weights.output_norm_eps) * weights.output_norm_weight
    out.copy_(mixed)


def mix_backward(
    stacks: Sequence[Tensor], weights: Weights, d_out: Tensor, gradients: Gradients
) -> None:
    values, product, inverse_rms, scores, shares, mixed = _attend(stacks, weights)
    hidden, d_mixed = d_out.shape[-1], d_out.float()
    if weights.output_norm_weight is not None:
        scale = _inverse_rms(mixed, weights.output_norm_eps)
        gradients.output_norm_weight.copy_((d_mixed * mixed * scale).sum(0))
        d_normed = d_mixed * weights.output_norm_weight
        d_mixed = scale * (d_normed - mixed * scale**2 * _dot(d_normed, mixed) / hidden)

    d_dots = shares * _dot(d_mixed, values - mixed) * inverse_rms
    d_values = shares * d_mixed
    if len(values) > 1:
        d_values += d_dots * (product - values * scores * inverse_rms / hidden)
    gradients.sources.copy_(d_values)
    d_product = (d_dots * values).sum((0, 1)) if len(values) > 1 else torch.zeros_like(product)
    d_product *= weights.scale
    gradients.query.copy_(d_product * weights.norm_weight)
    gradients.norm_weight.copy_(d_product * weights.query)


class _Attention(NamedTuple):
    values: Tensor
    product: Tensor  # of the query, the scoring gain and the scale
    inverse_rms: Tensor
    scores: Tensor
    shares: Tensor
    mixed: Tensor


def _attend(stacks: Sequence[Tensor], weights: Weights) -> _Attention:
    values = torch.cat([stack.float() for stack in stacks])
    product = weights.query.float() * weights.norm_weight * weights.scale
    inverse_rms = _inverse_rms(values, weights.eps)
    scores = _dot(values, product) * inverse_rms
    shares = scores.softmax(0) if len(values) > 1 else torch.ones_like(scores)
    return _Attention(values, product, inverse_rms, scores, shares, (shares * values).sum(0))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _inverse_rms(rows: Tensor, eps: float) -> Tensor:
    return (_dot(rows, rows) / rows.shape[-1] + eps).rsqrt()
