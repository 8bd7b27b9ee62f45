"""The formats that a matrix can be held in, quantised matrices, and the quantiser."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.integers import ceil_div
from .codes import ENCODERS, LEVELS, Code, Scale

PIECE_ELEMENTS = 1 << 22  # widened to float32 at a time
GROUPS = 16, 32, 64, 128  # that the kernels can hold. A wider one repeats its scale.


@dataclass(frozen=True, order=True)
class Format:
    """A matrix's size, its dequantised values and the kernels' constants all follow from this."""

    code: Code
    bits: float  # of a code
    group: int  # the columns that share a scale, or 0 if there are no scales
    name: str
    scale: Scale = Scale.FLOAT32

    @property
    def is_quantised(self) -> bool:
        return self.group > 0

    @property
    def scale_bytes(self) -> int:
        """The kernels hold a group's scale, and its zero if it has one, in this many."""
        return 2 if self.code is Code.E2M1 else 4

    def code_bytes(self, weights: int) -> int:
        return math.ceil(weights * self.bits / 8)

    def scales(self, columns: int) -> int:
        return ceil_div(columns, self.group) if self.group else 0

    def nbytes(self, rows: int, columns: int) -> int:
        return self.code_bytes(rows * columns) + self.scale_bytes * rows * self.scales(columns)


def integers(bits: int, group: int, scale: Scale = Scale.BFLOAT16) -> Format:
    return Format({4: Code.UINT4, 8: Code.UINT8}[bits], bits, group, f"int{bits}", scale)


BF16 = Format(Code.BF16, 16, 0, "bf16")
PACKED = Format(Code.PACKED, 12.125, 0, "packed")
FP8 = Format(Code.E4M3, 8, 128, "fp8")
MXFP8 = Format(Code.E4M3, 8, 32, "mxfp8")
NF4 = Format(Code.NF4, 4, 64, "nf4")
NVFP4 = Format(Code.E2M1, 4, 16, "nvfp4")
MXFP4 = Format(Code.E2M1, 4, 32, "mxfp4", Scale.BFLOAT16)
INT4 = integers(4, 128)
NAMED_FORMATS = {format.name: format for format in (BF16, PACKED, FP8, NF4, INT4, NVFP4)}

Formats = Mapping[str, Format]  # by the name of the matrix


@dataclass(frozen=True, eq=False)
class Quantised:
    """A weight is (its code's level - its group's zero) * its scale in float32, rounded to bf16.

    Every row has scales of its own, so that rows can be sliced and reordered freely.
    """

    format: Format
    codes: Tensor  # uint8 [rows, bytes]
    scales: Tensor  # float32 [rows, groups]; the last group may be short
    columns: int
    zeros: Tensor | None = None  # uint8 [rows, groups], of integers

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    def __getitem__(self, rows: slice) -> "Quantised":
        return self._with_each(lambda tensor: tensor[rows])

    def to(self, device: torch.device | None) -> "Quantised":
        return self._with_each(lambda tensor: tensor.to(device))

    def dequantise(self) -> Tensor:
        matrix = self.codes.new_empty(self.shape, dtype=torch.bfloat16)
        for rows in _pieces(*self.shape):
            levels = _groups(LEVELS[self.format.code](self.codes[rows]), self.format)
            if self.zeros is not None:
                levels = levels - self.zeros[rows, :, None]
            matrix[rows] = (levels * self.scales[rows, :, None]).flatten(1)[:, : self.columns]
        return matrix

    def _with_each(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros)


@dataclass(frozen=True, eq=False)
class Stored:
    """A file's quantised matrix is put in our order only as its rows are taken, on their device."""

    format: Format
    rows: range  # of the file's
    columns: int
    read: Callable[[slice, torch.device | None], Quantised]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.columns

    def __getitem__(self, rows: slice) -> "Stored":
        return replace(self, rows=self.rows[rows])

    def to(self, device: torch.device | None) -> Quantised:
        return self.read(slice(self.rows.start, self.rows.stop), device)

    def dequantise(self) -> Tensor:
        return torch.cat([self[rows].to(None).dequantise() for rows in _pieces(*self.shape)])


@dataclass(frozen=True, eq=False)
class Deferred:
    """This matrix is computed when an executor takes it, so that memory holds one at a time."""

    like: Tensor  # on the meta device, for its shape and type
    compute: Callable[[], Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.like.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    def __getitem__(self, rows: slice) -> "Deferred":
        return Deferred(self.like[rows], lambda: self.compute()[rows])


@dataclass(frozen=True, eq=False)
class Widened(Deferred):
    """No format holds this quantised matrix exactly, so it is dequantised."""

    reason: str

    @classmethod
    def of(cls, shape: tuple[int, int], compute: Callable[[], Tensor], reason: str) -> "Widened":
        return cls(torch.empty(shape, dtype=torch.bfloat16, device="meta"), compute, reason)


Coded = Quantised | Stored
Part = Tensor | Coded | Deferred


def as_quantised(part: Part, format: Format, device: torch.device | None = None) -> Coded:
    """Only an update can bring codes of another format, whose weights are then rounded again."""
    if isinstance(part, Coded) and part.format == format:
        return part
    return quantise(as_tensor(part), format, device)


def as_tensor(part: Part, format: Format = BF16) -> Tensor:
    """Returns the values that the part stands for once it is held in the format."""
    if format.is_quantised:
        return as_quantised(part, format).dequantise()
    if isinstance(part, Coded):
        return part.dequantise()
    return part.compute() if isinstance(part, Deferred) else part


def quantise(matrix: Tensor, format: Format, device: torch.device | None = None) -> Quantised:
    """Each group's extremes set its scale, and every weight takes the nearest level.

    The matrix goes to `device`, by default its own, a few rows at a time.
    """
    (rows, columns), device = matrix.shape, device or matrix.device
    codes = torch.empty(rows, format.code_bytes(columns), dtype=torch.uint8, device=device)
    scales = codes.new_empty(rows, format.scales(columns), dtype=torch.float32)
    zeros = []
    for piece in _pieces(rows, columns):
        groups = _groups(matrix[piece].detach().to(device).float(), format)
        encoded = ENCODERS[format.code](groups, format.scale)
        codes[piece], scales[piece] = encoded.codes[:, : codes.shape[1]], encoded.scales
        zeros += [] if encoded.zeros is None else [encoded.zeros]
    return Quantised(format, codes, scales, columns, torch.cat(zeros) if zeros else None)


def _groups(rows: Tensor, format: Format) -> Tensor:
    padding = -rows.shape[1] % format.group
    return functional.pad(rows, (0, padding)).reshape(len(rows), -1, format.group)


def _pieces(rows: int, columns: int) -> list[slice]:
    step = max(1, PIECE_ELEMENTS // columns)
    return [slice(first, first + step) for first in range(0, rows, step)]
