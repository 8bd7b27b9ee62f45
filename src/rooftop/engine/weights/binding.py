"""Matches a checkpoint's tensors to a program, and chooses the format of each matrix."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ..models import DraftHead, Model
from ..options import WeightFormat
from ..program import MatrixSpec, Program, TensorSpec, compile_program
from .dialects import dialect_of
from .formats import BF16, NAMED_FORMATS, PACKED, Coded, Format, Formats, Part, Widened

Tensors = Mapping[str, torch.Tensor]
Parts = dict[str, Part]

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
PACKS_ABOVE_HIDDEN = 1024  # packing pays where a step is bound by its bytes
SAMPLED_PARTS = 3  # of a matrix, for an estimate: q, k and v, or the first experts

logger = logging.getLogger("rooftop")


@dataclass(frozen=True)
class Weights:
    """Executors quantise or dequantise a part as they take it, so memory holds one at a time."""

    parts: Parts
    formats: Formats


def bind(model: Model, stored: Parts, asked: WeightFormat = "auto") -> tuple[Program, Weights]:
    """Matches what `read_parts` found to a program. No tensor may be missing, and none unknown."""
    found = dict(stored)
    if model.tied and not _tie(model, found):
        logger.warning(
            "The config ties the output layer to the embedding, but the checkpoint stores "
            "another one. Using the stored one, as transformers does."
        )
        model = replace(model, tied=False)

    program = compile_program(model)
    if missing := [t for t in program.tensors() if _home(t, found).name not in found]:
        names = [t.name + (f" (or {t.within.name})" if t.within else "") for t in missing]
        raise ValueError(f"the checkpoint lacks tensors that its config needs: {_some(names)}")
    parts = _cut(program, found)
    if asked != "bf16" and _shared_expert_differs(program, parts):
        program = compile_program(model.with_shared_expert_aside())
    weights = Weights(parts, choose_formats(program, asked, parts))
    if asked != "bf16":
        _report_widening(program, found, weights)
    return program, weights


def bind_update(program: Program, stored: Parts) -> Parts:
    """Matches some of a loaded program's tensors. Whatever could be refused is refused here."""
    found = dict(stored)
    if program.model.tied and not _tie(program.model, found):
        raise tie_error(program.model)
    return _cut(program, found)


def tie_error(model: Model) -> ValueError:
    name = f"{model.names.output}.weight"
    return ValueError(f"{name} differs from the embedding, to which the engine has tied it")


def check_whole(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name} must be a whole dense tensor, neither sparse nor sharded")


def choose_formats(program: Program, asked: WeightFormat, parts: Parts | None = None) -> Formats:
    """Before there are `parts`, the config has to say which matrices a checkpoint quantised."""
    dialect, wanted = dialect_of(program.model), NAMED_FORMATS.get(asked)
    own = sorted({format.name for format in dialect.formats}) if dialect else []
    if own and wanted and wanted.is_quantised and own != [asked]:
        raise ValueError(
            f"weight_format={asked!r} needs a checkpoint that is not quantised, "
            f"and this one is in {' and '.join(own)}"
        )
    is_large = program.model.hidden > PACKS_ABOVE_HIDDEN
    plain = PACKED if wanted == PACKED or (wanted != BF16 and is_large) else BF16

    def stored_format(tensor: TensorSpec) -> Format:
        if parts is None:
            return (dialect and dialect.expects(_spellings(program.model, tensor))) or plain
        part = parts[tensor.name]
        return part.format if isinstance(part, Coded) else plain

    def format_of(matrix: MatrixSpec) -> Format:
        if not own:
            return wanted if wanted and matrix.is_quantisable else plain
        if wanted == BF16 or not _may_keep_codes(program, matrix):
            return plain
        judged = matrix.parts[:SAMPLED_PARTS] if parts is None else matrix.parts
        stored = set(map(stored_format, judged))  # what was left in full must stay so
        return stored.pop() if len(stored) == 1 else plain

    return {name: format_of(phase.matrix) for name, phase in program.matrices().items()}


def report_conversion(weights: Weights, dtype: torch.dtype) -> None:
    """Vectors stay in float32, so only matrices can lose bits."""
    floats = (part for part in weights.parts.values() if not isinstance(part, Coded))
    matrices = {part.dtype for part in floats if len(part.shape) > 1}
    if rounded := [t for t in matrices if torch.promote_types(t, dtype) != dtype]:
        names = " and ".join(sorted(_short(t) for t in rounded))
        logger.warning("Converting %s weights to %s.", names, _short(dtype))


def read_parts(model: Model, stored: Tensors) -> Parts:
    """Returns what the model uses of a checkpoint, by our names and with quantised parts whole."""
    named = {}
    for name, tensor in stored.items():
        name = canonical(model, name)
        is_tied = model.tied and name == f"{model.names.output}.weight"
        if is_unused(model, name) or (tensor.is_meta and is_tied):
            continue
        if tensor.is_meta:
            raise ValueError(f"{name} has no data: it is offloaded or on the meta device")
        check_whole(name, tensor)
        is_transposed = model.names.transposes_experts and name.endswith("_proj")
        named[name] = tensor.mT if is_transposed and tensor.ndim == 3 else tensor
    if not (dialect := dialect_of(model)):
        return dict(named)
    gathered = dialect.gather(named)
    if dialect.adds_biases:
        _drop_added_biases(model, named)
    if twice := [name for name in gathered if name in named]:
        raise ValueError(f"the checkpoint has {_some(twice)} both quantised and in full")
    return {**gathered, **named}


def canonical(model: Model, name: str) -> str:
    """Undoes a multimodal wrapper's prefix and the family's aliases; adds a bare decoder's."""
    name = name.replace("language_model.", "", 1)
    for theirs, ours in model.names.aliases:
        name = name.replace(theirs, ours)
    return name if name.startswith(("model.", f"{model.names.output}.")) else f"model.{name}"


def is_unused(model: Model, name: str) -> bool:
    if model.names.draft_head and name.startswith(model.names.draft_head):
        return not isinstance(model.drafter, DraftHead)
    return bool(re.fullmatch("|".join(model.names.unused), name))


def _shared_expert_differs(program: Program, parts: Parts) -> bool:
    """Many checkpoints quantise the other experts further, and one matrix has one format."""
    matrices = (p.matrix for p in program.products() if p.experts and p.experts.has_shared)
    ends = ((parts[matrix.parts[n].name] for n in (0, -1)) for matrix in matrices)
    return any(len({isinstance(p, Coded) and p.format for p in pair}) > 1 for pair in ends)


def _spellings(model: Model, tensor: TensorSpec) -> tuple[str, ...]:
    """Lists the names of a tensor's module that `canonical` would turn into ours."""
    names = [spec.name for spec in (tensor, tensor.within) if spec]
    for name in names[:]:
        for theirs, ours in model.names.aliases:
            name = name.replace(ours, theirs)
        names.append(name)
    names += [f"language_model.{name}" for name in names] + [
        name.replace("model.", "model.language_model.", 1) for name in names
    ]
    return tuple(dict.fromkeys(name.removesuffix(".weight") for name in names))


def _may_keep_codes(program: Program, matrix: MatrixSpec) -> bool:
    """We quantise no output layer, but keep a checkpoint's. A table's rows are read in bf16."""
    return matrix.is_quantisable or matrix.name == f"{program.model.names.output}.weight"


def _drop_added_biases(model: Model, named: dict[str, torch.Tensor]) -> None:
    if empty := [name for name, t in named.items() if name.endswith(".bias") and not t.any()]:
        needed = {tensor.name for tensor in compile_program(model).tensors()}
        for name in set(empty) - needed:
            del named[name]


def _report_widening(program: Program, found: Parts, weights: Weights) -> None:
    reasons = {name: part.reason for name, part in found.items() if isinstance(part, Widened)}
    for name, phase in program.matrices().items():
        if _may_keep_codes(program, phase.matrix) and not weights.formats[name].is_quantised:
            coded = (p.name for p in phase.matrix.parts if isinstance(weights.parts[p.name], Coded))
            reasons |= dict.fromkeys(coded, "others in its product have another format")
    if reasons:
        logger.warning(
            "%d of the checkpoint's quantised matrices are dequantised, and take more memory. "
            "One is %s: %s.",
            len(reasons),
            *next(iter(reasons.items())),
        )


def _tie(model: Model, found: Parts) -> bool:
    """Lets the embedding stand for the output layer, unless the two differ."""
    if (output := found.get(name := f"{model.names.output}.weight")) is None:
        return True
    if is_same := _same(found.setdefault(f"{model.names.embedding}.weight", output), output):
        del found[name]
    return is_same


def _home(tensor: TensorSpec, found: Parts) -> TensorSpec:
    return tensor.within if tensor.within and tensor.within.name in found else tensor


def _cut(program: Program, found: Parts) -> Parts:
    """Checks what was found, and makes of it those of the program's tensors that it holds."""
    homes = {t: home for t in program.tensors() if (home := _home(t, found)).name in found}
    used = {home.name: home.shape for home in homes.values()}
    if unused := [name for name in found if name not in used]:
        raise ValueError(
            f"the checkpoint has tensors that its config does not use: {_some(unused)}"
        )
    whole = {name: _checked(name, found[name], shape) for name, shape in used.items()}

    parts: Parts = {}
    for tensor, home in homes.items():
        part = whole[home.name]
        if home is not tensor:
            part = _within(part, tensor)
        if isinstance(part, torch.Tensor) and (tensor.offset, tensor.scale) != (0, 1):
            part = (part.float() + tensor.offset) * tensor.scale
        parts[tensor.name] = part
    return parts


def _within(whole: Part, tensor: TensorSpec) -> Part:
    """Takes a view, even of experts that are stacked and transposed."""
    first = tensor.first_row
    if isinstance(whole, torch.Tensor) and whole.ndim > len(tensor.shape):
        if whole.ndim == 2:
            return whole[first]
        whole, first = whole[first // whole.shape[1]], first % whole.shape[1]
    return whole[first : first + tensor.shape[0]]


def _checked(name: str, found: Part, shape: tuple[int, ...]) -> Part:
    """Stacked experts are one tall matrix if they are quantised."""
    if isinstance(found, Coded):
        shape = (shape[0] * shape[1], shape[2]) if len(shape) == 3 else shape
    elif found.dtype not in FLOATS:
        raise ValueError(f"{name} is {found.dtype}, which no quantization_config accounts for")
    if found.shape != shape:
        raise ValueError(f"{name} has shape {tuple(found.shape)}; the config says {shape}")
    return found


def _same(a: Part, b: Part) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return a is b
    if a.data_ptr() == b.data_ptr() and a.shape == b.shape:
        return True
    return torch.equal(a, b.to(a.device))


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
