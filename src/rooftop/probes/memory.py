"""Memory bandwidth. Each figure counts the bytes read and the bytes written."""

import itertools
import math
from functools import partial

import torch

from ..runtime.card import HOPPER
from ..runtime.checks import integer, one_of
from ..runtime.compiler import Source
from ..runtime.kernel import Argument
from .harness import rates
from .measurement import Measurement, summarise, unsupported
from .setup import (
    MIB,
    TIMEOUT_NS,
    block_threads,
    checked_indices,
    current_card,
    generator,
    grid_blocks,
    limited_grid,
    memory_size,
    noise,
    placements,
    source,
    words,
)

LARGE = 4096 * MIB  # so that a launch's start and end are a small part of it
ARRAYS = {"read": 1, "write": 1, "copy": 2, "triad": 3}
SWEEPS = {"read": "passes", "write": "writes", "triad": "triads"}  # their kernels
UNROLL = 4
PLACEMENTS = 9
STREAM, BULK = source("stream"), source("bulk")
FOOTPRINT = source("footprint").where(UNROLL=UNROLL)
TRIAD_SCALE = 0.5


def _in_flight(kind: str) -> int:
    return UNROLL if kind == "read" else 1


def stream_source(kind: str, width: int) -> Source:
    return STREAM.where(KIND=list(ARRAYS).index(kind), WIDTH=width, UNROLL=_in_flight(kind))


def bandwidth(
    kind: str = "read",
    *,
    size: int | None = None,
    width: int = 16,
    blocks: int | None = None,
    threads: int = 256,
) -> Measurement:
    """Measures one pass of read, write, copy or triad over arrays of `size` bytes.

    An access takes `width` bytes. By default there are as many blocks as it takes for none to loop.
    """
    card, arrays = current_card(), ARRAYS[one_of("kind", kind, ARRAYS)]
    width, threads = one_of("width", width, (4, 8, 16)), block_threads(threads)
    size = memory_size(card, size, LARGE, width, arrays)
    tiles = -(-size // (width * threads * _in_flight(kind)))
    grid = tiles if blocks is None else integer("blocks", blocks, 1, 2**31 - 1)
    kernel, sink = card.kernel(stream_source(kind, width), "stream"), words(card)
    data = noise(card, arrays * size).chunk(arrays)
    out, a, b = data[0], data[-1], data[len(data) // 2]

    def run() -> None:
        kernel.launch(grid, threads, out, a, b, size // width, TRIAD_SCALE, sink)

    samples = rates(card, arrays * size, run, cold=True)
    if kind in ("copy", "triad"):
        for part in (slice(MIB), slice(-MIB, None)):
            expected = a[part] + TRIAD_SCALE * b[part] if kind == "triad" else a[part]
            if not torch.equal(out[part], expected):
                raise RuntimeError(f"{card.name} gave a wrong result in the {kind} probe")
    # Writes that fit the L2 need not reach memory in time.
    limit = card.memory_bandwidth if size >= 8 * card.l2_bytes else None
    return summarise(kind, samples, "B/s", {"width": width, "size": size}, limit)


def footprint_bandwidth(
    size: int, *, kind: str = "read", blocks: int | None = None, threads: int = 1024
) -> Measurement:
    """Measures repeated reads, writes or triads of `size` bytes by every block.

    As the footprint grows, reads come from L1, L2 or memory. The others never use the L1. A triad
    has three arrays, of as many whole tiles as fit.
    """
    card, tile = current_card(), 16 * block_threads(threads)
    arrays = ARRAYS[one_of("kind", kind, SWEEPS)]
    size, grid = memory_size(card, size, 0, tile), grid_blocks(card, blocks)
    per_round = grid * tile * UNROLL * arrays
    rounds = -(-max(2 * size, 16 * MIB * min(grid, card.multiprocessors)) // per_round)
    tiles = integer("size", size, arrays * tile) // (arrays * tile)
    stride = next(n for n in itertools.count(grid) if math.gcd(n, tiles) == 1) % tiles
    kernel, samples = card.kernel(FOOTPRINT, SWEEPS[kind]), []
    last = words(card) if kind == "read" else TRIAD_SCALE
    for data in placements(card, size, PLACEMENTS):
        values = data.view(torch.float32).normal_(generator=generator(card))
        run = partial(kernel.launch, grid, threads, data, tiles, stride, rounds, last)
        samples += rates(card, rounds * per_round, run)
        if kind == "triad":
            out, a, b = values.view(-1, tile // 4)[: 3 * tiles : tiles]
            if not torch.equal(out, a + TRIAD_SCALE * b):
                raise RuntimeError(f"{card.name} gave a wrong result in the repeated triad")
    return summarise(f"repeated {kind}", samples, "B/s", {"size": size})


def gather_bandwidth(
    *,
    warps: int = 32,
    width: int = 32,
    size: int | None = None,
    blocks: int | None = None,
    shared: int | None = None,
    indices: torch.Tensor | None = None,
) -> Measurement:
    """Measures reads of records of `width` bytes: random ones, or those of `indices` once each.

    By default there is one block for each multiprocessor, so that `warps` is the occupancy.
    If each block is to hold `shared` bytes, there are as many as that allows.
    """
    card, width = current_card(), one_of("width", width, (16, 32, 64, 128, 256, 512))
    threads, size = 32 * integer("warps", warps, 1, 32), memory_size(card, size, LARGE // 4, width)
    records = integer("size / width", size // width, 1, 2**32 - 1)
    kernel = card.kernel(FOOTPRINT, "gather" if indices is None else "gather_listed")
    grid, occupancy = limited_grid(card, kernel, blocks, threads, shared)
    parameters, rounds = {"warps": warps, "width": width, **occupancy}, 128
    if indices is None:
        read = grid * threads * 16 * UNROLL * rounds
        choice: tuple[Argument, ...] = records, width // 16, rounds
        limit = card.memory_bandwidth if size >= 8 * card.l2_bytes else None
    else:  # which may repeat, and so come from a cache
        listed = checked_indices("indices", indices, records).to(card.device, torch.int32)
        read, choice, limit = len(listed) * width, (listed, len(listed), width // 16), None
        parameters["indices"] = len(listed)
    arguments = noise(card, size), *choice, words(card)
    run = partial(kernel.launch, grid, threads, *arguments, shared=shared or 0)
    return summarise("gather", rates(card, read, run, cold=True), "B/s", parameters, limit)


def bulk_bandwidth(
    *, size: int | None = None, width: int = 16384, depth: int = 3, blocks: int | None = None
) -> Measurement:
    """Measures reads by the bulk copy engine (TMA).

    Each block has `depth` copies of `width` bytes in flight.
    """
    card = current_card()
    width, depth = integer("width", width, 16, multiple=16), integer("depth", depth, 1)
    shared = integer("depth * (width + 8)", depth * (width + 8), 1, card.shared_bytes)
    size, grid = memory_size(card, size, LARGE, width), grid_blocks(card, blocks)
    parameters = {"width": width, "depth": depth}
    if card.capability < HOPPER or card.is_forced_portable:
        return unsupported("bulk read", "B/s", parameters)
    kernel, data, expired = card.kernel(BULK, "bulk_read"), noise(card, size), words(card)
    arguments = data, size // width, width, depth, TIMEOUT_NS, expired
    samples = rates(
        card, size, lambda: kernel.launch(grid, 1, *arguments, shared=shared), cold=True
    )
    if expired.item():
        raise TimeoutError("the bulk copies did not finish within 10 s")
    return summarise("bulk read", samples, "B/s", parameters, card.memory_bandwidth)


def host_bandwidth(kind: str = "to device", *, size: int | None = None) -> Measurement:
    """Measures a copy of `size` bytes (up to 4 GiB) "to device" or "to host".

    The host's memory is pinned.
    """
    card, kind = current_card(), one_of("kind", kind, ("to device", "to host"))
    size = integer("size", memory_size(card, size, 128 * MIB, 4), 4, LARGE)
    data = noise(card, size)
    host = card.host_memory(size).view(data.dtype).copy_(data)
    target, origin = (data, host) if kind == "to device" else (host, data)
    samples = rates(card, size, lambda: target.copy_(origin, non_blocking=True))
    return summarise(kind, samples, "B/s", {"size": size})
