"""Shared memory's bandwidth and its banks."""

import functools

import torch

from ..runtime.card import Card
from ..runtime.checks import integer, one_of
from . import limits
from .harness import Work, rates
from .measurement import Measurement, summarise
from .setup import block_threads, current_card, grid_blocks, source, words

UNROLL = 16
SOURCE = source("shared")


def _reads(
    card: Card, width: int, stride: int, blocks: int, threads: int, rounds: int
) -> tuple[Work, torch.Tensor]:
    """A launch does `rounds` and then twice as many; each block leaves the difference in cycles."""
    width = one_of("width", width, (4, 8, 16))
    stride = integer("stride", stride, 1, (card.shared_bytes - UNROLL * 128) // (32 * width))
    kernel = card.kernel(SOURCE.where(WIDTH=width, UNROLL=UNROLL), "read_shared")
    cycles, shared = words(card, blocks, torch.int64), 32 * stride * width + UNROLL * 128
    arguments = blocks, block_threads(threads), stride, rounds, cycles, words(card)
    return functools.partial(kernel.launch, *arguments, shared=shared), cycles


def shared_bandwidth(
    *, width: int = 16, stride: int = 1, blocks: int | None = None, threads: int = 1024
) -> Measurement:
    """Measures shared reads of `width` bytes a lane, with lanes `stride` such accesses apart."""
    card, rounds = current_card(), 256
    grid = grid_blocks(card, blocks)
    run, _ = _reads(card, width, stride, grid, threads, rounds)
    samples = rates(card, grid * threads * width * UNROLL * 3 * rounds, run)
    parameters = {"width": width, "stride": stride}
    return summarise("shared read", samples, "B/s", parameters, limits.shared_bandwidth(card))


def bank_conflicts(stride: int, *, width: int = 4, threads: int = 1024) -> Measurement:
    """Measures the cycles for which one warp's read keeps shared memory busy.

    Its lanes are `stride` apart.
    """
    card, rounds = current_card(), 32
    run, cycles = _reads(card, width, stride, card.multiprocessors, threads, rounds)
    run()
    reads = threads // 32 * UNROLL * rounds
    samples = [count / reads for count in cycles.tolist()]
    return summarise("bank conflicts", samples, "cycles", {"stride": stride})
