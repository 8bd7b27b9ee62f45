"""What the bits of a quantised weight mean, and how weights are rounded to them."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

FP8_MAX = 448.0
# The levels of the NormalFloat type (Dettmers et al., QLoRA, 2023).
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
E2M1_LEVELS = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # and then the same with a sign
# The kernels hold a float32 scale of e2m1 codes in 16 bits: zero, or from here up to there.
LEAST_E2M1_SCALE, MOST_E2M1_SCALE = 2.0**-61, 4 - 2.0**-6


class Code(enum.IntEnum):
    """A code says what a weight's bits mean. The kernels have one unpacker for each."""

    BF16 = 0
    PACKED = enum.auto()  # bf16 in fewer bits, losing nothing
    E4M3 = enum.auto()
    NF4 = enum.auto()  # two to a byte, with the first in the high half
    E2M1 = enum.auto()  # this and the next have the first in the low half
    UINT4 = enum.auto()  # integers count from their group's zero
    UINT8 = enum.auto()


class Scale(enum.IntEnum):
    """Every scale of a matrix is exact in this type. Fewer bits take fewer instructions."""

    FLOAT32 = 0  # which leaves no room for a zero, so integers count from their middle
    BFLOAT16 = enum.auto()
    FLOAT16 = enum.auto()

    @property
    def dtype(self) -> torch.dtype:
        return (torch.float32, torch.bfloat16, torch.float16)[self]


class Encoded(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None


def split_nibbles(codes: Tensor) -> Tensor:
    """Gives each half of a byte its own, with the low one first."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def _nf4_levels(codes: Tensor) -> Tensor:
    levels = torch.tensor(NF4_LEVELS, dtype=torch.float32, device=codes.device)
    return levels[torch.stack([codes >> 4, codes & 15], -1).flatten(1).int()]


def _e2m1_levels(codes: Tensor) -> Tensor:
    levels = torch.tensor(E2M1_LEVELS, dtype=torch.float32, device=codes.device)
    return torch.cat([levels, -levels])[split_nibbles(codes).int()]


# The encoders multiply by reciprocals of constants, since GPUs would anyway, and CPUs not.


def _to_e4m3(groups: Tensor, _: Scale) -> Encoded:
    scales = groups.abs().amax(-1) * (1 / FP8_MAX)
    levels = _divide(groups, scales).clamp_(-FP8_MAX, FP8_MAX)
    return Encoded(levels.to(torch.float8_e4m3fn).view(torch.uint8), scales)


def _to_nf4(groups: Tensor, _: Scale) -> Encoded:
    scales = groups.abs().amax(-1)
    codes = _nearest(_divide(groups, scales), NF4_LEVELS)
    return Encoded(codes[:, ::2] << 4 | codes[:, 1::2], scales)


def _to_e2m1(groups: Tensor, scale: Scale) -> Encoded:
    scales = groups.abs().amax(-1) * (1 / E2M1_LEVELS[-1])
    if scale is Scale.FLOAT32:  # NVFP4's are e4m3 numbers times a factor, here one for each row
        of_rows = scales.amax(1, keepdim=True) * (1 / FP8_MAX)
        steps = (scales / of_rows.where(of_rows != 0, 1)).clamp_(max=FP8_MAX)
        scales = steps.to(torch.float8_e4m3fn).float() * of_rows
        scales = scales.masked_fill_(scales < LEAST_E2M1_SCALE, 0)
        if (scales > MOST_E2M1_SCALE).any():
            raise ValueError(
                f"nvfp4 holds weights below {MOST_E2M1_SCALE * E2M1_LEVELS[-1]:.3g}, "
                f"and a matrix has one of {groups.abs().max():.3g}"
            )
    else:  # MXFP4's are the next power of two
        powers = (scales.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
        scales = powers.where(scales.isfinite(), scales)
    levels = _divide(groups, scales)
    signs = (levels < 0).to(torch.uint8) << 3
    return Encoded(join_nibbles(_nearest(levels.abs(), E2M1_LEVELS) | signs), scales)


def _to_uint4(groups: Tensor, scale: Scale) -> Encoded:
    encoded = _to_integers(groups, scale, 15)
    return encoded._replace(codes=join_nibbles(encoded.codes))


def _to_integers(groups: Tensor, scale: Scale, top: int = 255) -> Encoded:
    if scale is Scale.FLOAT32:
        scales = groups.abs().amax(-1) * (1 / (top // 2))
        zeros = torch.full_like(scales, top // 2 + 1)
    else:
        low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
        scales = ((high - low) * (1 / top)).to(scale.dtype).float()
        zeros = _divide(-low[..., None], scales).round_().nan_to_num_().clamp_(0, top)
    steps = _divide(groups, scales).round_().nan_to_num_().view_as(groups)
    codes = (steps + zeros[..., None]).clamp_(0, top).flatten(1)
    return Encoded(codes.to(torch.uint8), scales, zeros.to(torch.uint8))


def _divide(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales.where(scales != 0, 1)[..., None]).flatten(1)


def _nearest(values: Tensor, rising_levels: tuple[float, ...]) -> Tensor:
    levels = values.new_tensor(rising_levels)
    return torch.bucketize(values, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8)


LEVELS: dict[Code, Callable[[Tensor], Tensor]] = {
    Code.E4M3: lambda codes: codes.view(torch.float8_e4m3fn).float(),
    Code.NF4: _nf4_levels,
    Code.E2M1: _e2m1_levels,
    Code.UINT4: lambda codes: split_nibbles(codes).float(),
    Code.UINT8: lambda codes: codes.float(),
}
ENCODERS: dict[Code, Callable[[Tensor, Scale], Encoded]] = {
    Code.E4M3: _to_e4m3,
    Code.NF4: _to_nf4,
    Code.E2M1: _to_e2m1,
    Code.UINT4: _to_uint4,
    Code.UINT8: _to_integers,
}
