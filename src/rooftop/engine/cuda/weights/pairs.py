"""Integers and e2m1 codes as pairs.cuh reads them: bits in its order, and a record for each group.

    Codes      Scale     Record
    integers   bf16      64 * scale in its high half, and -zero / 64 in its low half
    integers   fp16      64 * scale in float32, with the zero in its low byte
    integers   float32   64 * scale
    e2m1       bf16      the scale
    e2m1       float32   2^126 * scale in bf16, with a nudge in place of its sign and of bit 13

A record of zeros stands for weights that are zero, so padding needs no care.
"""

import functools

import torch
from torch import Tensor

from ...weights.codes import Code, Scale
from ...weights.formats import Format, Quantised

CODES = Code.E2M1, Code.UINT4, Code.UINT8
NUDGE = 3 / 8  # of a unit in the last place of bf16
NUDGES, DOWNWARDS = 1 << 13, -(1 << 15)

# A lane's word has four pairs of codes. These are the places of the bits of each first code, from
# the lowest on. Those of the second are 16 further round.
PLACES = {
    Code.UINT4: [(0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)],
    Code.E2M1: [(6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3)],
}


def record_type(format: Format) -> torch.dtype:
    if format.code not in CODES:
        return torch.float32
    return torch.int16 if format.scale_bytes == 2 else torch.int32


def records_of(rows: Quantised) -> Tensor:
    format, scales, zeros = rows.format, rows.scales, rows.zeros
    if format.code not in CODES:
        return scales
    if zeros is None:
        return _nudged(scales) if format.scale is Scale.FLOAT32 else _bf16_bits(scales)
    records = (scales * 64).view(torch.int32)
    if format.scale is Scale.BFLOAT16:
        return records & -0x10000 | _bf16_bits(zeros * (-1 / 64)).int() & 0xFFFF
    return records & -0x2000 | zeros if format.scale is Scale.FLOAT16 else records


def reordered(lanes: Tensor, code: Code, back: bool = False) -> Tensor:
    """Moves the bits of each four bytes to their `PLACES`, or back."""
    if code not in PLACES:
        return lanes
    halves = lanes.contiguous().view(torch.int16).int() & 0xFFFF
    tables = _tables(code, back).to(lanes.device)
    return (tables[0, halves[..., ::2]] | tables[1, halves[..., 1::2]]).view(torch.uint8)


@functools.cache
def _tables(code: Code, back: bool) -> Tensor:
    """Returns what each half of a word adds to the reordered word."""
    places = [(bit + by) % 32 for pair in PLACES[code] for by in (0, 16) for bit in pair]
    places = [places.index(bit) for bit in range(32)] if back else places
    bits = torch.arange(1 << 16, device="cpu")[:, None] >> torch.arange(16, device="cpu") & 1
    return (bits << bits.new_tensor(places).view(2, 1, 16)).sum(2).int()


def _nudged(scales: Tensor) -> Tensor:
    """Finds 16 bits that give all the weights of a float32 scale.

    A level is 1 or 1.5 times a power of two, so only two roundings matter: that of the scale, and
    that of 1.5 times it. Among the scales that round alike, the second changes only at the rounded
    scale itself, or a third of its last place away. So a NUDGE up, down or neither serves.
    """
    rounded, wanted = scales.bfloat16().float(), (1.5 * scales).bfloat16()
    nudge = (rounded.view(torch.int32) & 0x7F800000).view(torch.float32) * (NUDGE / 128)
    up, down = (
        (nudged.bfloat16() == rounded) & ((1.5 * nudged).bfloat16() == wanted)
        for nudged in (rounded + nudge, rounded - nudge)
    )
    records = _bf16_bits(rounded * 2.0**126) & ~NUDGES
    records |= (up | down).short() * NUDGES | (down & ~up).short() * DOWNWARDS
    return records.masked_fill_(scales == 0, 0).masked_fill_(scales.isnan(), 0x7FFF)


def _bf16_bits(values: Tensor) -> Tensor:
    return values.bfloat16().view(torch.int16)
