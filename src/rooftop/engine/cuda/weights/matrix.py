"""A matrix as the kernels read it, written and read a few megabytes at a time.

It is [slab][tile][strip][unit], where a unit is TILE rows of STRIP columns and only the last slab
may be narrower. A (slab, tile) is one bulk copy, and the tiles that all blocks read at one moment
are neighbours in memory. A bf16 unit is [columns / 8][TILE][8], the 8 x 8 matrices that tensor
cores load. Nothing here depends on the number of blocks.
"""

import ctypes
import enum
import struct
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ...weights.formats import NF4_LEVELS
from ..config import STRIP, TILE, WARPS
from ..structures import fields
from . import packing

BLOCK_ELEMENTS = 1 << 23
MOST_SPILLED = 1 / 64  # of a packed matrix's units: each costs a warp a trip to memory


class Format(enum.IntEnum):
    BF16 = 0
    PACKED = 1
    FP8 = 2
    NF4 = 3


QUANTISED = {Format.FP8: (STRIP, 1), Format.NF4: (STRIP // 2, 2)}  # a strip's code bytes and scales
UNIT_BYTES = {Format.BF16: 2 * TILE * STRIP, Format.PACKED: packing.UNIT_BYTES} | {
    format: TILE * (codes + 4 * scales) for format, (codes, scales) in QUANTISED.items()
}

Planes = tuple[Tensor, ...]  # some rows: their bf16 values, or their codes and their scales


class MatrixArgument(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("tiles", ctypes.c_int),
        *fields(ctypes.c_uint16, "strips format"),
    )


def layout_constants(formats: Collection[Format]) -> dict[str, int]:
    """Those of matrix.cuh, for a kernel that reads these formats."""
    levels = struct.unpack("16i", struct.pack("16f", *NF4_LEVELS))
    return {
        "WARPS": WARPS,
        "TILE": TILE,
        "STRIP": STRIP,
        "FORMATS": sum(1 << format for format in formats),
        **{format.name: format for format in Format},
        **{f"{format.name}_UNIT_BYTES": size for format, size in UNIT_BYTES.items()},
        **{f"NF4_{code}": bits for code, bits in enumerate(levels)},
    }


def bits_in(format: Format) -> float:
    """Of a weight."""
    return 8 * UNIT_BYTES[format] / (TILE * STRIP)


def matrix_bytes(rows: int, columns: int, format: Format) -> int:
    return rows // TILE * (columns // STRIP) * UNIT_BYTES[format]


class Matrix:
    def __init__(self, rows: int, padding: Tensor, format: Format, row_multiple: int) -> None:
        """`padding` marks the columns that hold no weights. Blocks start at a `row_multiple`."""
        self.rows, self.columns, self.format = rows, len(padding), format
        self._padding = padding
        self._block_rows = max(1, BLOCK_ELEMENTS // self.columns // row_multiple) * row_multiple
        self.data = padding.new_empty(matrix_bytes(rows, self.columns, format), dtype=torch.uint8)
        self._spills: dict[range, Tensor] = {}
        self._exceptions: dict[range, int] = {}

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + sum(spills.nbytes for spills in self._spills.values())

    @property
    def exceptions(self) -> int:
        return sum(self._exceptions.values())

    def argument(self) -> MatrixArgument:
        strips = self.columns // STRIP
        return MatrixArgument(self.data.data_ptr(), self.rows // TILE, strips, self.format)

    def blocks(self) -> Iterator[range]:
        for first in range(0, self.rows, self._block_rows):
            yield range(first, min(first + self._block_rows, self.rows))

    def blank(self, block: range) -> Planes:
        if self.format not in QUANTISED:
            return (self.data.new_zeros(len(block), self.columns, dtype=torch.bfloat16),)
        codes, scales = (self.columns // STRIP * size for size in QUANTISED[self.format])
        zeros = self.data.new_zeros
        return zeros(len(block), codes), zeros(len(block), scales, dtype=torch.float32)

    def write(self, block: range, planes: Planes) -> None:
        values, strips = planes[0], self.columns // STRIP
        if self.format is Format.BF16:
            tiles = values.view(-1, TILE, self.columns // 8, 8).transpose(1, 2).contiguous()
            units = tiles.view(torch.uint8).view(len(tiles), strips, -1)
        elif self.format is Format.PACKED:
            units, self._spills[block], self._exceptions[block] = packing.pack(
                values, self._padding
            )
        else:
            scales = planes[1]
            if self.format is Format.FP8:  # older cards read its NaN as a number
                is_nan = (values & 0x7F).view(len(block), strips, STRIP).amax(2) == 0x7F
                scales = scales.masked_fill(is_nan, torch.nan)
            units = packing.quantised_units(values, scales, strips)
        for slab, part in zip(self._slabs(block), units.split(WARPS, 1), strict=True):
            slab.copy_(part)

    def read(self, block: range) -> Planes:
        units = torch.cat(self._slabs(block), 1)
        if self.format in QUANTISED:
            return packing.quantised_rows(units, TILE * QUANTISED[self.format][0])
        if self.format is Format.PACKED:
            return (packing.unpack(units, self._spills[block], self._padding),)
        tiles = units.view(torch.bfloat16).view(len(units), -1, TILE, 8)
        return (tiles.transpose(1, 2).reshape(len(block), self.columns),)

    def settle(self) -> None:
        """Turns to bf16 if it has packed badly."""
        spilled = sum(map(len, self._spills.values()))
        if spilled * packing.WEIGHTS > MOST_SPILLED * self.rows * self.columns:
            plain = Matrix(self.rows, self._padding, Format.BF16, self._block_rows)
            for block in self.blocks():
                plain.write(block, self.read(block))
            self.data, self.format, self._spills, self._exceptions = (
                plain.data,
                plain.format,
                {},
                {},
            )

    def _slabs(self, block: range) -> list[Tensor]:
        """The block's part of each, as [tile, strip, bytes]."""
        tiles, unit = self.rows // TILE, UNIT_BYTES[self.format]
        slabs = (slab.view(tiles, -1, unit) for slab in self.data.split(tiles * WARPS * unit))
        return [slab[block.start // TILE : block.stop // TILE] for slab in slabs]
