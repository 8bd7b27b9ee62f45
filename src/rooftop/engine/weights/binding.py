"""Matches a checkpoint's tensors to a program: none may be missing, and none unknown."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from ..models import Model
from ..program import EMBEDDING, OUTPUT, Phase, Program, Stored, compile_program
from .formats import Quantised, quantise
from .quantised_files import gather

Weights = Mapping[str, torch.Tensor]
Parts = dict[str, torch.Tensor | Quantised]

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Tables that old checkpoints cached, and the parts of a multimodal model that text never reaches.
SKIPPED = re.compile(
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)"
    r"|(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder)\..*"
    r"|(model\.)?(multi_modal_projector\..*|image_newline)"
)
KV_TENSOR = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")
MIXTRAL_NAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}

logger = logging.getLogger("rooftop")


class Bound(Weights):
    """A program's tensors by name. A quantised matrix reads as its dequantised values.

    Quantising and dequantising wait until a matrix is asked for, so memory holds one at a time.
    """

    def __init__(self, program: Program, parts: Parts) -> None:
        self.parts = parts
        self._formats = {w.name: phase.format for phase in program.phases for w in phase.weights}

    def quantised(self, name: str, device: torch.device | None = None) -> Quantised:
        """For a phase that is not in bf16. What is not yet quantised is done on `device`."""
        part = self.parts[name]
        return part if isinstance(part, Quantised) else quantise(part, self._formats[name], device)

    def __getitem__(self, name: str) -> torch.Tensor:
        part = self.parts[name]
        if isinstance(part, torch.Tensor) and self._formats.get(name, "bf16") == "bf16":
            return part
        return self.quantised(name).dequantise()

    def __contains__(self, name: object) -> bool:
        return name in self.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)


def bind(model: Model, stored: Weights) -> tuple[Program, Bound]:
    weights = read_parts(model, stored)
    if model.tied and not _tie(weights):
        logger.warning(
            "The config ties the output layer to the embedding, but the checkpoint stores "
            "another one. Using the stored one, as transformers does."
        )
        model = replace(model, tied=False)

    program = compile_program(model)
    if missing := [t for t in program.tensors() if _home(t, weights).name not in weights]:
        names = [t.name + (f" (or {t.within.name})" if t.within else "") for t in missing]
        raise ValueError(f"the checkpoint lacks tensors that its config needs: {_some(names)}")
    parts = _cut(program, weights)
    if model.quantisation:
        program = Program(model, tuple(_as_stored(phase, parts) for phase in program.phases))
    return program, Bound(program, parts)


def bind_some(program: Program, stored: Weights) -> Bound:
    """As `bind`, for replacing some of the tensors of a program that is already loaded."""
    weights = read_parts(program.model, stored)
    if program.model.tied and not _tie(weights):
        raise ValueError(f"{OUTPUT}.weight differs from the embedding, to which it is tied")
    return Bound(program, _cut(program, weights))


def report_conversion(weights: Bound, dtype: torch.dtype) -> None:
    """Vectors stay in float32, so only matrices can lose bits."""
    tensors = (part for part in weights.parts.values() if isinstance(part, torch.Tensor))
    matrices = {tensor.dtype for tensor in tensors if tensor.ndim > 1}
    if rounded := [t for t in matrices if torch.promote_types(t, dtype) != dtype]:
        names = " and ".join(sorted(_short(t) for t in rounded))
        logger.warning("Converting %s weights to %s.", names, _short(dtype))


def read_parts(model: Model, stored: Weights) -> Parts:
    # Gemma 4's files keep the key and value weights of the layers that borrow their KV.
    borrowers = {n for n, layer in enumerate(model.stack) if layer.attention.borrows is not None}
    named = {canonical(name): t for name, t in stored.items() if not SKIPPED.fullmatch(name)}
    for name, tensor in list(named.items()):
        is_borrowed = (match := KV_TENSOR.match(name)) and int(match[1]) in borrowers
        if is_borrowed or (tensor.is_meta and model.tied and name == f"{OUTPUT}.weight"):
            del named[name]
        elif tensor.is_meta:
            raise ValueError(f"{name} has no data: it is offloaded or on the meta device")
    return gather(named, model.quantisation)


def canonical(name: str) -> str:
    """Undoes a multimodal wrapper's prefix and Mixtral's names; adds a bare decoder's prefix."""
    name = name.replace("language_model.", "", 1)
    for theirs, ours in MIXTRAL_NAMES.items():
        name = name.replace(theirs, ours)
    return name if name.startswith(("model.", f"{OUTPUT}.")) else f"model.{name}"


def _tie(weights: Parts) -> bool:
    """Lets the embedding stand for the output layer, unless the two differ."""
    if (output := weights.get(f"{OUTPUT}.weight")) is None:
        return True
    if is_same := _same(weights.setdefault(f"{EMBEDDING}.weight", output), output):
        del weights[f"{OUTPUT}.weight"]
    return is_same


def _home(tensor: Stored, weights: Parts) -> Stored:
    return tensor.within if tensor.within and tensor.within.name in weights else tensor


def _cut(program: Program, weights: Parts) -> Parts:
    """Checks the weights, and makes of them those of the program's tensors that they hold."""
    homes = {t: home for t in program.tensors() if (home := _home(t, weights)).name in weights}
    used = {home.name: home.shape for home in homes.values()}
    if unused := [name for name in weights if name not in used]:
        raise ValueError(
            f"the checkpoint has tensors that its config does not use: {_some(unused)}"
        )
    whole = {name: _checked(name, weights[name], shape) for name, shape in used.items()}

    parts: Parts = {}
    for tensor, home in homes.items():
        part = whole[home.name]
        if home is not tensor:
            part = part[tensor.first_row : tensor.first_row + tensor.shape[0]]
        if isinstance(part, torch.Tensor) and (tensor.offset, tensor.scale) != (0, 1):
            part = (part.float() + tensor.offset) * tensor.scale
        parts[tensor.name] = part
    return parts


def _checked(
    name: str, found: torch.Tensor | Quantised, shape: tuple[int, ...]
) -> torch.Tensor | Quantised:
    """Packed experts come back as one tall matrix."""
    if isinstance(found, Quantised):
        shape = (shape[0] * shape[1], shape[2]) if len(shape) == 3 else shape
    elif found.dtype not in FLOATS:
        raise ValueError(f"{name} is {found.dtype}, which no quantization_config accounts for")
    if found.shape != shape:
        raise ValueError(f"{name} has shape {tuple(found.shape)}; the config says {shape}")
    return found.flatten(0, 1) if isinstance(found, torch.Tensor) and found.ndim == 3 else found


def _as_stored(phase: Phase, parts: Parts) -> Phase:
    """What a quantised checkpoint left in full must stay so, and a matrix has only one format."""
    if all(isinstance(parts[weight.name], Quantised) for weight in phase.weights):
        return phase
    return replace(phase, format="bf16")


def _same(a: torch.Tensor | Quantised, b: torch.Tensor | Quantised) -> bool:
    if isinstance(a, Quantised) or isinstance(b, Quantised):
        return a is b
    if a.data_ptr() == b.data_ptr() and a.shape == b.shape:
        return True
    return torch.equal(a, b.to(a.device))


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
