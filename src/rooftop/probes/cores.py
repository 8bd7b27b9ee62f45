"""The CUDA cores. A fused multiply-add counts as two operations."""

import torch

from ..runtime.card import Card
from ..runtime.checks import integer, one_of
from ..runtime.kernel import Kernel
from . import limits
from .harness import rates
from .measurement import Measurement, summarise
from .setup import block_threads, current_card, limited_grid, source, words

UNROLL = 512
OFFSET = -1.9
SOURCE = source("cores")


def _kernel(card: Card, kind: str, chains: int) -> Kernel:
    double = one_of("kind", kind, ("fp32", "fp64")) == "fp64"
    chains = integer("chains", chains, 1, 16)
    return card.kernel(SOURCE.where(DOUBLE=double, CHAINS=chains, UNROLL=UNROLL), "multiply_add")


def fma_rate(
    kind: str = "fp32",
    *,
    chains: int = 8,
    blocks: int | None = None,
    threads: int = 1024,
    shared: int | None = None,
) -> Measurement:
    """Measures the rate of multiply-adds, with `chains` independent chains in each thread.

    By default there is one block for each multiprocessor, so that `threads` is the occupancy.
    If each block is to hold `shared` bytes, there are as many as that allows.
    """
    card, threads, rounds = current_card(), block_threads(threads), 128
    kernel = _kernel(card, kind, chains)
    grid, occupancy = limited_grid(card, kernel, blocks, threads, shared)
    arguments = OFFSET, rounds, words(card, grid, torch.int64), words(card)
    operations = 2 * grid * threads * UNROLL * 3 * rounds
    samples = rates(
        card, operations, lambda: kernel.launch(grid, threads, *arguments, shared=shared or 0)
    )
    limit = limits.operation_rate(card, "fp32" if kind == "fp32" else "fp64 cores")
    parameters = {"chains": chains, "warps": threads // 32, **occupancy}
    return summarise(f"fma {kind}", samples, "FLOP/s", parameters, limit)


def fma_latency(kind: str = "fp32") -> Measurement:
    """Measures the cycles from one multiply-add to the next that needs its result."""
    card, rounds = current_card(), 16
    cycles = words(card, card.multiprocessors, torch.int64)
    for _ in range(2):  # the first launch brings the instructions in
        _kernel(card, kind, 1).launch(len(cycles), 32, OFFSET, rounds, cycles, words(card))
    samples = [count / (rounds * UNROLL) for count in cycles.tolist()]
    return summarise(f"fma {kind} latency", samples, "cycles", {})
