"""The activations that the GEMMs apply in their epilogues."""

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

NAMES = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


@dataclass(frozen=True)
class ClampedSwiGLU:
    """Computes gpt-oss's gate: `(u + 1) * g * sigmoid(alpha * g)`.

    g is the gate, at most `limit`, and u is the up projection, within `limit` of zero.
    """

    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        for name, value in (("alpha", self.alpha), ("limit", self.limit)):
            if not (isinstance(value, numbers.Real) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a finite number above 0, not {value!r:.40}")


ActivationLike = str | ClampedSwiGLU | Callable[[Tensor], Tensor]


class Activation(NamedTuple):
    name: str  # one of NAMES, or "clamped_swiglu", which alone reads the two numbers
    alpha: float = 0.0
    limit: float = 0.0


def fusable(activation: ActivationLike) -> Activation | Callable[[Tensor], Tensor]:
    """Returns the fused form of an activation, or the callable itself where there is none."""
    if isinstance(activation, ClampedSwiGLU):
        return Activation("clamped_swiglu", float(activation.alpha), float(activation.limit))
    if callable(activation):
        name = _name_of(activation)
        return activation if name is None else Activation(name)
    if activation not in NAMES:
        raise ValueError(
            f"activation must be one of {', '.join(NAMES)}, a ClampedSwiGLU or a callable, "
            f"not {activation!r:.40}"
        )
    return Activation(activation)


def _name_of(function: object) -> str | None:
    """Names a known activation. Types must match exactly, since a subclass may compute anything."""
    if function is functional.silu or type(function) is nn.SiLU:
        return "silu"
    if function is functional.relu or function is torch.relu or type(function) is nn.ReLU:
        return "relu"
    if function is functional.gelu:
        return "gelu"
    if type(function) is nn.GELU:
        return GELUS.get(function.approximate)
    if isinstance(function, functools.partial) and function.func is functional.gelu:
        return GELUS.get(function.keywords.get("approximate", "none"))
    return None
