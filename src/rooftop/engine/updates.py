"""New weights for an engine that is running."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .checkpoint import FLOATS, SKIPPED, Weights, _canonical, _same
from .program import EMBEDDING, OUTPUT, Program
from .request import Request


@dataclass(eq=False, kw_only=True)
class Update(Request):
    """It waits its turn like any request, and then runs alone."""

    weights: Weights
    tokens: list[int] = field(default_factory=list)
    limit: int = 0


def checked_update(program: Program, state_dict: object) -> Weights:
    """The tensors by the program's names. Whatever could be refused is refused here."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must map names to tensors, not {type(state_dict).__name__}")
    shapes = {tensor.name: tensor.shape for tensor in program.tensors()}
    weights: dict[str, torch.Tensor] = {}
    for given, tensor in state_dict.items():
        if not isinstance(given, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(f"state_dict must map names to tensors, and {given!r:.80} is not one")
        if SKIPPED.fullmatch(given):
            continue
        name = _canonical(given)
        if program.model.tied and name == f"{OUTPUT}.weight":
            name = f"{EMBEDDING}.weight"
        if name not in shapes:
            raise ValueError(f"the model has no tensor {given!r:.120}")
        if tensor.shape != shapes[name]:
            raise ValueError(f"{given} has shape {tuple(tensor.shape)}, not {shapes[name]}")
        if tensor.dtype not in FLOATS:
            raise ValueError(f"{given} is {tensor.dtype}, and must be a float of 16 bits or more")
        if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
            raise ValueError(f"{given} must be whole and dense: not meta, sparse or sharded")
        if not _same(weights.setdefault(name, tensor.detach()), tensor):
            raise ValueError(f"{given} and another tensor are both {name} here, but they differ")
    if not weights:
        raise ValueError("state_dict holds none of the model's tensors")
    return weights
