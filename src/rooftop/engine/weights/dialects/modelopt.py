"""The FP8 and NVFP4 checkpoints of NVIDIA's Model Optimizer."""

import fnmatch
import re

import torch

from ...models.config import Config
from ..formats import FP8, NVFP4, Format, Part
from .dialect import (
    Dialect,
    Spellings,
    Tensors,
    drop_activations,
    forbid,
    modules_with,
    names_in,
    require,
    take_matrix,
)
from .matrices import WHOLE, take_fp8, take_nvfp4

MIXED = "MIXED_PRECISION"
ALGORITHMS = {"FP8": FP8, "FP8_PER_CHANNEL_PER_TOKEN": FP8, "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
FP8_BLOCKS = (WHOLE, WHOLE), (1, WHOLE)


def read(config: Config) -> Dialect:
    """Takes the settings of config.json, or those of hf_quant_config.json."""
    config = config.section("quantization") if config.get("quantization") else config
    formats: dict[str, Format] = {}  # of a module and all within it, where "" is the model
    if config.get("quant_algo") == MIXED:
        layers = config.section("quantized_layers")
        formats = {n: _format(layers.section(n), f"quantized_layers.{n}.") for n in layers.values}
    elif config.get("quant_algo"):  # else only the KV was quantised
        formats[""] = _format(config, "", MIXED)
    globs = *names_in(config, "ignore"), *names_in(config, "exclude_modules")
    ignored = re.compile("|".join(map(fnmatch.translate, ["", *globs])))

    def expects(module: Spellings) -> Format | None:
        if any(map(ignored.match, module)):
            return None
        pieces = (name.split(".") for name in module)
        holders = (".".join(each[:end]) for each in pieces for end in range(len(each), -1, -1))
        return next((formats[holder] for holder in holders if holder in formats), None)

    return Dialect(set(formats.values()), expects, _gather)


def _format(config: Config, within: str, *others: str) -> Format:
    stated = Config({"quant_algo": config.get("quant_algo", "")})
    require(stated, "quant_algo", *ALGORITHMS, *others, within=within)
    forbid(config, "pre_quant_scale", "has_zero_point")
    if (format := ALGORITHMS[config.get("quant_algo")]) == NVFP4:
        require(config, "group_size", NVFP4.group, within=within)
    return format


def _gather(tensors: Tensors) -> dict[str, Part]:
    drop_activations(tensors)
    parts: dict[str, Part] = {}
    for module in modules_with(tensors, ".weight", torch.uint8):
        codes = take_matrix(tensors, name := f"{module}.weight", torch.uint8)
        parts[name] = take_nvfp4(tensors, module, codes, "weight_scale_2", torch.mul)
    for module in modules_with(tensors, ".weight", torch.float8_e4m3fn):
        parts[f"{module}.weight"] = take_fp8(tensors, module, FP8_BLOCKS)
    return parts
