"""A quantised matrix, and the two quantisers."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from ...runtime.integers import ceil_div
from ..models.quantisation import BLOCK, Format

PIECE_ELEMENTS = 1 << 22  # widened to float32 at a time
FP8_MAX = 448.0
# The levels of the NormalFloat type (Dettmers et al., QLoRA, 2023).
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclass(frozen=True, eq=False)
class Quantised:
    """A weight is its code's level times its block's scale, in float32, rounded to bf16.

    Every row has scales of its own, so that rows can be sliced and reordered freely.
    """

    format: Format
    codes: torch.Tensor  # uint8: an e4m3 number, or two nf4 codes with the first in the high half
    scales: torch.Tensor  # float32 [rows, blocks of BLOCK[format] columns]; the last may be short
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    def __getitem__(self, rows: slice) -> "Quantised":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])

    def dequantise(self) -> torch.Tensor:
        matrix = self.codes.new_empty(self.shape, dtype=torch.bfloat16)
        for rows in _pieces(*self.shape):
            levels = _blocks(self[rows]._levels(), self.format)
            matrix[rows] = (levels * self.scales[rows, :, None]).flatten(1)[:, : self.columns]
        return matrix

    def _levels(self) -> torch.Tensor:
        if self.format == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float()
        codes = torch.stack([self.codes >> 4, self.codes & 15], -1).flatten(1)
        return self.scales.new_tensor(NF4_LEVELS)[codes.int()]


def quantise(matrix: torch.Tensor, format: Format, device: torch.device | None = None) -> Quantised:
    """Each block's largest weight sets its scale, and every weight takes the nearest level.

    The matrix goes to `device`, by default its own, a few rows at a time.
    """
    (rows, columns), device = matrix.shape, device or matrix.device
    encode, width = (_to_fp8, columns) if format == "fp8" else (_to_nf4, ceil_div(columns, 2))
    codes = torch.empty(rows, width, dtype=torch.uint8, device=device)
    scales = codes.new_empty(rows, ceil_div(columns, BLOCK[format]), dtype=torch.float32)
    for piece in _pieces(rows, columns):
        padded, scales[piece] = encode(_blocks(matrix[piece].detach().to(device).float(), format))
        codes[piece] = padded[:, :width]
    return Quantised(format, codes, scales, columns)


def _to_fp8(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = blocks.abs().amax(-1) * (1 / FP8_MAX)  # GPUs would multiply anyway, and CPUs not
    levels = _divide(blocks, scales).clamp_(-FP8_MAX, FP8_MAX)
    return levels.to(torch.float8_e4m3fn).view(torch.uint8), scales


def _to_nf4(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales, levels = blocks.abs().amax(-1), blocks.new_tensor(NF4_LEVELS)
    codes = torch.bucketize(_divide(blocks, scales), (levels[:-1] + levels[1:]) / 2, out_int32=True)
    return (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8), scales


def _divide(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (blocks / scales.where(scales != 0, 1)[..., None]).flatten(1)


def _blocks(rows: torch.Tensor, format: Format) -> torch.Tensor:
    padding = -rows.shape[1] % BLOCK[format]
    return functional.pad(rows, (0, padding)).reshape(len(rows), -1, BLOCK[format])


def _pieces(rows: int, columns: int) -> list[slice]:
    step = max(1, PIECE_ELEMENTS // columns)
    return [slice(first, first + step) for first in range(0, rows, step)]
