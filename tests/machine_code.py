"""Reading a cubin with the tools that Triton's wheel ships."""

import functools
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

needs_compiler = pytest.mark.skipif(
    not all(importlib.util.find_spec(name) for name in ("cuda", "triton")),
    reason="needs PyTorch's CUDA build, which brings NVRTC and cuobjdump",
)


@functools.cache
def _dump(cubin, *flags):
    triton = Path(importlib.util.find_spec("triton").origin).parent
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton / "backends/nvidia/bin/cuobjdump", *flags, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def opcodes(cubin, kernel):
    """In order, with their modifiers."""
    return re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", _dump(cubin, "-sass", "-fun", kernel))


def instructions(cubin, kernel):
    """In order, with their operands and without their predicates."""
    return re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z].*?) ?;", _dump(cubin, "-sass", "-fun", kernel))


def kernel_names(cubin):
    """Without the disassembler, which takes longer to start than a small kernel to compile."""
    return re.findall(r"Function (\w+):\s+REG:[1-9]", _dump(cubin, "-res-usage"))


def stack_bytes(cubin):
    return max(map(int, re.findall(r"STACK:(\d+)", _dump(cubin, "-res-usage"))))


def static_shared_bytes(cubin):
    return max(map(int, re.findall(r"SHARED:(\d+)", _dump(cubin, "-res-usage"))))


def ptx_of(cubin):
    """The line information brings it along."""
    return re.search(rb"\0\.version [\0\s!-~]*", cubin)[0].decode()


def undefined_registers(cubin):
    """Those that a kernel's PTX reads and never writes, as when the compiler drops a zero."""
    target = re.compile(r"[\s{]*(?:@!?%?\w+\s+)?[a-z][\w.:]*\s+(\{[^}]*\}|[%\w|]+)")
    registers, undefined = re.compile(r"%(?:r|rd|rs|f|fd|p)\d+").findall, set()
    _, *kernels = ptx_of(cubin).split(".entry ")
    for kernel in kernels:
        statements = re.split(r"[;\0]", kernel)
        written = (found[1] for found in map(target.match, statements) if found)
        undefined |= set(registers(" ".join(statements))) - set(registers(" ".join(written)))
    return undefined
