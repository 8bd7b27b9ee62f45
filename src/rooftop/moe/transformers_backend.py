"""`experts_implementation="rooftop"` for transformers."""

from typing import Any

import torch
from torch import Tensor

from .activations import ActivationLike, ClampedSwiGLU
from .layer import checked_inputs, experts
from .unfused import unfused_experts


def register() -> None:
    """Lets transformers take `experts_implementation="rooftop"`. Call it before loading a model."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("rooftop", experts_forward)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = getattr(module, first), module.down_proj
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    gate_up_bias = getattr(module, f"{first}_bias") if module.has_bias else None
    down_bias = module.down_proj_bias if module.has_bias else None
    is_autocast = torch.is_autocast_enabled(hidden_states.device.type)
    x = hidden_states if is_autocast else hidden_states.to(down.dtype)
    tensors = x, gate_up, down, top_k_index, top_k_weights

    if getattr(module, "has_post_expert_norm", False):
        inputs = checked_inputs(*tensors, gate_up_bias, down_bias, parts=None)
        activate = module._apply_gate if module.has_gate else module.act_fn
        y = unfused_experts(inputs, top_k_index, activate, module._apply_post_expert_norm)
    else:
        activation, gated, interleaved = _gating(module)
        y = experts(
            *tensors,
            activation=activation,
            gated=gated,
            interleaved=interleaved,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
        )
    return y.to(hidden_states.dtype)


def _gating(module: Any) -> tuple[ActivationLike, bool, bool]:
    """Returns the activation, whether it is gated, and whether gate and up are interleaved.

    `_apply_gate` defines the gate, whatever the module's flags say, so only a known one is fused.
    """
    from transformers.integrations.moe import _default_apply_gate

    if not module.has_gate:
        return _activation(module.act_fn), False, False
    gate = None if "_apply_gate" in module.__dict__ else type(module)._apply_gate
    if gate is _default_apply_gate:
        return _activation(module.act_fn), True, False

    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    if gate is GptOssExperts._apply_gate:
        return ClampedSwiGLU(module.alpha, module.limit), True, True
    return module._apply_gate, False, False


def _activation(act_fn: ActivationLike) -> ActivationLike:
    from transformers.activations import (
        GELUActivation,
        GELUTanh,
        NewGELUActivation,
        ReLUSquaredActivation,
        SiLUActivation,
    )

    names = {
        SiLUActivation: "silu",
        GELUActivation: "gelu",
        GELUTanh: "gelu_tanh",
        NewGELUActivation: "gelu_tanh",
        ReLUSquaredActivation: "relu2",
    }
    return names.get(type(act_fn), act_fn)
