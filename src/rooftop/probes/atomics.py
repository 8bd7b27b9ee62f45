"""Atomic adds, from one contended slot to many."""

from ..runtime.checks import integer, one_of
from .harness import rates
from .measurement import Measurement, summarise
from .setup import block_threads, current_card, grid_blocks, memory_size, source, words

UNROLL = 8
AMOUNT = 3  # adding 1 has an instruction of its own
SOURCE = source("atomics").where(UNROLL=UNROLL)


def atomic_rate(
    kind: str = "global",
    *,
    slots: int = 1,
    stride: int = 1,
    blocks: int | None = None,
    threads: int = 1024,
) -> Measurement:
    """Measures the rate of 32-bit adds in "global" or "shared" memory.

    They go to `slots` words, which are `stride` words apart.
    """
    card, is_shared = current_card(), one_of("kind", kind, ("global", "shared")) == "shared"
    threads, grid = block_threads(threads), grid_blocks(card, blocks)
    slots = integer("slots", slots, 1, threads if is_shared else grid * threads)
    size, name = 4 * slots * integer("stride", stride, 1), "4 * slots * stride"
    integer(name, size, 4, card.shared_bytes if is_shared else 2**32)
    counters = words(card, memory_size(card, size, 0, 4, name=name) // 4)
    kernel, rounds = card.kernel(SOURCE, f"add_{kind}"), 128 if is_shared else 4
    adds = grid * threads * UNROLL * rounds

    def run() -> None:
        arguments = counters, slots, stride, AMOUNT, rounds
        kernel.launch(grid, threads, *arguments, shared=size if is_shared else 0)

    run()
    if (int(counters.sum()) - AMOUNT * adds) % 2**32:
        raise RuntimeError(f"{card.name} lost some atomic adds in {kind} memory")
    return summarise(f"{kind} atomics", rates(card, adds, run), "OP/s", {"slots": slots})
