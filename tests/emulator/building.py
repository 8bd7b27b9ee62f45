"""A kernel's source as a shared library. Builds take most of the tests' time, so they are kept."""

import ctypes
import fcntl
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

from rooftop.runtime.cache import cache_folder

HERE = Path(__file__).parent
FLAGS = "-std=c++20 -fPIC -pipe -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE -w"
COMPILER = ["g++", *FLAGS.split()]
FOR_KERNELS = [*COMPILER, "-O1", "-fno-exceptions", "-fvisibility=hidden"]
FOR_MACHINE = [*COMPILER, "-O3", "-fno-semantic-interposition"]
FOLDER = cache_folder() / "emulator"


@functools.cache
def _toolchain():
    version = subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout
    files = sorted(file for file in HERE.rglob("*") if file.suffix in (".h", ".cuh", ".cpp"))
    return version, FOR_KERNELS, FOR_MACHINE, [file.read_bytes() for file in files]


def _made(name, key, make):
    """By one of the processes that want it."""
    folder = FOLDER / hashlib.sha256(repr((_toolchain(), key)).encode()).hexdigest()[:32]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / name).exists():
            make(folder / "draft")
            (folder / "draft").rename(folder / name)
    return folder / name


def _machine():
    """One unit, so that the scheduler is inlined into the instructions."""

    def make(target):
        parts = "-include", "machine.cpp", "-include", "ptx.cpp", "hopper.cpp"
        subprocess.run([*FOR_MACHINE, "-I.", "-shared", *parts, "-o", target], cwd=HERE, check=True)

    return _made("machine.so", "library", make)


def _precompiled_header():
    def make(target):
        subprocess.run([*FOR_KERNELS, "-xc++-header", HERE / "machine.h", "-o", target], check=True)

    return _made("machine.h.gch", "header", make).with_suffix("")


def build(text, headers):
    def make(target):
        with tempfile.TemporaryDirectory() as folder:
            for name, content in (*headers.items(), ("main.cpp", text)):
                if not (HERE / name).exists():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_text(content)
            includes = "-include", _precompiled_header(), f"-I{HERE}", "-I."
            # The machine brings the standard libraries, which are slow to link.
            inputs = "main.cpp", "-nostdlib", _machine(), "-lgcc"
            command = [*FOR_KERNELS, *includes, "-shared", *inputs, "-o", target]
            subprocess.run(command, cwd=folder, check=True)

    return ctypes.CDLL(_made("kernel.so", (text, headers, str(_machine())), make))
