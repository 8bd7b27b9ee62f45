"""New weights for an engine that is running."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ..program import Program
from ..weights.binding import Bound, bind_some
from .request import Request


@dataclass(eq=False, kw_only=True)
class Update(Request):
    """It waits its turn like any request, and then runs alone."""

    weights: Bound
    tokens: list[int] = field(default_factory=list)
    limit: int = 0


def checked_update(program: Program, state_dict: object) -> Bound:
    """The tensors by the program's names. Whatever could be refused is refused here."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must map names to tensors, not {type(state_dict).__name__}")
    for name, tensor in state_dict.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(f"state_dict must map names to tensors, and {name!r:.80} is not one")
        if tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
            raise ValueError(f"{name} must be a whole dense tensor, neither sparse nor sharded")
    if not (weights := bind_some(program, {name: t.detach() for name, t in state_dict.items()})):
        raise ValueError("state_dict holds none of the model's tensors")
    return weights
