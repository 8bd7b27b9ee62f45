"""A stand-in for a GPU, which runs the kernel's own source on the CPU.

It checks indexing, the schedule and the barriers where there is no card. Races in the memory
system, the rounding of tensor cores and speed show only on a real one.
"""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

HERE = Path(__file__).parent
ONE_AT_A_TIME = threading.Lock()
MAIN = """
extern "C" __attribute__((visibility("default")))
void launch(unsigned blocks, unsigned threads, unsigned shared_bytes, const Arguments* arguments) {{
  machine::launch(blocks, threads, shared_bytes, [=] {{ {name}(*arguments); }});
}}
"""
FLAGS = (
    "-std=c++20 -O2 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -fvisibility=hidden "
    "-U_FORTIFY_SOURCE -w"
)


@functools.cache
def build(text, headers):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (*headers, ("main.cpp", text)):
            if not (HERE / name).exists():
                Path(folder, name).write_text(content)
        command = ["g++", *FLAGS.split(), f"-I{HERE}", "-I.", "main.cpp", "-o", "kernel.so"]
        subprocess.run(command, cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")


class EmulatedKernel:
    def __init__(self, source, name):
        text = source.path.read_text() + MAIN.format(name=name)
        self._library = build(text, tuple(source.headers().items()))

    def launch(self, blocks, threads, arguments, shared, cooperative):
        with ONE_AT_A_TIME:
            self._library.launch(blocks, threads, shared, ctypes.byref(arguments))


class EmulatedCard:
    """Launches return when the kernel has ended."""

    device = torch.device("cpu")
    name = "an emulated card"
    multiprocessors = 3
    shared_bytes = 232448
    current = contextlib.nullcontext
    kernel = EmulatedKernel

    def is_idle(self):
        return True

    def synchronize(self):
        pass

    def host_memory(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def free_bytes(self):
        return 8 << 30
