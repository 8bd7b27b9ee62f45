"""Atomic adds, from one contended slot to many."""

import torch

from ..runtime.checks import integer, one_of
from .harness import rates
from .measurement import Measurement, summarise
from .setup import block_threads, current_card, grid_blocks, memory_size, source, words

UNROLL = 8
AMOUNT = 3  # adding 1 has an instruction of its own
EXACT_FLOATS = 1 << 24
SOURCE, FLOAT_SOURCE = (
    source("atomics").where(UNROLL=UNROLL, FLOAT=flag) for flag in (False, True)
)


def atomic_rate(
    kind: str = "global",
    *,
    dtype: str = "int32",
    slots: int = 1,
    stride: int = 1,
    blocks: int | None = None,
    threads: int = 1024,
) -> Measurement:
    """Measures the rate of "int32" or "fp32" adds in "global" or "shared" memory.

    They go to `slots` words, which are `stride` words apart.
    """
    card, is_shared = current_card(), one_of("kind", kind, ("global", "shared")) == "shared"
    is_float = one_of("dtype", dtype, ("int32", "fp32")) == "fp32"
    threads, grid = block_threads(threads), grid_blocks(card, blocks)
    slots = integer("slots", slots, 1, threads if is_shared else grid * threads)
    size, name = 4 * slots * integer("stride", stride, 1), "4 * slots * stride"
    integer(name, size, 4, card.shared_bytes if is_shared else 2**32)
    count = memory_size(card, size, 0, 4, name=name) // 4
    counters = words(card, count, torch.float32 if is_float else torch.int32)
    kernel = card.kernel(FLOAT_SOURCE if is_float else SOURCE, f"add_{kind}")
    rounds = 128 if is_shared and not is_float else 4  # a shared float takes a loop of swaps
    adds, amount = grid * threads * UNROLL * rounds, 1.0 if is_float else AMOUNT

    def run() -> None:
        arguments = counters, slots, stride, amount, rounds
        kernel.launch(grid, threads, *arguments, shared=size if is_shared else 0)

    run()
    is_exact = not is_float or counters.max() < EXACT_FLOATS
    if is_exact and (counters.double().sum().item() - amount * adds) % 2**32:
        raise RuntimeError(f"{card.name} lost some atomic adds in {kind} memory")
    name = f"{kind} fp32 atomics" if is_float else f"{kind} atomics"
    return summarise(name, rates(card, adds, run), "OP/s", {"slots": slots})
