"""CUDA C++ to machine code with NVRTC, behind a disk cache."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cache import remembered

INCLUDE = Path(__file__).with_name("include")
# Without contraction a sum rounds as it is written, whatever the code around it.
FLAGS = ("--std=c++17", "--fmad=false", "-default-device", "--generate-line-info")


@dataclass(frozen=True)
class Source:
    """A `.cu` file. It may include its neighbours, the runtime's headers and <constants.cuh>."""

    path: Path
    constants: tuple[tuple[str, int], ...] = ()
    flags: tuple[str, ...] = FLAGS

    def __hash__(self) -> int:
        return hash(self.constants)  # every launch looks a source up, and a path is slow to hash

    def where(self, **constants: int) -> "Source":
        """Specialised: each name becomes a `constexpr int`."""
        return Source(self.path, tuple(constants.items()), self.flags)

    def headers(self) -> dict[str, str]:
        files = {file.relative_to(INCLUDE).as_posix(): file for file in INCLUDE.rglob("*.cuh")}
        files |= {file.name: file for file in self.path.parent.glob("*.cuh")}
        lines = [f"constexpr int {name} = {int(value)};\n" for name, value in self.constants]
        written = {name: file.read_text("utf-8") for name, file in sorted(files.items())}
        return written | {"constants.cuh": "#pragma once\n" + "".join(lines)}


def cubin(source: Source, architecture: str) -> bytes:
    """Machine code for an architecture such as "sm_90a", compiled only if the cache lacks it."""
    text, headers = source.path.read_text("utf-8"), source.headers()
    flags = (*source.flags, f"--gpu-architecture={architecture}")
    key = json.dumps([text, headers, flags, _compiler_version()], sort_keys=True)
    return remembered(
        source.path.stem, key, lambda: _compile(source.path.name, text, headers, flags)
    )


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise RuntimeError(
            "compiling a kernel needs the package cuda-bindings, which comes with "
            "PyTorch's CUDA build"
        ) from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if int(status):
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return values


def _compiler_version() -> list[int]:
    return _checked(_nvrtc().nvrtcVersion())


def _compile(name: str, text: str, headers: Mapping[str, str], flags: tuple[str, ...]) -> bytes:
    nvrtc = _nvrtc()
    bodies, names = [h.encode() for h in headers.values()], [h.encode() for h in headers]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), len(names), bodies, names)
    )
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(nvrtc.nvrtcDestroyProgram, program)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        if int(status):
            log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{name} does not compile:\n{log[:-1].decode(errors='replace')}")
        code = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
