"""A stand-in for a GPU, which runs a kernel's own source on the CPU.

It checks indexing, the schedule and the barriers where there is no card. Races in the memory
system, the rounding of tensor cores and speed show only on a real one.
"""

import contextlib
import ctypes
import functools
import re
import shutil
import struct
import threading
from types import SimpleNamespace

import pytest
import torch

from .building import build

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
needs_emulator = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
EMULATED = pytest.param("emulated", marks=needs_emulator)
KERNELS = [EMULATED, GPU]
SLOW_KERNELS = [pytest.param("emulated", marks=[*EMULATED.marks, pytest.mark.slow]), GPU]


def on_kernels(cases, kernels=KERNELS):
    """Parameters that start with `where`. A case is one value, or a tuple of them."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*k.values, *row, marks=k.marks) for row in rows for k in kernels]


ONE_AT_A_TIME = threading.Lock()
MAIN = """
extern "C" __attribute__((visibility("default")))
void launch_{name}(unsigned blocks, bool cooperative, unsigned threads, unsigned shared_bytes,
                   const Arguments* arguments) {{
  const unsigned cluster = {cluster}, together = cooperative ? blocks : cluster;
  REQUIRE(blocks % cluster == 0);
  gridDim.x = blocks;
  const auto kernel = [](const void* given) {{ {name}(*static_cast<const Arguments*>(given)); }};
  for (unsigned first = 0; first < blocks; first += together) {{
    machine::run(first, together, threads, shared_bytes, kernel, arguments);
  }}
}}
"""


class EmulatedKernel:
    """Built at its first launch, since an engine asks for more kernels than a test runs."""

    def __init__(self, source, name):
        self._source, self._name = source, name

    @functools.cached_property
    def _launch(self):
        text = self._source.path.read_text()
        for attributes, each in re.findall(r"__global__(.*) (\w+)\(const __grid_constant__", text):
            cluster = re.search(r"__cluster_dims__\((.+?), 1, 1\)", attributes)
            text += MAIN.format(name=each, cluster=cluster[1] if cluster else 1)
        return build(text, self._source.headers())[f"launch_{self._name}"]

    def resident_blocks(self, threads, shared=0):
        return 2

    def launch(self, blocks, threads, arguments, shared=0, cooperative=False, **_):
        with ONE_AT_A_TIME:
            self._launch(blocks, cooperative, threads, shared, bytes(arguments))


class EmulatedCard:
    """Launches return when the kernel has ended."""

    device = torch.device("cpu")
    name = "an emulated card"
    multiprocessors = 3
    shared_bytes = 232448
    memory_bandwidth = 1e11
    is_portable = False
    cuda_version = 13, 0
    current = contextlib.nullcontext
    kernel = staticmethod(functools.cache(EmulatedKernel))

    def encode(self, description):
        address, sizes, strides, box_rows = description
        return struct.pack("9q", address, *sizes, *strides, box_rows)

    def compile(self, sources):
        pass

    def graph(self, calls):
        def launch():
            for call in calls:
                call.launch()

        return SimpleNamespace(launch=launch)

    def forked(self):
        return contextlib.nullcontext((None, None))

    def is_idle(self):
        return True

    def synchronize(self):
        pass

    wait_for_current_stream = synchronize

    def mark(self):
        return SimpleNamespace(is_passed=self.is_idle)

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size)

    def host_memory(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    large_host_memory = host_memory

    def free_bytes(self):
        return 8 << 30


class SmallEmulatedCard(EmulatedCard):
    """Like an RTX 4090, it has none of Hopper's instructions and little shared memory."""

    shared_bytes = 101376
    is_portable = True
