"""Which tiles a grouped GEMM runs with: a pure function of its shape and the GPU."""

import functools
from typing import Literal, NamedTuple

import torch

FEW_ROWS = 12  # a group's mean; then nearly every group fits one tile of 16
SOME_ROWS = 96


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int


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
    facts = torch.cuda.get_device_properties(device)
    return Gpu((facts.major, facts.minor), facts.multi_processor_count)


def plan(shape: Shape, gpu: Gpu) -> Tiles:
    if not shape.vectorised:
        # Each element needs an address of its own, or float32 a register: small tiles.
        return Tiles(64, 64, 16, warps=8, stages=2)

    groups_in_use = min(shape.rows, shape.groups)
    if shape.kind != "transposed" and shape.rows <= FEW_ROWS * groups_in_use:
        # The time is that of reading the weights, so every multiprocessor must take part.
        is_enough = groups_in_use * shape.columns >= 64 * gpu.multiprocessors
        return Tiles(16, 64 if is_enough else 32, 128, warps=4, stages=4)
    if shape.rows <= SOME_ROWS * groups_in_use:
        return Tiles(64, 128, 64, warps=8, stages=4)
    if gpu.capability[0] == 9 and shape.kind != "activation_backward":
        return Tiles(128, 256, 64, warps=8, stages=4)
    if shape.kind == "transposed":  # every step has new addresses, which take registers
        return Tiles(128, 128, 32, warps=8, stages=5)
    # Fits 99 KB of shared memory, and leaves registers for the backward's long epilogue.
    return Tiles(128, 128, 64, warps=8, stages=3)


def most_row_tiles(rows: int, groups: int, height: int) -> int:
    """However the rows fall into groups, which the host does not know."""
    return (rows + min(rows, groups) * (height - 1)) // height
