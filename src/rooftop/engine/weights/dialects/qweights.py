"""The tensors of GPTQ and AWQ, which auto-round writes too. Their columns are a matrix's rows."""

import logging
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ....runtime.integers import ceil_div
from ...models.config import Config
from ..codes import Scale, join_nibbles
from ..formats import Format, Part, Widened, integers
from .dialect import Tensors, modules_with, require, take, take_matrix
from .matrices import (
    Blocks,
    Device,
    Rows,
    along_rows,
    float_blocks,
    group_in,
    held_group,
    integer_matrix,
    unpacked,
)

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the place in a word of each of its rows

logger = logging.getLogger("rooftop")


class Scheme(NamedTuple):
    bits: int
    group: int
    is_symmetric: bool

    @property
    def format(self) -> Format:
        return integers(self.bits, held_group(self.group), Scale.FLOAT16)


def scheme_of(config: Config, widths: tuple[int, ...] = (4, 8), within: str = "") -> Scheme:
    require(config, "bits", *widths, within=within)
    group = group_in(config, 128, within)
    return Scheme(config.count("bits", widths[0]), group, config.flag("sym", True))


def gather_gptq(schemes: Collection[Scheme], version: int, tensors: Tensors) -> dict[str, Part]:
    modules, doubtful = modules_with(tensors, ".qweight"), list[str]()
    parts = {f"{m}.weight": _gptq(tensors, m, schemes, version, doubtful) for m in modules}
    if doubtful:
        logger.warning(
            "%d matrices, such as %s, have a zero that GPTQ's first version cannot store. They are "
            "read as GPTQModel reads them, and the zeros beside it may be off by one.",
            len(doubtful),
            doubtful[0],
        )
    return parts


def gather_awq(schemes: Collection[Scheme], tensors: Tensors) -> dict[str, Part]:
    modules = modules_with(tensors, ".qweight")
    return {f"{module}.weight": _awq(tensors, module, schemes) for module in modules}


def _awq(tensors: Tensors, module: str, schemes: Collection[Scheme]) -> Part:
    words = take_matrix(tensors, f"{module}.qweight", torch.int32)
    shape = 8 * words.shape[1], len(words)
    if shape[1] % 2:
        raise ValueError(f"{module}.qweight has an odd number of rows, which is not supported")
    blocks, zeros = _scales_and_zeros(tensors, module, shape, 4, schemes)
    nibbles = along_rows(words, 4, AWQ_ORDER)

    def codes(rows: slice, device: Device) -> Tensor:
        return join_nibbles(nibbles(rows, device))

    return integer_matrix(4, shape, codes, blocks, along_rows(zeros, 4, AWQ_ORDER))


def _gptq(
    tensors: Tensors, module: str, schemes: Collection[Scheme], version: int, doubtful: list[str]
) -> Part:
    words = take_matrix(tensors, f"{module}.qweight", torch.int32)
    bits = _bits(tensors, f"{module}.qzeros", words.shape[1], schemes)
    schemes = [scheme for scheme in schemes if scheme.bits == bits]
    shape = words.shape[1], len(words) * 32 // bits
    blocks, stored = _scales_and_zeros(tensors, module, shape, bits, schemes)
    zeros: Rows | None = along_rows(stored, bits)
    least, most = map(int, unpacked(stored, bits)[:, : shape[0]].aminmax())
    # Labels of the version can be wrong, so symmetric zeros may be those of either.
    is_in_middle = least == most and (1 << bits - 1) - most in (0, 1)
    if is_in_middle and any(scheme.is_symmetric for scheme in schemes):
        zeros = None
    elif all(scheme.is_symmetric for scheme in schemes):
        raise ValueError(f"the config says sym, but {module}.qzeros is not all in the middle")
    elif version == 1:  # which stores one less. GPTQModel adds to whole words, with their carries.
        zeros = along_rows(stored + (0x11111111 if bits == 4 else 0x01010101), bits)
        doubtful += [module] * (most == (1 << bits) - 1)

    def codes(rows: slice, device: Device) -> Tensor:
        return unpacked(words[:, rows].to(device).T, 8)

    if (name := f"{module}.g_idx") in tensors:
        groups = take(tensors, name, shape[1]).long()
        if groups.min() < 0 or groups.max() >= blocks.scales.shape[1]:
            raise ValueError(f"{name} names a group for which there is no scale")
        if not torch.equal(groups, torch.arange(shape[1], device=groups.device) // blocks.width):
            compute = partial(_scattered, words, bits, blocks.scales, zeros, groups)
            return Widened.of(shape, compute, "desc_act has scattered its groups")
    return integer_matrix(bits, shape, codes, blocks, zeros)


def _bits(tensors: Tensors, name: str, rows: int, schemes: Collection[Scheme]) -> int:
    """Only the zeros tell the widths apart."""
    zeros = tensors[name] = take_matrix(tensors, name, torch.int32)
    for scheme in sorted(schemes):
        if zeros.shape[1] == ceil_div(rows * scheme.bits, 32):
            return scheme.bits
    raise ValueError(f"{name} has shape {tuple(zeros.shape)}, which fits none of the config's bits")


def _scales_and_zeros(
    tensors: Tensors, module: str, shape: tuple[int, int], bits: int, schemes: Collection[Scheme]
) -> tuple[Blocks, Tensor]:
    scales, sizes = take(tensors, f"{module}.scales"), {(1, scheme.group) for scheme in schemes}
    turned = scales.T if scales.ndim == 2 else scales
    blocks = float_blocks(f"{module}.scales, transposed,", turned, shape, sizes)
    packed = blocks.scales.shape[1], ceil_div(shape[0] * bits, 32)
    return blocks, take_matrix(tensors, f"{module}.qzeros", torch.int32, packed)


def _scattered(words: Tensor, bits: int, scales: Tensor, zeros: Rows | None, of: Tensor) -> Tensor:
    """Sorting the columns by group would change the order of every sum."""
    levels = unpacked(words.T, bits).float()
    levels -= zeros(slice(0, len(levels)), None)[:, of] if zeros else 1 << bits - 1
    return levels.mul_(scales[:, of]).bfloat16()
