"""FP8 checkpoints with a scale for each block, as Qwen and DeepSeek publish them."""

import torch

from ....runtime.integers import ceil_div
from ...models.config import Config, refuse
from ..formats import FP8, Format, Part, Quantised
from .dialect import OUTPUT, Dialect, Spellings, Tensors, is_within, names_in, require, take

SCALES = "_scale_inv"  # despite the name, they multiply


def read(config: Config) -> Dialect:
    require(config, "fmt", "e4m3")
    require(config, "activation_scheme", "dynamic")
    require(config, "scale_fmt", "float")
    require(config, "expert_dtype", "fp8")
    block, spared = _block(config), (OUTPUT, *names_in(config, "modules_to_not_convert"))

    def expects(module: Spellings) -> Format | None:
        return None if is_within(module, spared) else FP8

    def gather(tensors: Tensors) -> dict[str, Part]:
        names = [name for name, t in tensors.items() if t.dtype == torch.float8_e4m3fn]
        return {name: _matrix(tensors, name, *block) for name in names}

    return Dialect([FP8], expects, gather)


def _block(config: Config) -> tuple[int, int]:
    key, width = "weight_block_size", FP8.group
    if (block := config.with_defaults(weight_block_size=(128, 128)).get(key)) is None:
        refuse(f"quantization_config.{key}", None, ": FP8 needs block scales")
    if not isinstance(block, list | tuple) or len(block) != 2:
        config.reject(key, "a list of 2 whole numbers")
    rows, columns = (Config({key: size}).count(key) for size in block)
    if columns % width:
        refuse(f"quantization_config.{key}", block, f": its width must be a multiple of {width}")
    return rows, columns


def _matrix(tensors: Tensors, name: str, height: int, width: int) -> Quantised:
    """Experts that are packed in three dimensions become one tall matrix."""
    codes, scales = tensors.pop(name), take(tensors, name + SCALES)
    if codes.ndim < 2:
        raise ValueError(f"{name} is in FP8, but is not a matrix")
    *experts, rows, columns = codes.shape
    expected = *experts, ceil_div(rows, height), ceil_div(columns, width)
    if scales.shape != expected or not scales.is_floating_point():
        raise ValueError(
            f"{name}{SCALES} is {scales.dtype} of shape {tuple(scales.shape)}; "
            f"weight_block_size says floats of shape {expected}"
        )
    of_row = torch.arange(rows, device=scales.device) // height
    of_block = torch.arange(0, columns, FP8.group, device=scales.device) // width
    scales = scales.float()[..., of_row[:, None], of_block]
    return Quantised(FP8, codes.view(torch.uint8).flatten(0, -2), scales.flatten(0, -2), columns)
