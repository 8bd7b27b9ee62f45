"""Quantised checkpoints as published: several tensors for each matrix, gathered into one."""

import json
import math
from collections.abc import Mapping

import torch

from ...runtime.integers import ceil_div
from ..models.quantisation import BLOCK, Quantisation
from .formats import NF4_LEVELS, Quantised

FP8_SCALES = "_scale_inv"  # despite the name, they multiply
NF4_STATE = ".quant_state.bitsandbytes__nf4"

Tensors = dict[str, torch.Tensor]


def gather(
    stored: Mapping[str, torch.Tensor], quantisation: Quantisation | None
) -> dict[str, torch.Tensor | Quantised]:
    """Matrices that the checkpoint left unquantised pass as they are."""
    rest = dict(stored)
    if quantisation is None:
        return {**rest}
    if quantisation.format == "fp8":
        names = [name for name, t in stored.items() if t.dtype == torch.float8_e4m3fn]
        return {name: _read_fp8(rest, name, *quantisation.block) for name in names} | rest
    names = [name.removesuffix(NF4_STATE) for name in stored if name.endswith(NF4_STATE)]
    return {name: _read_nf4(rest, name) for name in names} | rest


def _read_fp8(tensors: Tensors, name: str, height: int, width: int) -> Quantised:
    """Experts that are packed in three dimensions become one tall matrix."""
    codes, scales = tensors.pop(name), _take(tensors, name + FP8_SCALES)
    if codes.ndim < 2:
        raise ValueError(f"{name} is in FP8, but is not a matrix")
    *experts, rows, columns = codes.shape
    expected = *experts, ceil_div(rows, height), ceil_div(columns, width)
    if scales.shape != expected or not scales.is_floating_point():
        raise ValueError(
            f"{name}{FP8_SCALES} is {scales.dtype} of shape {tuple(scales.shape)}; "
            f"weight_block_size says floats of shape {expected}"
        )
    of_row = torch.arange(rows, device=scales.device) // height
    of_block = torch.arange(0, columns, BLOCK["fp8"], device=scales.device) // width
    scales = scales.float()[..., of_row[:, None], of_block]
    return Quantised("fp8", codes.view(torch.uint8).flatten(0, -2), scales.flatten(0, -2), columns)


def _read_nf4(tensors: Tensors, name: str) -> torch.Tensor | Quantised:
    """bitsandbytes cuts the flattened matrix into blocks."""
    state = _take(tensors, name + NF4_STATE)
    try:
        settings = json.loads(bytes(state.tolist()))
        rows, columns = map(int, settings["shape"])
        repeats, odd = divmod(int(settings["blocksize"]), BLOCK["nf4"])
        is_nested = "nested_blocksize" in settings
        if is_nested:
            nested_block, offset = int(settings["nested_blocksize"]), settings["nested_offset"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{name}{NF4_STATE} is damaged: {error!r}") from None
    if odd or repeats < 1:
        raise ValueError(f"{name} has blocksize {settings['blocksize']}, not a multiple of 64")
    levels = _take(tensors, f"{name}.quant_map", len(NF4_LEVELS))
    if not torch.equal(levels, levels.new_tensor(NF4_LEVELS)):
        raise ValueError(f"{name}.quant_map does not hold the levels of nf4")

    size = rows * columns
    blocks = math.ceil(size / BLOCK["nf4"])
    scales = _take(tensors, f"{name}.absmax", math.ceil(blocks / repeats))
    if is_nested:  # double quantisation: the scales are 8-bit codes with scales of their own
        outer = _take(tensors, f"{name}.nested_absmax", math.ceil(len(scales) / nested_block))
        outer = outer.float().repeat_interleave(nested_block)[: len(scales)]
        scales = _take(tensors, f"{name}.nested_quant_map", 256).float()[scales.int()] * outer
        scales += offset
    scales = scales.float().repeat_interleave(repeats)[:blocks]

    codes = _take(tensors, name).flatten().view(torch.uint8)  # whatever bnb_4bit_quant_storage
    if len(codes) != math.ceil(size / 2):
        raise ValueError(f"{name} has {len(codes)} bytes of codes for {rows} x {columns} weights")
    if columns % BLOCK["nf4"]:  # its blocks straddle rows, so it can only be held dequantised
        return Quantised("nf4", codes[None], scales[None], size).dequantise().view(rows, columns)
    return Quantised("nf4", codes.view(rows, -1), scales.view(rows, -1), columns)


def _take(tensors: Tensors, name: str, length: int | None = None) -> torch.Tensor:
    if name not in tensors:
        raise ValueError(f"the checkpoint lacks {name}, which its quantised weights need")
    tensor = tensors.pop(name)
    if length is not None and tensor.shape != (length,):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; its matrix needs ({length},)")
    return tensor
