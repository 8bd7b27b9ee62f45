"""Measure what a card can really do, and how far a kernel is from that.

Every function runs on the current CUDA device: choose another with `torch.cuda.device`.
"""

from pathlib import Path

from ..runtime.compiler import INCLUDE
from .atomics import atomic_rate
from .card import block_stamps, clock_rate, occupancy
from .cores import fma_latency, fma_rate
from .latency import global_latency, shared_latency
from .measurement import Measurement, TimingWarning
from .memory import bandwidth, bulk_bandwidth, footprint_bandwidth, gather_bandwidth, host_bandwidth
from .roof import Roof
from .shared import bank_conflicts, shared_bandwidth
from .suite import measure
from .sync import grid_barrier, launch_cost
from .tensor import cublas_rate, mma_from_memory, mma_rate, mma_tile_error, wgmma_rate
from .timing import Timing, time

__all__ = [
    "Measurement",
    "Roof",
    "Timing",
    "TimingWarning",
    "atomic_rate",
    "bandwidth",
    "bank_conflicts",
    "block_stamps",
    "bulk_bandwidth",
    "clock_rate",
    "cublas_rate",
    "fma_latency",
    "fma_rate",
    "footprint_bandwidth",
    "gather_bandwidth",
    "global_latency",
    "grid_barrier",
    "host_bandwidth",
    "include_folder",
    "launch_cost",
    "measure",
    "mma_from_memory",
    "mma_rate",
    "mma_tile_error",
    "occupancy",
    "shared_bandwidth",
    "shared_latency",
    "time",
    "wgmma_rate",
]


def include_folder() -> Path:
    """Returns the folder for a compiler's -I, so that a kernel can include <rooftop/stamps.cuh>."""
    return INCLUDE
