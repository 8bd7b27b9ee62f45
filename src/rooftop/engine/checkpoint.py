"""Matches a checkpoint's tensors to a program: none may be missing, and none unknown."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace

import torch

from .models import Model
from .program import EMBEDDING, OUTPUT, Program, compile_program

Weights = Mapping[str, torch.Tensor]

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Tables that old checkpoints cached, and the parts of a multimodal model that text never reaches.
SKIPPED = re.compile(
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)"
    r"|(model\.)?(vision_tower\..*|multi_modal_projector\..*|image_newline)"
)

logger = logging.getLogger("rooftop")


def bind(model: Model, stored: Weights) -> tuple[Program, Weights]:
    weights = {_canonical(name): t for name, t in stored.items() if not SKIPPED.fullmatch(name)}
    if model.tied and (output := weights.pop(f"{OUTPUT}.weight", None)) is not None:
        table = weights.setdefault(f"{EMBEDDING}.weight", output)
        if not _same(table, output):
            logger.warning(
                "The config ties the output layer to the embedding, but the checkpoint stores "
                "another one. Using the stored one, as transformers does."
            )
            model, weights[f"{OUTPUT}.weight"] = replace(model, tied=False), output

    program = compile_program(model)
    required = {tensor.name: tensor.shape for tensor in program.tensors()}
    if missing := [name for name in required if name not in weights]:
        raise ValueError(f"the checkpoint lacks tensors that its config needs: {_some(missing)}")
    if unused := [name for name in weights if name not in required]:
        raise ValueError(
            f"the checkpoint has tensors that its config does not use: {_some(unused)}"
        )
    for name, shape in required.items():
        tensor = weights[name]
        if tensor.dtype not in FLOATS:
            raise ValueError(f"{name} is {tensor.dtype}; quantised weights are not supported")
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; the config says {shape}")
        if tensor.is_meta:
            raise ValueError(f"{name} has no data: it is offloaded or on the meta device")
    return program, weights


def report_conversion(weights: Weights, dtype: torch.dtype) -> None:
    """Vectors stay in float32, so only matrices can lose bits."""
    matrices = {tensor.dtype for tensor in weights.values() if tensor.ndim > 1}
    if rounded := [t for t in matrices if torch.promote_types(t, dtype) != dtype]:
        names = " and ".join(sorted(_short(t) for t in rounded))
        logger.warning("Converting %s weights to %s.", names, _short(dtype))


def _canonical(name: str) -> str:
    """Undoes a multimodal wrapper's prefix, and adds the one that a bare decoder lacks."""
    name = name.replace("language_model.", "", 1)
    return name if name.startswith(("model.", f"{OUTPUT}.")) else f"model.{name}"


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.is_meta or b.is_meta or (a.data_ptr() == b.data_ptr() and a.shape == b.shape):
        return True
    return torch.equal(a, b.to(a.device))


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
