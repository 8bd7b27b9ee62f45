"""Which tiles a grouped GEMM runs with: a pure function of its shape and the GPU."""

import enum
import functools
from typing import Literal, NamedTuple

import torch

from ..runtime.card import shared_card
from ..runtime.integers import ceil_div

FEW_ROWS = 12  # a group's mean; then nearly every group fits one tile of 16
SOME_ROWS = 96
WIDE = 8192  # columns of a product, from which a copy of its gathered rows pays


class Gpu(NamedTuple):
    is_portable: bool
    multiprocessors: int
    shared_bytes: int


class Shape(NamedTuple):
    kind: Literal["forward", "activation_backward", "transposed"]
    rows: int  # of all groups together
    groups: int
    columns: int  # of the product, gate and up together
    vectorised: bool  # 16-bit operands that can be read 16 bytes at a time


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    card = shared_card(device.index)
    return Gpu(card.is_portable, card.multiprocessors, card.shared_bytes)


def plan(shape: Shape, gpu: Gpu) -> Tiles:
    tiles = _preferred(shape, gpu)
    stage_bytes = (tiles.m + tiles.n) * tiles.k * (2 if shape.vectorised else 4)
    fitting = gpu.shared_bytes // stage_bytes
    return tiles if tiles.stages <= fitting else tiles._replace(stages=fitting)


def _preferred(shape: Shape, gpu: Gpu) -> Tiles:
    if not shape.vectorised:
        # Each element needs an address of its own, or float32 a register: small tiles.
        return Tiles(64, 64, 16, warps=8, stages=2)

    groups_in_use = min(shape.rows, shape.groups)
    if shape.kind != "transposed" and shape.rows <= FEW_ROWS * groups_in_use:
        # The time is that of reading the weights, so nearly every multiprocessor must take part.
        share = groups_in_use * shape.columns / gpu.multiprocessors
        if share >= 120 and not gpu.is_portable:
            return Tiles(16, 128, 128, warps=4, stages=4)
        return Tiles(16, 64 if share >= 60 else 32, 128, warps=4, stages=4)
    if shape.rows <= SOME_ROWS * groups_in_use:
        return Tiles(64, 128, 64, warps=8, stages=4)
    if not gpu.is_portable:
        return Tiles(128, 256, 64, warps=8, stages=4)
    if shape.kind == "transposed":  # every step has new addresses, which take registers
        return Tiles(128, 128, 32, warps=8, stages=5)
    return Tiles(128, 128, 64, warps=8, stages=3)


def most_row_tiles(rows: int, groups: int, height: int) -> int:
    """Bounds the row tiles however the rows fall into groups, which the host does not know."""
    return (rows + min(rows, groups) * (height - 1)) // height


class Operand(enum.IntEnum):
    NEITHER = 0
    A = 1
    B = 2


def shared_operand(gathered: Operand, height: int, width: int, is_mean: bool) -> Operand:
    """Chooses what two blocks of the Hopper kernel load together, given a group's result size.

    They need tiles side by side, or one above the other. Where the count is odd, one of them idles
    or they share nothing, which the rest must make up for. A mean height is odd half the time.
    """
    down, across = ceil_div(height, 128), ceil_div(width, 256)
    gain = {
        Operand.NEITHER: 0.0,
        Operand.A: 0.08 - across % 2 / across,
        Operand.B: 0.15 - (0.5 if is_mean else down % 2) / down,
    }
    return max((o for o in gain if o is Operand.NEITHER or o is not gathered), key=gain.__getitem__)
