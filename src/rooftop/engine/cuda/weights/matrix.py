"""A matrix as the kernels read it, written and read a few megabytes at a time.

It is [slab][tile][strip][unit], where a unit is TILE rows of STRIP columns and only the last slab
may be narrower. A (slab, tile) is one bulk copy, and the tiles that all blocks read at one moment
are neighbours in memory. A bf16 unit is [columns / 8][TILE][8], the 8 x 8 matrices that tensor
cores load, with the even rows first. Nothing here depends on the number of blocks.
"""

import struct
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ....runtime.compiler import Constant
from ....runtime.structs import Struct, read_struct
from ...weights.codes import NF4_LEVELS, Code, Scale
from ...weights.formats import BF16, PACKED, Format
from ..config import ROOT, STRIP, TILE, WARPS, constants_of
from . import packing, pairs

BLOCK_ELEMENTS = 1 << 23
MOST_SPILLED = 1 / 64  # of a packed matrix's units: each costs a warp a trip to memory
POINTER_BYTES = 8

MatrixArgument = read_struct(ROOT / "weights/matrix.cuh", "Matrix")

Planes = tuple[Tensor, ...]  # some rows: their bf16 values, or their codes and their scales


def unit_bytes(format: Format) -> int:
    return format.nbytes(TILE, STRIP)


def layout_constants(formats: Sequence[Format]) -> dict[str, Constant]:
    """Returns the constants of matrix.cuh, for a kernel that reads these formats."""
    return {
        "WARPS": WARPS,
        "TILE": TILE,
        "STRIP": STRIP,
        **constants_of(Code, Scale),
        "CODES": sum({1 << format.code for format in formats}),
        "FORMATS": len(formats),
        "FORMAT_CODES": tuple(format.code for format in formats),
        "FORMAT_GROUPS": tuple(format.group for format in formats),
        "FORMAT_SCALES": tuple(format.scale for format in formats),
        "FORMAT_UNIT_BYTES": tuple(map(unit_bytes, formats)),
        "NF4_LEVEL_BITS": struct.unpack("16i", struct.pack("16f", *NF4_LEVELS)),
        "NUDGE_BITS": struct.unpack("i", struct.pack("f", pairs.NUDGE / 128))[0] >> 16,
    }


class Matrix:
    def __init__(self, rows: int, padding: Tensor, format: Format, row_multiple: int) -> None:
        """`padding` marks the columns that hold no weights. Blocks start at a `row_multiple`."""
        self.rows, self.columns, self.format = rows, len(padding), format
        self._padding = padding
        self._block_rows = max(1, BLOCK_ELEMENTS // self.columns // row_multiple) * row_multiple
        self._size = format.nbytes(rows, self.columns)
        trailer = POINTER_BYTES * (format == PACKED)
        self.data = padding.new_empty(self._size + trailer, dtype=torch.uint8)
        self._spills = self.data.new_empty(0, packing.WEIGHTS)
        self.exceptions = 0

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self._spills.nbytes

    def tensors(self) -> tuple[Tensor, Tensor]:
        """These hold the weights. With zeros in both, the matrix is zero."""
        return self.data, self._spills

    def bind(self) -> None:
        """Notes where the spills are. Nothing else in the matrix depends on its address."""
        if self.format == PACKED:
            self.data[self._size :].view(torch.int64).fill_(self._spills.data_ptr())

    def argument(self, formats: Sequence[Format]) -> Struct:
        """Describes the matrix to a kernel that was compiled for these formats."""
        tiles, strips = self.rows // TILE, self.columns // STRIP
        return MatrixArgument(self.data.data_ptr(), tiles, strips, formats.index(self.format))

    def blocks(self) -> Iterator[range]:
        for first in range(0, self.rows, self._block_rows):
            yield range(first, min(first + self._block_rows, self.rows))

    def blank(self, block: range) -> Planes:
        format, zeros = self.format, self.data.new_zeros
        if not format.is_quantised:
            return (zeros(len(block), self.columns, dtype=torch.bfloat16),)
        scales = zeros(len(block), format.scales(self.columns), dtype=pairs.record_type(format))
        return zeros(len(block), format.code_bytes(self.columns)), scales

    def write(self, planes_of: Callable[[range], Planes]) -> None:
        """Replaces every block in turn. `planes_of` may read the one that it is asked for."""
        spills, self.exceptions = [self._spills[:0]], 0
        for block in self.blocks():
            planes = planes_of(block)
            if self.format == PACKED:
                packed = packing.pack(planes[0], self._padding, sum(map(len, spills)))
                units, self.exceptions = packed.units, self.exceptions + packed.exceptions
                spills.append(packed.spills)
            else:
                units = self._units(planes)
            for slab, part in zip(self._slabs(block), units.split(WARPS, 1), strict=True):
                slab.copy_(part)
        self._spills = torch.cat(spills)

    def read(self, block: range) -> Planes:
        units = torch.cat(self._slabs(block), 1)
        if self.format.is_quantised:
            return packing.quantised_rows(units, self.format)
        if self.format == PACKED:
            return (packing.unpack(units, self._spills, self._padding),)
        tiles = units.view(torch.bfloat16).view(len(units), -1, 2, TILE // 2, 8)
        return (tiles.transpose(1, 3).reshape(len(block), self.columns),)

    def settled(self) -> "Matrix":
        """Returns the matrix, or a copy in bf16 if it has packed badly."""
        if self._spills.numel() <= MOST_SPILLED * self.rows * self.columns:
            return self
        plain = Matrix(self.rows, self._padding, BF16, self._block_rows)
        plain.write(self.read)
        return plain

    def _units(self, planes: Planes) -> Tensor:
        values, strips = planes[0], self.columns // STRIP
        if not self.format.is_quantised:
            tiles = values.view(-1, TILE // 2, 2, self.columns // 8, 8).transpose(1, 3).contiguous()
            return tiles.view(torch.uint8).view(len(tiles), strips, -1)
        scales = planes[1]
        if self.format.code is Code.E4M3:  # older cards read its NaN as a number
            is_nan = (values & 0x7F).view(*scales.shape, -1).amax(2) == 0x7F
            scales = scales.masked_fill(is_nan, torch.nan)
        return packing.quantised_units(values, scales, strips, self.format)

    def _slabs(self, block: range) -> list[Tensor]:
        """Returns the block's part of each slab, as [tile, strip, bytes]."""
        tiles, unit = self.rows // TILE, unit_bytes(self.format)
        slabs = self.data[: self._size].split(tiles * WARPS * unit)
        return [s.view(tiles, -1, unit)[block.start // TILE : block.stop // TILE] for s in slabs]
