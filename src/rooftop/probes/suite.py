"""The standard set of probes, by group, and the cache of their results."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..runtime.cache import cache_folder, keep
from ..runtime.card import Card, DeviceLike, resolve_device
from ..runtime.checks import one_of
from ..runtime.progress import with_progress
from ..version import __version__
from . import atomics, cores, latency, memory, shared, sync, tensor
from .card import clock_rate, occupancy, start_skew
from .facts import describe_card, driver_version
from .measurement import Measurement
from .roof import Roof
from .setup import MIB, current_card

Probe = Callable[[], Measurement]
KIB = 1024


def _footprints(card: Card, largest: int) -> list[int]:
    """Lists sizes that double, and lie closer where the L1 and the L2 run out."""
    near_l1 = (96 * KIB, 192 * KIB, 384 * KIB)
    near_l2 = (card.l2_bytes * tenths // 10 // MIB * MIB for tenths in (4, 5, 8, 10, 15))
    sizes = {*(16 * KIB << i for i in range(20)), *near_l1, *near_l2}
    return sorted(size for size in sizes if 0 < size <= min(largest, card.free_bytes() // 4))


def _memory(card: Card) -> Iterator[Probe]:
    yield from (partial(memory.bandwidth, kind) for kind in ("read", "write", "copy"))
    yield memory.bulk_bandwidth
    yield from (partial(memory.bandwidth, "triad", width=width) for width in (4, 8, 16))
    yield from (partial(memory.footprint_bandwidth, size) for size in _footprints(card, 1024 * MIB))
    for kind in ("write", "triad"):
        sizes = (
            card.l2_bytes * sixteenths // 16 // MIB * MIB or MIB for sixteenths in (2, 4, 8, 64)
        )
        yield from (partial(memory.footprint_bandwidth, size, kind=kind) for size in sizes)
    yield from (partial(memory.gather_bandwidth, warps=1 << i) for i in range(6))
    yield from (partial(memory.host_bandwidth, kind) for kind in ("to device", "to host"))


def _latency(card: Card) -> Iterator[Probe]:
    def level(name: str, size: int) -> Measurement:
        return replace(latency.global_latency(size // KIB * KIB), name=f"{name} latency")

    yield latency.shared_latency
    yield partial(level, "L1", 16 * KIB)
    yield partial(level, "L2", card.l2_bytes // 8)
    yield partial(level, "far L2", card.l2_bytes * 4 // 5)
    yield partial(level, "DRAM", max(card.l2_bytes * 5, 256 * MIB))
    yield from (partial(latency.global_latency, size) for size in _footprints(card, 512 * MIB))


def _shared(card: Card) -> Iterator[Probe]:
    yield from (partial(shared.shared_bandwidth, width=width) for width in (4, 16))
    yield from (partial(shared.bank_conflicts, stride) for stride in range(1, 65))


def _cores(card: Card) -> Iterator[Probe]:
    for kind in ("fp32", "fp64"):
        yield partial(cores.fma_rate, kind)
        yield partial(cores.fma_latency, kind)
    for chains in (1, 2, 4):
        yield from (partial(cores.fma_rate, chains=chains, threads=128 << i) for i in range(4))


def _tensor(card: Card) -> Iterator[Probe]:
    yield tensor.mma_tile_error
    yield from (partial(tensor.mma_rate, kind) for kind in tensor.MMA_KINDS)
    for size in (64 * KIB, card.l2_bytes // 4 // MIB * MIB or MIB, 512 * MIB):
        yield partial(tensor.mma_from_memory, min(size, card.free_bytes() // 4 // MIB * MIB))
    yield tensor.cublas_rate
    yield from (partial(tensor.wgmma_rate, kind) for kind in tensor.WGMMA_KINDS)


def _atomics(card: Card) -> Iterator[Probe]:
    for kind, most in (("global", 1024 * card.multiprocessors), ("shared", 1024)):
        counts = (1, 4, 32, 1024, 32768)
        for dtype in ("int32", "fp32"):
            probe = partial(atomics.atomic_rate, kind, dtype=dtype)
            yield from (partial(probe, slots=n) for n in counts if n <= most)


def _sync(card: Card) -> Iterator[Probe]:
    yield from (partial(sync.launch_cost, kind) for kind in ("driver", "graph", "python"))
    counts = [n for n in (1, 8, 32, 64) if n < card.multiprocessors] + [card.multiprocessors]
    for loaded in (False, True):
        yield from (partial(sync.grid_barrier, blocks, loaded=loaded) for blocks in counts)


def _card(card: Card) -> Iterator[Probe]:
    yield clock_rate
    yield start_skew
    for threads, size in ((32, 0), (256, 0), (1024, 0), (256, 48 * KIB), (256, card.shared_bytes)):
        yield partial(occupancy, threads, size)


GROUPS = {
    "memory": _memory,
    "latency": _latency,
    "shared": _shared,
    "cores": _cores,
    "tensor": _tensor,
    "atomics": _atomics,
    "sync": _sync,
    "card": _card,
}


def measure(
    groups: str | Iterable[str] | None = None, *, device: DeviceLike = None, refresh: bool = False
) -> Roof:
    """Returns the card's roof. A group is measured if it is not cached for this card and driver.

    groups: some of memory, latency, shared, cores, tensor, atomics, sync and card. Default: all.
    refresh: measure again whatever is cached.
    """
    named = GROUPS if groups is None else [groups] if isinstance(groups, str) else groups
    asked = {one_of("group", group, GROUPS) for group in named}
    wanted = [group for group in GROUPS if group in asked]
    if device is not None and (device := resolve_device(device)).type != "cuda":
        raise ValueError(f"device must be a GPU, not {device}")
    with torch.cuda.device(device) if device is not None else contextlib.nullcontext():
        card = current_card()
        entry, roof = _cache_entry(card), Roof(card={}, groups={})
        with contextlib.suppress(OSError, ValueError):
            roof = Roof.load(entry)
        if missing := [group for group in wanted if refresh or group not in roof.groups]:
            roof = Roof(card=describe_card(card), groups={**roof.groups, **_run(card, missing)})
            keep(entry, roof.to_json().encode())
    return replace(roof, groups={group: roof.groups[group] for group in wanted})


def _run(card: Card, groups: list[str]) -> dict[str, tuple[Measurement, ...]]:
    results: dict[str, tuple[Measurement, ...]] = dict.fromkeys(groups, ())
    probes = [(group, probe) for group in groups for probe in GROUPS[group](card)]
    clock_rate(20_000)  # wakes an idle card
    for group, probe in with_progress(probes, "Probing"):
        results[group] += (probe(),)
    torch.cuda.empty_cache()
    return results


def _cache_entry(card: Card) -> Path:
    """A card that passes for a lesser one has another name, and so a roof of its own."""
    key = f"{card.uuid} {card.name} {card.multiprocessors} {driver_version(card)} {__version__}"
    return cache_folder() / f"roof-{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
