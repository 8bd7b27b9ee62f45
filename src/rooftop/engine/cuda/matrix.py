"""A matrix as the kernels read it, written and read a few megabytes at a time.

It is [slab][tile][strip][unit], where a unit is TILE rows of STRIP columns and only the last slab
may be narrower. A (slab, tile) is one bulk copy, and the tiles that all blocks read at one moment
are neighbours in memory. A bf16 unit is [columns / 8][TILE][8], the 8 x 8 matrices that tensor
cores load. Nothing here depends on the number of blocks.
"""

import ctypes
import enum
from collections.abc import Iterator

import torch
from torch import Tensor

from . import packing
from .shape import STRIP, TILE, WARPS
from .structures import fields

BLOCK_ELEMENTS = 1 << 23
MOST_SPILLED = 1 / 64  # of a packed matrix's units: each costs a warp a trip to memory


class Format(enum.IntEnum):
    BF16 = 0
    PACKED = 1


UNIT_BYTES = {Format.BF16: 2 * TILE * STRIP, Format.PACKED: packing.UNIT_BYTES}


class MatrixArgument(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("tiles", ctypes.c_int),
        *fields(ctypes.c_uint16, "strips format"),
    )


def layout_constants(format: Format) -> dict[str, int]:
    """Those of matrix.cuh, for a kernel that reads this format and bf16."""
    return {
        "WARPS": WARPS,
        "TILE": TILE,
        "STRIP": STRIP,
        "PACKED": Format.PACKED,
        "PACKED_UNIT_BYTES": packing.UNIT_BYTES,
        "MAY_BE_PACKED": format is Format.PACKED,
    }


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

    def write(self, block: range, values: Tensor) -> None:
        if self.format is Format.PACKED:
            units, self._spills[block], self._exceptions[block] = packing.pack(
                values, self._padding
            )
        else:
            tiles = values.view(-1, TILE, self.columns // 8, 8).transpose(1, 2).contiguous()
            units = tiles.view(torch.uint8).view(len(tiles), self.columns // STRIP, -1)
        for slab, part in zip(self._slabs(block), units.split(WARPS, 1), strict=True):
            slab.copy_(part)

    def read(self, block: range) -> Tensor:
        units = torch.cat(self._slabs(block), 1)
        if self.format is Format.PACKED:
            return packing.unpack(units, self._spills[block], self._padding)
        tiles = units.view(torch.bfloat16).view(len(units), -1, TILE, 8)
        return tiles.transpose(1, 2).reshape(len(block), self.columns)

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
