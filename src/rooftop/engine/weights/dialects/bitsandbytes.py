"""The nf4 checkpoints of bitsandbytes."""

import json
import math

import torch

from ...models.config import Config
from ..codes import NF4_LEVELS
from ..formats import NF4, Part, Quantised
from .dialect import OUTPUT, Dialect, Tensors, is_within, names_in, require, take

STATE = ".quant_state.bitsandbytes__nf4"


def read(config: Config) -> Dialect:
    require(config, "load_in_8bit", False)
    key = "bnb_4bit_quant_type"
    require(Config({key: config.get(key, "fp4")}), key, "nf4")
    spared = names_in(config, "llm_int8_skip_modules") or [OUTPUT]
    return Dialect([NF4], lambda module: None if is_within(module, spared) else NF4, _gather)


def _gather(tensors: Tensors) -> dict[str, Part]:
    names = [name.removesuffix(STATE) for name in tensors if name.endswith(STATE)]
    return {name: _matrix(tensors, name) for name in names}


def _matrix(tensors: Tensors, name: str) -> Part:
    """bitsandbytes cuts the flattened matrix into blocks."""
    state = take(tensors, name + STATE)
    try:
        settings = json.loads(bytes(state.tolist()))
        rows, columns = map(int, settings["shape"])
        repeats, odd = divmod(int(settings["blocksize"]), NF4.group)
        is_nested = "nested_blocksize" in settings
        if is_nested:
            nested_block, offset = int(settings["nested_blocksize"]), settings["nested_offset"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{name}{STATE} is damaged: {error!r}") from None
    if odd or repeats < 1:
        raise ValueError(f"{name} has blocksize {settings['blocksize']}, not a multiple of 64")
    levels = take(tensors, f"{name}.quant_map", len(NF4_LEVELS))
    if not torch.equal(levels, levels.new_tensor(NF4_LEVELS)):
        raise ValueError(f"{name}.quant_map does not hold the levels of nf4")

    size = rows * columns
    blocks = math.ceil(size / NF4.group)
    scales = take(tensors, f"{name}.absmax", math.ceil(blocks / repeats))
    if is_nested:  # double quantisation: the scales are 8-bit codes with scales of their own
        outer = take(tensors, f"{name}.nested_absmax", math.ceil(len(scales) / nested_block))
        outer = outer.float().repeat_interleave(nested_block)[: len(scales)]
        scales = take(tensors, f"{name}.nested_quant_map", 256).float()[scales.int()] * outer
        scales += offset
    scales = scales.float().repeat_interleave(repeats)[:blocks]

    codes = take(tensors, name).flatten().view(torch.uint8)  # whatever bnb_4bit_quant_storage
    if len(codes) != math.ceil(size / 2):
        raise ValueError(f"{name} has {len(codes)} bytes of codes for {rows} x {columns} weights")
    if columns % NF4.group:  # its blocks straddle rows, so it can only be held dequantised
        return Quantised(NF4, codes[None], scales[None], size).dequantise().view(rows, columns)
    return Quantised(NF4, codes.view(rows, -1), scales.view(rows, -1), columns)
