"""How much memory the PyTorch executor can have, and how much of it is not for the KV pool."""

import ctypes
import os
import re
import sys
from pathlib import Path

import torch

from ..capacity import Budget
from ..executor import SCORED_ROWS
from ..program import Program

SYSTEM = Path("/")
# A container's limit, and the line of memory.stat that counts what it cannot reclaim.
CGROUPS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def budget_of(program: Program, chunk: int, device: torch.device, dtype: torch.dtype) -> Budget:
    weights = program.parameters() * dtype.itemsize
    return Budget(
        free_bytes(device),
        token_bytes(program, dtype),
        lambda capacity: weights + scratch_bytes(program, chunk, capacity.context),
        state_bytes(program) * len(program.model.recurrent_layers),
    )


def token_bytes(program: Program, dtype: torch.dtype) -> list[int]:
    return [cache.mixer.kv_bytes // 2 * dtype.itemsize for cache in program.caches]


def state_bytes(program: Program) -> int:
    return mixer.state_bytes if (mixer := program.model.recurrence) else 0


def scratch_bytes(program: Program, chunk: int, context: int) -> int:
    """Estimates a step's logits, and one layer's scores and widened KV for the longest sequence."""
    mixers = [cache.mixer for cache in program.caches]
    attention = max(
        min(context, (m.window or context) + chunk) * (8 * chunk * m.heads + 5 * m.kv_bytes)
        for m in mixers
    )
    return attention + 8 * SCORED_ROWS * program.model.vocabulary


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[2]
    if not (info := SYSTEM / "proc/meminfo").exists():  # macOS keeps no such figure
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    free = 1024 * _figure(info, "MemAvailable:")
    for folder, (limit, used) in CGROUPS.items():
        group = SYSTEM / "sys/fs/cgroup" / folder
        if (group / limit).exists() and (most := (group / limit).read_text().strip()).isdecimal():
            free = min(free, int(most) - _figure(group / "memory.stat", used))
    return free


def _figure(file: Path, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", file.read_text(), re.M)
    return int(found[1]) if found else 0
