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
FLAGS = (
    "-std=c++20 -O1 -fPIC -pipe -ffp-contract=off -fno-strict-aliasing -fvisibility=hidden "
    "-U_FORTIFY_SOURCE -w"
)
COMPILER = ["g++", *FLAGS.split()]
FOLDER = cache_folder() / "emulator"


@functools.cache
def _toolchain():
    version = subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout
    files = sorted(file for file in HERE.rglob("*") if file.suffix in (".h", ".cuh"))
    return version, COMPILER, [file.read_bytes() for file in files]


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


def _precompiled_machine():
    def make(target):
        subprocess.run([*COMPILER, "-xc++-header", HERE / "machine.h", "-o", target], check=True)

    return _made("machine.h.gch", None, make).with_suffix("")


def build(text, headers):
    def make(target):
        with tempfile.TemporaryDirectory() as folder:
            for name, content in (*headers.items(), ("main.cpp", text)):
                if not (HERE / name).exists():
                    Path(folder, name).write_text(content)
            includes = "-include", _precompiled_machine(), f"-I{HERE}", "-I."
            command = [*COMPILER, *includes, "-shared", "main.cpp", "-o", target]
            subprocess.run(command, cwd=folder, check=True)

    return ctypes.CDLL(_made("kernel.so", (text, headers), make))
