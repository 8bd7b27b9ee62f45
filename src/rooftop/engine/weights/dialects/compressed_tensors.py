"""The checkpoints of compressed-tensors, which llm-compressor writes."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ....runtime.integers import ceil_div
from ...models.config import Config, refuse
from ..codes import Code
from ..formats import FP8, GROUPS, MXFP4, MXFP8, NVFP4, Format, Part, integers
from .dialect import (
    Dialect,
    Spellings,
    Tensors,
    drop_activations,
    forbid,
    modules_with,
    names_in,
    pattern_in,
    require,
    take,
    take_matrix,
)
from .matrices import (
    WHOLE,
    Device,
    Rows,
    along_rows,
    float_blocks,
    group_in,
    held_group,
    integer_matrix,
    rows_of,
    take_fp8,
    take_microscaled,
    take_nvfp4,
)

PACKED, MIXED, MICROSCALED = "pack-quantized", "mixed-precision", "mxfp8-quantized"
IN_BYTES = "int-quantized", "float-quantized", "naive-quantized"
LAYOUTS = PACKED, *IN_BYTES, "nvfp4-pack-quantized", "mxfp4-pack-quantized", MICROSCALED, MIXED
STRATEGIES = "tensor", "channel", "group", "tensor_group", "block"


class Targets:
    """An entry is a module's whole name, or `re:` and a pattern for its start."""

    def __init__(self, config: Config, key: str) -> None:
        self.entries = frozenset(names_in(config, key))
        self._patterns = [pattern_in(key, e[3:]) for e in self.entries if e.startswith("re:")]

    def name(self, module: Spellings) -> bool:
        return any(n in self.entries or any(p.match(n) for p in self._patterns) for n in module)


@dataclass(frozen=True)
class Scheme:
    targets: Targets
    format: Format
    block: tuple[int, int]  # that shares a scale
    is_symmetric: bool


def read(config: Config) -> Dialect:
    forbid(config, "transform_config")
    if (sparsity := config.section("sparsity_config")).values:
        require(sparsity, "format", "dense", within="sparsity_config.")
    groups, ignored = config.section("config_groups"), Targets(config, "ignore")
    named = ((name, groups.section(name)) for name in groups.values)
    schemes = [_scheme(config, name, group) for name, group in named if group.get("weights")]

    def expects(module: Spellings) -> Format | None:
        if ignored.name(module):
            return None
        found = [scheme for scheme in schemes if scheme.targets.name(module)]
        found += [scheme for scheme in schemes if "Linear" in scheme.targets.entries]
        return found[0].format if found else None

    return Dialect([scheme.format for scheme in schemes], expects, partial(_gather, schemes))


def _scheme(config: Config, name: str, group: Config) -> Scheme:
    weights, within = group.section("weights"), f"config_groups.{name}.weights."
    holder, its_place = (group, f"config_groups.{name}.") if group.get("format") else (config, "")
    require(holder, "format", *LAYOUTS, within=its_place)
    require(weights, "type", "int", "float", within=within)
    require(weights, "num_bits", 8, 4, within=within)
    require(weights, "dynamic", False, within=within)
    require(weights, "actorder", False, "weight", "static", within=within)
    require(weights, "strategy", *STRATEGIES, within=within)
    block, bits = _block(weights, within), weights.count("num_bits", 8)
    layout, is_symmetric = holder.get("format"), weights.flag("symmetric", True)
    if weights.get("type", "int") == "int":
        format = integers(8 if layout in IN_BYTES else bits, held_group(block[1]))
    else:
        require(weights, "symmetric", True, within=within)
        if bits == 4:
            require(
                Config({"group_size": weights.get("group_size", -1)}),
                "group_size",
                16,
                32,
                within=within,
            )
            format = NVFP4 if block[1] == NVFP4.group else MXFP4
        elif layout == MICROSCALED or "uint8" in str(weights.get("scale_dtype")):
            format = MXFP8
        else:
            format = replace(FP8, group=held_group(block[1]))
    if not is_symmetric and block[0] > 1:
        refuse(f"quantization_config.{within}symmetric", False, " with scales that rows share")
    return Scheme(Targets(group, "targets"), format, block, is_symmetric)


def _block(weights: Config, within: str) -> tuple[int, int]:
    inferred = {None: "tensor", -1: "channel"}.get(weights.count("group_size", 0, -1) or None)
    match weights.get("strategy", inferred):
        case "tensor":
            return WHOLE, WHOLE
        case "channel":
            return 1, WHOLE
        case "block":
            key = "block_structure"
            if len(block := weights.counts(key)) != 2 or not all(block):
                weights.reject(key, "a list of 2 whole numbers")
            if block[1] % GROUPS[0]:
                remark = f": its width must be a multiple of {GROUPS[0]}"
                refuse(f"quantization_config.{within}{key}", block, remark)
            return block[0], block[1]
    return 1, group_in(weights, within=within)


def _gather(schemes: Collection[Scheme], tensors: Tensors) -> dict[str, Part]:
    def with_code(*codes: Code) -> list[Scheme]:
        return [scheme for scheme in schemes if scheme.format.code in codes]

    drop_activations(tensors)
    parts: dict[str, Part] = {}
    for module in modules_with(tensors, ".weight_packed", torch.uint8):
        parts[module] = _four_bit_floats(tensors, module)
    for module in modules_with(tensors, ".weight_packed"):
        parts[module] = _packed_integers(tensors, module, with_code(Code.UINT4, Code.UINT8))
    for module in modules_with(tensors, ".weight", torch.int8):
        parts[module] = _bytes(tensors, module, with_code(Code.UINT4, Code.UINT8))
    for module in modules_with(tensors, ".weight", torch.float8_e4m3fn):
        parts[module] = _eight_bit_floats(tensors, module, with_code(Code.E4M3))
    return {f"{module}.weight": part for module, part in parts.items()}


def _four_bit_floats(tensors: Tensors, module: str) -> Part:
    codes = take_matrix(tensors, f"{module}.weight_packed", torch.uint8)
    if _has_powers(tensors, module):
        return take_microscaled(tensors, module, codes, MXFP4)
    return take_nvfp4(tensors, module, codes, "weight_global_scale", torch.div)


def _eight_bit_floats(tensors: Tensors, module: str, schemes: Collection[Scheme]) -> Part:
    zeros = tensors.pop(name := f"{module}.weight_zero_point", None)
    if zeros is not None and zeros.float().any():
        raise ValueError(f"{name} is not zero, which is not supported for FP8")
    if _has_powers(tensors, module):
        codes = take_matrix(tensors, f"{module}.weight", torch.float8_e4m3fn)
        return take_microscaled(tensors, module, codes, MXFP8)
    return take_fp8(tensors, module, {scheme.block for scheme in schemes})


def _has_powers(tensors: Tensors, module: str) -> bool:
    scales = tensors.get(f"{module}.weight_scale")
    return scales is not None and scales.dtype == torch.uint8


def _packed_integers(tensors: Tensors, module: str, schemes: Collection[Scheme]) -> Part:
    words = take_matrix(tensors, name := f"{module}.weight_packed", torch.int32)
    rows, columns = map(int, take(tensors, f"{module}.weight_shape", 2))
    for bits in sorted({int(scheme.format.bits) for scheme in schemes}):
        if words.shape == (rows, ceil_div(columns * bits, 32)):
            own = [scheme for scheme in schemes if scheme.format.bits == bits]
            return _integers(tensors, module, bits, (rows, columns), rows_of(words), own)
    raise ValueError(
        f"{name} has shape {tuple(words.shape)}, which no num_bits of the config's integers "
        f"gives for a weight_shape of {(rows, columns)}"
    )


def _bytes(tensors: Tensors, module: str, schemes: Collection[Scheme]) -> Part:
    codes = take_matrix(tensors, f"{module}.weight", torch.int8)
    return _integers(tensors, module, 8, (len(codes), codes.shape[1]), _offset(codes, 8), schemes)


def _integers(
    tensors: Tensors,
    module: str,
    bits: int,
    shape: tuple[int, int],
    codes: Rows,
    schemes: Collection[Scheme],
) -> Part:
    name = f"{module}.weight_scale"
    blocks = float_blocks(name, take(tensors, name), shape, {scheme.block for scheme in schemes})
    name, zeros = f"{module}.weight_zero_point", None
    if all(scheme.is_symmetric for scheme in schemes):  # old files have zeros that say so
        if name in tensors and tensors[name].dtype == torch.int8 and not tensors[name].any():
            del tensors[name]
    elif name in tensors and tensors[name].dtype == torch.int8:
        zeros = _offset(
            take_matrix(tensors, name, torch.int8, (shape[0], blocks.scales.shape[1])), bits
        )
    elif name in tensors or not any(scheme.is_symmetric for scheme in schemes):
        packed = ceil_div(shape[0] * bits, 32), blocks.scales.shape[1]
        zeros = along_rows(take_matrix(tensors, name, torch.int32, packed).T, bits)
    return integer_matrix(bits, shape, codes, blocks, zeros)


def _offset(signed: Tensor, bits: int) -> Rows:
    """Counts from the lowest integer, as the packed ones do."""

    def read(rows: slice, device: Device) -> Tensor:
        return signed[rows].to(device).view(torch.uint8) + (1 << bits - 1)

    return read
