"""The card itself: its clock, and how it places blocks."""

import torch

from ..runtime.checks import integer
from . import limits
from .measurement import Measurement, summarise
from .setup import block_threads, current_card, grid_blocks, source, words

SOURCE = source("card")
SAMPLES = 7


def clock_rate(microseconds: int = 2000) -> Measurement:
    """Measures the multiprocessor's real clock, from the cycles that pass during a timed spin."""
    card, duration = current_card(), 1000 * integer("microseconds", microseconds, 1, 10**6)
    counts = words(card, 2 * SAMPLES, torch.int64).view(SAMPLES, 2)
    for row in counts:
        card.kernel(SOURCE, "spin").launch(1, 1, duration, row)
    samples = [1e9 * cycles / nanoseconds for nanoseconds, cycles in counts.tolist()]
    return summarise("clock", samples, "Hz", {}, limits.clock(card))


def block_stamps(
    *, blocks: int | None = None, threads: int = 128, shared: int = 0, microseconds: int = 20
) -> torch.Tensor:
    """Records when each block of a spinning kernel starts and ends.

    The result is seconds [2, blocks], on the CPU.
    """
    card, threads = current_card(), block_threads(threads)
    grid, shared = grid_blocks(card, blocks), integer("shared", shared, 0, card.shared_bytes)
    duration = 1000 * integer("microseconds", microseconds, 0, 10_000)
    table = words(card, 2 * grid, torch.int64).view(2, grid)
    card.kernel(SOURCE, "stamped").launch(grid, threads, duration, table, shared=shared)
    return (table - table.min()).cpu().double() / 1e9


def start_skew() -> Measurement:
    """Measures the time from the first block's start to the last one's.

    There is one block for each multiprocessor.
    """
    samples = [block_stamps()[0].max().item() for _ in range(SAMPLES)]
    return summarise("block start skew", samples, "s", {})


def occupancy(threads: int = 256, shared: int = 0) -> Measurement:
    """Counts the blocks that each multiprocessor really holds at once.

    The limit is the driver's answer.
    """
    card, threads = current_card(), block_threads(threads)
    shared = integer("shared", shared, 0, card.shared_bytes)
    expected = card.kernel(SOURCE, "stamped").resident_blocks(threads, shared)
    blocks = (expected + 1) * card.all_multiprocessors
    starts, ends = block_stamps(blocks=blocks, threads=threads, shared=shared, microseconds=200)
    resident = int((starts < ends.min()).sum()) / card.all_multiprocessors
    parameters = {"threads": threads, "shared": shared}
    return summarise("occupancy", [resident], "blocks", parameters, expected)
