"""What it costs to launch a kernel, and to synchronise a grid within one."""

import torch

from ..runtime.checks import integer, one_of
from .harness import captured, harness_of
from .measurement import Measurement, summarise
from .setup import MIB, TIMEOUT_NS, current_card, memory_size, noise, source, words

LAUNCHES = 200
UNROLL, ROUNDS, SAMPLES = 4, 200, 9
STREAMING_THREADS = 768
SOURCE = source("barrier").where(UNROLL=UNROLL)
EXPIRED = 33  # the word of the kernel's counters


def launch_cost(kind: str = "driver") -> Measurement:
    """Measures the seconds for each of many empty kernels in a row.

    "driver": the card's pace when they are already queued. "graph": the same in a CUDA graph.
    "python": the pace at which a Python loop can launch them.
    """
    harness = harness_of(current_card())
    kind = one_of("kind", kind, ("driver", "graph", "python"))

    def run() -> None:
        for _ in range(LAUNCHES):
            harness.empty()

    sample = harness.sample_wall if kind == "python" else harness.sample
    (taken,) = sample([captured(run) if kind == "graph" else run], False, None)
    return summarise(f"launch by {kind}", [s / LAUNCHES for s in taken.seconds], "s", {})


def grid_barrier(blocks: int | None = None, *, loaded: bool = False) -> Measurement:
    """Times a barrier among `blocks` blocks in seconds, by default one for each multiprocessor.

    If `loaded`, every multiprocessor reads memory at full speed meanwhile.
    """
    card, threads = current_card(), 32 + STREAMING_THREADS * bool(loaded)
    kernel = card.kernel(SOURCE, "barriers")
    members = card.multiprocessors if blocks is None else integer("blocks", blocks, 1)
    if members > (resident := card.multiprocessors * kernel.resident_blocks(threads)):
        raise ValueError(
            f"blocks={members} would never all arrive: only {resident} can be resident"
        )
    tile = 16 * UNROLL * STREAMING_THREADS
    grid = max(members, card.multiprocessors) if loaded else members
    size = memory_size(card, None, 1024 * MIB, tile * grid) if loaded else 0
    counters, times = words(card, 64), words(card, 1 + SAMPLES, torch.int64)
    timing = ROUNDS, len(times), times, TIMEOUT_NS
    traffic = noise(card, size), size // tile, words(card)
    kernel.launch(grid, threads, counters, members, *timing, *traffic, cooperative=True)
    if counters[EXPIRED]:
        raise TimeoutError("a grid barrier did not complete within 10 s")
    samples = [nanoseconds / ROUNDS / 1e9 for nanoseconds in times.diff().tolist()]
    name = "grid barrier under load" if loaded else "grid barrier"
    return summarise(name, samples, "s", {"blocks": members})
