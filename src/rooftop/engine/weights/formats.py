"""The formats that a matrix can be held in, quantised matrices, and the quantiser."""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.integers import ceil_div

PIECE_ELEMENTS = 1 << 22  # widened to float32 at a time
FP8_MAX = 448.0
# The levels of the NormalFloat type (Dettmers et al., QLoRA, 2023).
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


class Code(enum.IntEnum):
    """A code says what a weight's bits mean. The kernels have one unpacker for each."""

    BF16 = 0
    PACKED = enum.auto()  # bf16 in fewer bits, losing nothing
    E4M3 = enum.auto()
    NF4 = enum.auto()  # two to a byte, with the first in the high half


@dataclass(frozen=True, order=True)
class Format:
    """A matrix's size, its dequantised values and the kernels' constants all follow from this."""

    code: Code
    bits: float  # of a code
    group: int  # the columns that share a float32 scale, or 0 if there are no scales
    name: str

    @property
    def is_quantised(self) -> bool:
        return self.group > 0

    def code_bytes(self, weights: int) -> int:
        return math.ceil(weights * self.bits / 8)

    def scales(self, columns: int) -> int:
        return ceil_div(columns, self.group) if self.group else 0

    def nbytes(self, rows: int, columns: int) -> int:
        return self.code_bytes(rows * columns) + 4 * rows * self.scales(columns)


BF16 = Format(Code.BF16, 16, 0, "bf16")
PACKED = Format(Code.PACKED, 12.125, 0, "packed")
FP8 = Format(Code.E4M3, 8, 128, "fp8")
NF4 = Format(Code.NF4, 4, 64, "nf4")
NAMED_FORMATS = {format.name: format for format in (BF16, PACKED, FP8, NF4)}

Formats = Mapping[str, Format]  # by the name of the matrix


@dataclass(frozen=True, eq=False)
class Quantised:
    """A weight is its code's level times its group's scale, in float32, rounded to bf16.

    Every row has scales of its own, so that rows can be sliced and reordered freely.
    """

    format: Format
    codes: Tensor  # uint8 [rows, bytes]
    scales: Tensor  # float32 [rows, groups]; the last group may be short
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    def __getitem__(self, rows: slice) -> "Quantised":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])

    def dequantise(self) -> Tensor:
        matrix = self.codes.new_empty(self.shape, dtype=torch.bfloat16)
        for rows in _pieces(*self.shape):
            levels = _groups(LEVELS[self.format.code](self.codes[rows]), self.format)
            matrix[rows] = (levels * self.scales[rows, :, None]).flatten(1)[:, : self.columns]
        return matrix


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


Part = Tensor | Quantised | Deferred


def as_quantised(part: Part, format: Format, device: torch.device | None = None) -> Quantised:
    return part if isinstance(part, Quantised) else quantise(as_tensor(part), format, device)


def as_tensor(part: Part, format: Format = BF16) -> Tensor:
    """Returns the values that the part stands for once it is held in the format."""
    if isinstance(part, Deferred):
        part = part.compute()
    if isinstance(part, Tensor) and not format.is_quantised:
        return part
    return as_quantised(part, format).dequantise()


def quantise(matrix: Tensor, format: Format, device: torch.device | None = None) -> Quantised:
    """Each group's largest weight sets its scale, and every weight takes the nearest level.

    The matrix goes to `device`, by default its own, a few rows at a time.
    """
    (rows, columns), device = matrix.shape, device or matrix.device
    codes = torch.empty(rows, format.code_bytes(columns), dtype=torch.uint8, device=device)
    scales = codes.new_empty(rows, format.scales(columns), dtype=torch.float32)
    for piece in _pieces(rows, columns):
        groups = _groups(matrix[piece].detach().to(device).float(), format)
        padded, scales[piece] = ENCODERS[format.code](groups)
        codes[piece] = padded[:, : codes.shape[1]]
    return Quantised(format, codes, scales, columns)


def _e4m3_levels(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _nf4_levels(codes: Tensor) -> Tensor:
    levels = torch.tensor(NF4_LEVELS, dtype=torch.float32, device=codes.device)
    return levels[torch.stack([codes >> 4, codes & 15], -1).flatten(1).int()]


def _to_e4m3(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(-1) * (1 / FP8_MAX)  # GPUs would multiply anyway, and CPUs not
    levels = _divide(groups, scales).clamp_(-FP8_MAX, FP8_MAX)
    return levels.to(torch.float8_e4m3fn).view(torch.uint8), scales


def _to_nf4(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales, levels = groups.abs().amax(-1), groups.new_tensor(NF4_LEVELS)
    codes = torch.bucketize(_divide(groups, scales), (levels[:-1] + levels[1:]) / 2, out_int32=True)
    return (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8), scales


LEVELS: dict[Code, Callable[[Tensor], Tensor]] = {Code.E4M3: _e4m3_levels, Code.NF4: _nf4_levels}
ENCODERS = {Code.E4M3: _to_e4m3, Code.NF4: _to_nf4}


def _divide(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales.where(scales != 0, 1)[..., None]).flatten(1)


def _groups(rows: Tensor, format: Format) -> Tensor:
    padding = -rows.shape[1] % format.group
    return functional.pad(rows, (0, padding)).reshape(len(rows), -1, format.group)


def _pieces(rows: int, columns: int) -> list[slice]:
    step = max(1, PIECE_ELEMENTS // columns)
    return [slice(first, first + step) for first in range(0, rows, step)]
