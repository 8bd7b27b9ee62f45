"""The Hub build's forwards for a gpt-oss block, which bring no parameters of their own.

The `kernels` package grafts a `forward` alone onto the model's block, so none calls another method.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from ...activations import ClampedSwiGLU
from ...dtensors import local_experts
from ...layer import experts
from .capacity import within_capacity
from .router import evenly_assigned, jittered, normalised
from .sharding import scale_gradient


class MegaBlocksMoeMLP(nn.Module):
    """Runs the `router` and `experts` that are set on it, which are laid out as gpt-oss's."""

    can_torch_compile = True

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns y in the shape of x, and the routing weights [T, K]."""
        return _routed_experts(self, x)


class MegaBlocksMoeMLPWithSharedExpert(MegaBlocksMoeMLP):
    """Adds a dense expert without a gate, once its weights are set."""

    def __init__(self) -> None:
        super().__init__()
        self.set_shared_expert_weights(None, None)

    def set_shared_expert_weights(
        self,
        up_proj_weight: Tensor | None,
        down_proj_weight: Tensor | None,
        up_proj_bias: Tensor | None = None,
        down_proj_bias: Tensor | None = None,
        weighted_sum: bool = False,
        activation_fn: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """The weights are laid out as `nn.Linear`'s. The default activation is the exact GELU."""
        self.shared_up_proj_weight, self.shared_up_proj_bias = up_proj_weight, up_proj_bias
        self.shared_down_proj_weight, self.shared_down_proj_bias = down_proj_weight, down_proj_bias
        self.shared_expert_weighted_sum, self.shared_activation_fn = weighted_sum, activation_fn

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        up, down = self.shared_up_proj_weight, self.shared_down_proj_weight
        if (up is None) != (down is None):
            raise ValueError("the shared expert needs both up_proj_weight and down_proj_weight")
        y, weights = _routed_experts(self, x)
        if up is None or down is None:
            return y, weights
        scale = getattr(self.experts, "gradient_scale", None)

        def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            bias = None if bias is None else scale_gradient(bias, scale)
            return functional.linear(x, scale_gradient(weight, scale), bias)

        activate = self.shared_activation_fn or functional.gelu
        hidden = activate(linear(x, up, self.shared_up_proj_bias))
        shared = linear(hidden, down, self.shared_down_proj_bias)
        if self.shared_expert_weighted_sum:
            top_k = weights.shape[1]
            return shared / (top_k + 1) + y * (top_k / (top_k + 1)), weights
        return shared + y, weights


def create_shared_expert_weights(
    hidden_size: int,
    shared_expert_hidden_size: int,
    device: torch.device | str,
    dtype: torch.dtype,
    init_method: Callable[[Tensor], object],
    output_layer_init_method: Callable[[Tensor], object] | None = None,
) -> tuple[Tensor, Tensor, None, None]:
    """Makes the first four arguments of `set_shared_expert_weights`, without biases."""
    up = torch.empty(shared_expert_hidden_size, hidden_size, device=device, dtype=dtype)
    down = up.new_empty(hidden_size, shared_expert_hidden_size)
    init_method(up)
    (output_layer_init_method or init_method)(down)
    return up, down, None, None


def _routed_experts(block: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    module, rows = block.experts, x.reshape(-1, x.shape[-1])
    group, count = getattr(block, "expert_parallel_group", None), block.router.weight.shape[0]
    ranks = 1 if group is None else distributed.get_world_size(group)
    group, scale = group if ranks > 1 else None, getattr(module, "gradient_scale", None)
    gate_up, down, gate_up_bias, down_bias = (
        scale_gradient(local_experts(name, getattr(module, name), group), scale)
        for name in ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
    )
    if down.shape[0] * ranks != count:
        raise ValueError(
            f"the router chooses among {count} experts, but each of the {ranks} ranks of "
            f"expert_parallel_group holds {down.shape[0]}"
        )

    weights, ids = _choose(block, rows)
    if factor := getattr(module, "capacity_factor", None):
        if ranks > 1:
            raise ValueError("capacity_factor must be unset or 0 with an expert_parallel_group")
        ids = within_capacity(ids, count, int(factor * (ids.numel() / count)))
    y = experts(
        rows,
        gate_up.mT,
        down.mT,
        ids,
        weights,
        activation=ClampedSwiGLU(getattr(module, "alpha", 1.0), getattr(module, "limit", 7.0)),
        interleaved=True,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        group=group,
    )
    return y.view(x.shape), weights


def _choose(block: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Unlike `LearnedRouter`, gpt-oss takes its softmax over the chosen logits alone."""
    router, module = block.router, block.experts
    if block.training:
        rows = jittered(rows, getattr(module, "jitter_eps", None))
    logits = functional.linear(rows, router.weight, router.bias)
    best, ids = logits.topk(getattr(router, "top_k", 4))
    if getattr(block, "uniform_expert_assignment", False):
        ids = evenly_assigned(ids, logits.shape[1])
    return normalised(best.softmax(1), getattr(module, "normalize_expert_weights", None)), ids
