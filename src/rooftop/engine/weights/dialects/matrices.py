"""From the codes and scales of any dialect to a matrix in one of the few formats that we hold."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....runtime.integers import ceil_div
from ...models.config import Config, refuse
from ..codes import LEAST_E2M1_SCALE, MOST_E2M1_SCALE, Scale, split_nibbles
from ..formats import FP8, GROUPS, NVFP4, Format, Part, Quantised, Stored, Widened, integers
from .dialect import Tensors, take, take_matrix

Device = torch.device | None
Rows = Callable[[slice, Device], Tensor]  # reads some of a matrix's rows, in our order

WHOLE = 1 << 40  # the rows or columns of a block that spans them all
SCALE_TYPES = {scale.dtype: scale for scale in Scale}
E4M3_NAN = 0x7F  # which the positive numbers precede


@dataclass(frozen=True)
class Blocks:
    """A matrix has a scale for each block, and the last block of a row or column may be short."""

    scales: Tensor  # [blocks down, blocks across]
    height: int
    width: int

    def spread(self, values: Tensor, rows: slice, columns: int, device: Device) -> Tensor:
        """Gives each of these rows one of the blocks' `values` for each group that we hold."""
        first, group = rows.start // self.height, held_group(self.width)
        taken = values[first : ceil_div(rows.stop, self.height)].to(device)
        if self.height > 1:
            down = torch.arange(rows.start, rows.stop, device=taken.device) // self.height
            taken = taken[down - first]
        if self.width != group:
            taken = taken[:, torch.arange(0, columns, group, device=taken.device) // self.width]
        return taken.contiguous()


def held_group(width: int) -> int:
    return math.gcd(width, GROUPS[-1])


def group_in(config: Config, default: int = -1, within: str = "") -> int:
    """Reads `group_size`, where -1 stands for a whole row."""
    size = config.count("group_size", default, low=-1)
    if size == 0 or (size > 0 and size % GROUPS[0]):
        remark = f"; only -1 and multiples of {GROUPS[0]} are"
        refuse(f"quantization_config.{within}group_size", size, remark)
    return WHOLE if size < 0 else size


def blocks_of(
    name: str, scales: Tensor, shape: tuple[int, int], sizes: Collection[tuple[int, int]]
) -> Blocks:
    """Finds which of the config's sizes of block the scales are for."""
    grid = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    grids = {size: tuple(map(ceil_div, shape, size)) for size in sorted(sizes)}
    fitting = [size for size in grids if grids[size] == grid.shape]
    if len({tuple(map(min, shape, size)) for size in fitting}) != 1:
        expected = " or ".join(map(str, dict.fromkeys(grids.values()))) or "that there are none"
        found = "several of which fit" if fitting else f"and it has {tuple(scales.shape)}"
        raise ValueError(
            f"{name} has the wrong shape: "
            f"for a matrix of {shape} the config says {expected}, {found}"
        )
    return Blocks(grid, *fitting[0])


def float_blocks(
    name: str, scales: Tensor, shape: tuple[int, int], sizes: Collection[tuple[int, int]]
) -> Blocks:
    if scales.dtype not in SCALE_TYPES:
        raise ValueError(f"{name} is {scales.dtype}, and must be float32, bfloat16 or float16")
    return blocks_of(name, scales, shape, sizes)


def rows_of(codes: Tensor) -> Rows:
    return lambda rows, device: codes[rows].to(device).view(torch.uint8)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Gives each integer of some int32 words a byte, from the lowest on."""
    in_bytes = words.flatten().contiguous().view(torch.uint8).view(len(words), 4 * words.shape[1])
    return split_nibbles(in_bytes) if bits == 4 else in_bytes


def along_rows(words: Tensor, bits: int, order: list[int] | None = None) -> Rows:
    """Reads words [n, rows * bits / 32] as bytes [rows, n]. `order` has each row's place in one."""
    count = 32 // bits

    def read(rows: slice, device: Device) -> Tensor:
        values = unpacked(
            words[:, rows.start // count : ceil_div(rows.stop, count)].to(device), bits
        )
        if order:
            values = values.unflatten(1, (-1, count))[..., order].flatten(1)
        return values.T[rows.start % count :][: rows.stop - rows.start].contiguous()

    return read


def integer_matrix(
    bits: int, shape: tuple[int, int], codes: Rows, blocks: Blocks, zeros: Rows | None
) -> Part:
    """Without `zeros`, the codes count from their middle. With them, a block has one row."""
    format = integers(bits, held_group(blocks.width), SCALE_TYPES[blocks.scales.dtype])
    columns = shape[1]

    def read(rows: slice, device: Device) -> Quantised:
        scales = blocks.spread(blocks.scales, rows, columns, device).float()
        if zeros:
            own = zeros(rows, device)
            starts = blocks.spread(own, slice(0, len(own)), columns, device)
        else:
            starts = torch.full_like(scales, 1 << bits - 1, dtype=torch.uint8)
        unpadded = codes(rows, device)[:, : format.code_bytes(columns)]
        return Quantised(format, unpadded, scales, columns, starts)

    stored = Stored(format, range(shape[0]), columns, read)
    if zeros and format.scale is Scale.FLOAT32:
        return Widened.of(shape, stored.dequantise, "it has zeros beside float32 scales")
    return stored


def take_fp8(tensors: Tensors, module: str, sizes: Collection[tuple[int, int]]) -> Stored:
    codes = take_matrix(tensors, f"{module}.weight", torch.float8_e4m3fn)
    name, (height, columns) = f"{module}.weight_scale", codes.shape
    blocks = float_blocks(name, take(tensors, name), (height, columns), sizes)
    format = replace(FP8, group=held_group(blocks.width))

    def read(rows: slice, device: Device) -> Quantised:
        scales = blocks.spread(blocks.scales, rows, columns, device).float()
        return Quantised(format, rows_of(codes)(rows, device), scales, columns)

    return Stored(format, range(height), columns, read)


def take_microscaled(tensors: Tensors, module: str, codes: Tensor, format: Format) -> Stored:
    """A scale of MXFP4 and MXFP8 is a byte, which stands for 2 to its power less 127."""
    powers = (torch.arange(256, dtype=torch.int32, device="cpu") << 23).view(torch.float32)
    powers[0], powers[255] = 2.0**-127, torch.nan
    scales = _take_bytes(tensors, module, codes, format, torch.uint8)
    return _with_table(format, codes, scales, powers)


def take_nvfp4(
    tensors: Tensors, module: str, codes: Tensor, second: str, apply: Callable[..., Tensor]
) -> Part:
    """A scale is an e4m3 number, to which the dialects `apply` a second one in their own ways."""
    scales = _take_bytes(tensors, module, codes, NVFP4, torch.float8_e4m3fn)
    factor = take(tensors, f"{module}.{second}")
    if factor.numel() != 1 or not factor.is_floating_point():
        found = f"{factor.dtype} of shape {tuple(factor.shape)}"
        raise ValueError(f"{module}.{second} is {found}, and must be one float")
    # On the CPU, since a GPU would multiply by the reciprocal.
    numbers = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()
    table = apply(numbers, factor.float().cpu().reshape(1).repeat(256))
    stored, top = _with_table(NVFP4, codes, scales, table), int(scales.max())
    least, most = float(table[1]), float(table[top])
    if top < E4M3_NAN and (most == 0 or LEAST_E2M1_SCALE <= least <= most <= MOST_E2M1_SCALE):
        return stored
    return Widened.of(stored.shape, stored.dequantise, "its scales are not all between 2^-61 and 4")


def _take_bytes(
    tensors: Tensors, module: str, codes: Tensor, format: Format, dtype: torch.dtype
) -> Tensor:
    shape = len(codes), format.scales(_columns(codes, format))
    return take_matrix(tensors, f"{module}.weight_scale", dtype, shape).view(torch.uint8)


def _with_table(format: Format, codes: Tensor, scales: Tensor, table: Tensor) -> Stored:
    columns = _columns(codes, format)

    def read(rows: slice, device: Device) -> Quantised:
        own = scales[rows].to(device).int()
        return Quantised(format, rows_of(codes)(rows, device), table.to(own.device)[own], columns)

    return Stored(format, range(len(codes)), columns, read)


def _columns(codes: Tensor, format: Format) -> int:
    return round(codes.shape[1] * 8 / format.bits)
