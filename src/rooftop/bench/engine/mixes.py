"""Checkpoints that quantise their matrices in more than one way, made from random weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ...engine.checkpoint import Checkpoint
from ...engine.models.config import Config
from ...engine.program import Buffer, Product, Program, compile_program
from ...engine.weights.binding import Parts, choose_formats
from ...engine.weights.formats import FP8, MXFP4, NVFP4, Format, Formats, as_tensor, quantise


class Mix(NamedTuple):
    config: Mapping[str, Any]  # its quantization_config
    format_of: Callable[[Product], Format | None]


def _as_nvidia(phase: Product) -> Format | None:
    if phase.label in ("gate_up", "down") or phase.writes is Buffer.LOGITS:
        return NVFP4
    return FP8 if phase.matrix.is_quantisable else None


_MODELOPT = {"quant_algo": "MIXED_PRECISION"}
_LAYERS = {"lm_head": {"quant_algo": "NVFP4", "group_size": 16}, "model": {"quant_algo": "FP8"}}
MIXES = {
    "mxfp4": Mix({"quant_method": "mxfp4"}, lambda phase: MXFP4 if phase.experts else None),
    "nvidia": Mix(_MODELOPT | {"quantized_layers": _LAYERS}, _as_nvidia),
}


def formats_of(program: Program, mix: Mix) -> Formats:
    own = {p.matrix.name: format for p in program.products() if (format := mix.format_of(p))}
    return {**choose_formats(program, "auto"), **own}


def mixed(checkpoint: Checkpoint, mix: Mix) -> Checkpoint:
    program = compile_program(checkpoint.model)
    chosen = formats_by_tensor(program, formats_of(program, mix))

    def parts() -> Parts:
        stored = checkpoint.parts()
        for name in chosen.keys() & stored.keys():
            stored[name] = quantise(as_tensor(stored[name]).flatten(0, -2), chosen[name])
        return stored

    model = replace(checkpoint.model, quantisation=Config(mix.config))
    return replace(checkpoint, model=model, parts=parts)


def formats_by_tensor(program: Program, formats: Formats) -> dict[str, Format]:
    """Maps the names of a transformers model's quantised tensors to their formats."""
    matrices = (phase.matrix for phase in program.matrices().values())
    quantised = (matrix for matrix in matrices if formats[matrix.name].is_quantised)
    return {(p.within or p).name: formats[m.name] for m in quantised for p in m.parts}


def round_weights(model: Any, program: Program, formats: Formats) -> None:
    """Gives a transformers model the values that a quantised engine holds."""
    held = formats_by_tensor(program, formats)
    for name, weight in model.named_parameters():
        if name in held:
            is_transposed = program.model.names.transposes_experts and weight.ndim == 3
            rows = weight.mT if is_transposed else weight
            rows.copy_(quantise(rows.flatten(0, -2), held[name]).dequantise().view(rows.shape))
