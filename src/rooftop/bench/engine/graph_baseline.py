"""The strongest decoder that stock PyTorch gives: compiled layers, replayed as one CUDA graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Layer(NamedTuple):
    input_norm: Tensor
    qkv: Tensor
    head_norms: tuple[Tensor, Tensor] | None
    keys: Tensor  # [KV heads, capacity, head size]
    values: Tensor
    out: Tensor
    mlp_norm: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor


def _norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, epsilon)


def _layer(x: Tensor, layer: Layer, rotary: Tensor, position: Tensor, epsilon: float) -> Tensor:
    kv_heads, capacity, size = layer.keys.shape
    heads = functional.linear(_norm(x, layer.input_norm, epsilon), layer.qkv).view(-1, 1, size)
    q, k, v = heads.tensor_split([-2 * kv_heads, -kv_heads])
    if layer.head_norms:
        q, k = _norm(q, layer.head_norms[0], epsilon), _norm(k, layer.head_norms[1], epsilon)
    cos, sin = rotary[:, position]
    q, k = (
        t * cos + torch.cat([-t[..., size // 2 :], t[..., : size // 2]], -1) * sin for t in (q, k)
    )
    layer.keys[:, position], layer.values[:, position] = k, v

    # As products and sums, which the compiler fuses.
    scores = (q.view(kv_heads, -1, 1, size).float() * layer.keys[:, None].float()).sum(-1)
    hidden = torch.arange(capacity, device=x.device) > position
    weights = (scores * size**-0.5).masked_fill(hidden, -1e30).softmax(-1)
    attended = (weights[..., None] * layer.values[:, None].float()).sum(-2)
    x = x + functional.linear(attended.to(x.dtype).view(1, -1), layer.out)
    h = _norm(x, layer.mlp_norm, epsilon)
    gated = functional.silu(functional.linear(h, layer.gate)) * functional.linear(h, layer.up)
    return x + functional.linear(gated, layer.down)


def _pick(x: Tensor, gain: Tensor, matrix: Tensor, epsilon: float) -> Tensor:
    return functional.linear(_norm(x, gain, epsilon), matrix).argmax(-1)


class GreedyDecoder:
    """For a Llama or Qwen3 without biases. `step` replaces `token` by the one after `position`."""

    def __init__(self, model: Any, capacity: int, compiled: bool) -> None:
        self._model, self._layer, self._pick = model, _layer, _pick
        if compiled:
            options: Any = {"coordinate_descent_tuning": True}
            self._layer = torch.compile(_layer, fullgraph=True, dynamic=False, options=options)
            self._pick = torch.compile(_pick, fullgraph=True, dynamic=False, options=options)
        table = model.model.embed_tokens.weight
        self.token, self.position = (table.new_zeros(1, dtype=torch.long) for _ in range(2))
        positions = torch.arange(capacity, device=table.device)[None]
        self._rotary = torch.cat(model.model.rotary_emb(table, positions))
        cache_shape = model.config.num_key_value_heads, capacity, self._rotary.shape[-1]

        def convert(layer: Any) -> Layer:
            attention, mlp = layer.self_attn, layer.mlp
            has_norms = hasattr(attention, "q_norm")
            return Layer(
                layer.input_layernorm.weight,
                torch.cat([getattr(attention, f"{x}_proj").weight for x in "qkv"]),
                (attention.q_norm.weight, attention.k_norm.weight) if has_norms else None,
                table.new_empty(cache_shape).normal_(),
                table.new_empty(cache_shape).normal_(),
                attention.o_proj.weight,
                layer.post_attention_layernorm.weight,
                mlp.gate_proj.weight,
                mlp.up_proj.weight,
                mlp.down_proj.weight,
            )

        self._layers = [convert(layer) for layer in model.model.layers]

    def step(self) -> None:
        decoder, epsilon = self._model.model, self._model.config.rms_norm_eps
        x = decoder.embed_tokens.weight[self.token]
        for layer in self._layers:
            x = self._layer(x, layer, self._rotary, self.position, epsilon)
        self.token.copy_(self._pick(x, decoder.norm.weight, self._model.lm_head.weight, epsilon))
