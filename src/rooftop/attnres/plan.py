"""The shape of each launch: pure functions of sizes and the card."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ..runtime.compiler import Source
from ..runtime.integers import ceil_div

CUDA = Path(__file__).with_name("cuda")
FORWARD, BACKWARD = Source(CUDA / "forward.cu"), Source(CUDA / "backward.cu")
FORWARD_SPLIT = Source(CUDA / "forward_split.cu")

DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # in the kernels' order
MOST_HIDDEN, MOST_BLOCKS = 16384, 64
MOST_TOKENS = 2**31 - 1  # a block for each
LARGEST_GROUP = 12  # larger ones gain little, and take longer to compile
FORWARD_SPARE, BACKWARD_SPARE = 16, 32  # registers for addresses, counters and running sums
SCORES_BYTES, BARRIERS_BYTES = 96 * 8, 2 * 8
LARGEST_CLUSTER = 8
FEWEST_SPLIT_SOURCES = 3  # with fewer there is little work to set against the exchange

remembered = functools.lru_cache(maxsize=1024)


class Problem(NamedTuple):
    hidden: int
    sources: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    aligned: bool  # whether every row is made of whole 16-byte runs
    keeps_scores: bool = False


class Tiling(NamedTuple):
    """`elements` and `group` fix the order of every sum, so they ignore tokens and alignment."""

    elements: int  # of each row, for each thread
    group: int  # sources in registers at once
    resident: int  # blocks on a multiprocessor


@dataclass(frozen=True)
class Launch:
    source: Source
    threads: int
    shared: int
    resident: int
    width: int  # the hidden size, padded to whole warps
    split: int = 1  # blocks for each token


@remembered
def forward(problem: Problem, idle: int = 0, tiling: Tiling | None = None) -> Launch:
    """Plans a forward launch. With clusters, `idle` multiprocessors are there for each token."""
    tiling = tiling or choose_tiling(problem, FORWARD_SPARE)
    warps = _warps(problem, tiling.elements)
    shared, width = _tables_bytes(warps), 32 * warps * tiling.elements
    # Up to four warps have a scheduler each already.
    splits = range(min(idle, LARGEST_CLUSTER), 1, -1) if warps > 4 else ()
    split = next((n for n in splits if warps % n == 0), 1)
    if split == 1 or problem.sources < FEWEST_SPLIT_SOURCES:
        source = FORWARD.where(**_constants(problem, tiling))
        return Launch(source, 32 * warps, shared, tiling.resident, width)
    constants = _constants(problem, tiling) | {"SPLIT": split}
    source = FORWARD_SPLIT.where(**constants)
    return Launch(source, 32 * warps // split, shared + BARRIERS_BYTES, 1, width, split)


@remembered
def backward(
    problem: Problem, normed: bool, shared_limit: int, tiling: Tiling | None = None
) -> Launch:
    """The weights' gradients are summed in shared memory if they fit, and else through L2."""
    tiling = tiling or choose_tiling(problem, BACKWARD_SPARE)
    warps = _warps(problem, tiling.elements)
    width = 32 * warps * tiling.elements
    shared, sums = _tables_bytes(warps) + SCORES_BYTES, 4 * width * (1 + normed)
    on_chip = shared + sums <= shared_limit
    shared += sums * on_chip
    source = BACKWARD.where(**_constants(problem, tiling), SUMS_ON_CHIP=on_chip)
    resident = max(min(tiling.resident, shared_limit // (shared + 1024)), 1)
    return Launch(source, 32 * warps, shared, resident, width)


def choose_tiling(problem: Problem, spare: int, elements: int | None = None) -> Tiling:
    """Chooses as many sources as a block's registers hold, and then as many blocks as fit."""
    elements = elements or (8 if problem.hidden <= 256 else 16 if problem.hidden <= 8192 else 32)
    warps, row = _warps(problem, elements), elements * problem.dtype.itemsize // 4

    def largest_group(beside: int) -> int:
        return max(min((_registers(warps) - BACKWARD_SPARE - beside) // row, LARGEST_GROUP), 1)

    # Beside the sources: the delta or d_out, and in float32 first the query and then the mix.
    group, beside = problem.sources, row + elements
    if group > largest_group(beside):
        beside += elements  # from one group to the next, both at once
        group = largest_group(beside)
    needed = spare + beside + group * row
    resident = next((n for n in range(16, 1, -1) if _registers(n * warps) >= needed), 1)
    return Tiling(elements, group, resident)


def _registers(warps: int) -> int:
    """Returns the registers that each thread can have.

    A multiprocessor's four schedulers have 512 a lane, and 12 warps each.
    """
    each = ceil_div(warps, 4)
    return min(512 // each // 8 * 8, 255) if each <= 12 else 0


def _warps(problem: Problem, elements: int) -> int:
    return ceil_div(problem.hidden, 32 * elements)


def _tables_bytes(warps: int) -> int:
    return 2 * warps * 32 * 4


def _constants(problem: Problem, tiling: Tiling) -> dict[str, int]:
    warps = _warps(problem, tiling.elements)
    return {
        "DTYPE": DTYPES.index(problem.dtype),
        "WEIGHT_DTYPE": DTYPES.index(problem.weight_dtype),
        "WARPS": warps,
        "SPLIT": 1,
        "RUNS": tiling.elements * problem.dtype.itemsize // 16,
        "RAGGED": problem.hidden < 32 * warps * tiling.elements,
        "ALIGNED": problem.aligned,
        "KEEPS_SCORES": problem.keeps_scores,
        "GROUP": tiling.group,
        "ALL": tiling.group == problem.sources,
        "RESIDENT": tiling.resident,
    }
