"""bf16 weights in about 12 bits each, losing nothing. unpacking.cuh undoes this in the kernel.

A weight's low byte is kept. Its high byte becomes four bits: the sign, and three that count up from
a base, which is chosen for each row of a strip. A unit of TILE rows and STRIP columns is

    low bytes [2][32 lanes][16]    codes [32 lanes][16]    bases [TILE]    exceptions [4], 16 bits

in the order in which the lanes of a warp hold them. An exception is a weight below its base: ten
bits say which, and four by how many times 8. A unit with more of them than fit is spilled: its
high bytes lie elsewhere as they are, and their number there takes the place of the exceptions.

A quantised unit is its codes, in the order of those low bytes, and then its rows' scales.
pairs.py says how integers and e2m1 codes differ.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...weights.formats import PACKED, Format
from ..config import STRIP, TILE
from .pairs import record_type, reordered

WEIGHTS = TILE * STRIP
EXCEPTIONS = 4
SECTIONS = WEIGHTS, WEIGHTS // 2, TILE, 2 * EXCEPTIONS
UNIT_BYTES = sum(SECTIONS)
assert PACKED.nbytes(TILE, STRIP) == UNIT_BYTES
SPILLED = -(1 << 63)
ROW_ORDER = [0, 1, 3, 2, 4, 5, 7, 6]  # rows 1 apart, and rows 2 apart, lie in different banks
SIGN = 0x80


class Packed(NamedTuple):
    units: Tensor  # bytes [tile, strip, UNIT_BYTES]
    spills: Tensor  # bytes [spilled unit, WEIGHTS]
    exceptions: int


def pack(rows: Tensor, padding: Tensor, first_spill: int) -> Packed:
    """Columns marked as `padding` meet zeros in every product, and come out as any finite value."""
    tiles, strips = len(rows) // TILE, rows.shape[1] // STRIP
    low, high = _by_lane(rows.view(torch.uint8).unflatten(1, (-1, 2)))
    exponents = high & SIGN - 1
    bases = exponents.amax((2, 3), keepdim=True).clamp_(min=7) - 7
    is_below = (exponents < bases).view(tiles, strips, WEIGHTS)
    is_below &= ~_by_lane(padding.expand(TILE, -1)[..., None]).view(strips, WEIGHTS)
    is_below = is_below.view(-1, WEIGHTS)
    steps = exponents - bases  # below the base this wraps, and keeps the low three bits right
    first, second = (steps & 7 | high & SIGN).view(-1, TILE, 4, 4, 2, 4).unbind(4)
    codes = first | (second & 7) << 4 | (second & SIGN).roll(1, -1) >> 4

    counts = is_below.view(torch.int64).sum(1).view(torch.uint8).view(-1, 8).sum(1)
    is_spilled = counts > EXCEPTIONS
    unit, which = (is_below & ~is_spilled[:, None]).nonzero().unbind(1)
    rank = torch.arange(len(unit), device=rows.device) - torch.searchsorted(
        *[unit.contiguous()] * 2
    )
    drops = 32 - (steps.view(-1, WEIGHTS)[unit, which] >> 3)
    records = torch.zeros(len(counts), EXCEPTIONS, dtype=torch.int16, device=rows.device)
    records[unit, rank] = (drops.long() << 10 | which).short()
    spills = high.view(-1, WEIGHTS)[is_spilled]
    numbers = first_spill + torch.arange(len(spills), device=rows.device)
    records.view(torch.int64)[is_spilled, 0] = numbers | SPILLED

    low = low[:, ROW_ORDER].unflatten(3, (2, 16)).movedim(3, 1)
    sections = low, codes[:, ROW_ORDER], bases, records.view(torch.uint8)
    units = torch.cat([section.flatten(1) for section in sections], 1)
    return Packed(units.view(tiles, strips, UNIT_BYTES), spills, int(counts.sum()))


def unpack(units: Tensor, spills: Tensor, padding: Tensor) -> Tensor:
    tiles, strips, _ = units.shape
    low, codes, bases, records = (s.contiguous() for s in units.flatten(0, 1).split(SECTIONS, 1))
    low = low.view(-1, 2, TILE, 4, 16).movedim(1, 3)[:, ROW_ORDER]
    codes = codes.view(-1, TILE, 4, 4, 4)[:, ROW_ORDER]
    second = codes >> 4 & 7 | (codes & 8).roll(-1, -1) << 4
    high = torch.stack([codes & (SIGN | 7), second], 4).flatten(2) + bases[..., None]
    high = high.view(-1, WEIGHTS)

    is_spilled = records.view(torch.int64)[:, 0] < 0
    listed = records.view(torch.int16).long() * ~is_spilled[:, None]
    unit, rank = listed.nonzero().unbind(1)
    high[unit, listed[unit, rank] % WEIGHTS] -= (listed[unit, rank] >> 10 << 3).byte()
    high[is_spilled] = spills[records.view(torch.int64)[is_spilled, 0] - SPILLED]

    pairs = torch.stack([low.reshape(-1, WEIGHTS), high], -1).view(torch.bfloat16)
    rows = pairs.view(tiles, strips, TILE, 4, STRIP // 8, 2).permute(0, 2, 1, 4, 3, 5)
    return rows.reshape(tiles * TILE, -1).masked_fill(padding, 0)


def quantised_units(codes: Tensor, scales: Tensor, strips: int, format: Format) -> Tensor:
    """`codes` are bytes, of one or two weights each."""
    tiles = len(codes) // TILE
    lanes = codes.view(tiles, TILE, strips, STRIP // 8, 4, -1).permute(0, 2, 1, 4, 3, 5)
    ordered = lanes[:, :, ROW_ORDER].reshape(tiles, strips, TILE, 4, -1, 16).movedim(4, 2)
    by_strip = scales.view(tiles, TILE, strips, -1).transpose(1, 2).contiguous()
    sections = reordered(ordered.flatten(2), format.code), by_strip.flatten(2).view(torch.uint8)
    return torch.cat(sections, 2)


def quantised_rows(units: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales again."""
    (tiles, strips, _), code_bytes = units.shape, format.code_bytes(WEIGHTS)
    codes = reordered(units[..., :code_bytes], format.code, back=True)
    ordered = codes.reshape(tiles, strips, -1, TILE, 4, 16).movedim(2, 4)
    lanes = ordered[:, :, ROW_ORDER].reshape(tiles, strips, TILE, 4, STRIP // 8, -1)
    scales = units[..., code_bytes:].contiguous().view(record_type(format))
    rows = lanes.permute(0, 2, 1, 4, 3, 5), scales.view(tiles, strips, TILE, -1).transpose(1, 2)
    return rows[0].reshape(tiles * TILE, -1), rows[1].reshape(tiles * TILE, -1)


def _by_lane(rows: Tensor) -> Tensor:
    """Turns [row, column, n] into [n, unit, row, 4 lanes, 32]. A lane has 2 columns in every 8."""
    split = rows.reshape(len(rows) // TILE, TILE, -1, STRIP // 8, 4, 2, rows.shape[2])
    ordered = split.permute(6, 0, 2, 1, 4, 3, 5).contiguous()
    return ordered.view(rows.shape[2], -1, TILE, 4, STRIP // 4)
