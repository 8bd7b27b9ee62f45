"""CUDA C++ to machine code with NVRTC, behind a disk cache."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import driver
from .cache import remembered

INCLUDE = Path(__file__).with_name("include")
INCLUDED = re.compile(r'^#include ([<"])(.+?)[>"]', re.MULTILINE)
# Without contraction a sum rounds as it is written, whatever the code around it.
FLAGS = ("--std=c++17", "--fmad=false", "-default-device", "--generate-line-info")

Constant = int | tuple[int, ...]


@dataclass(frozen=True)
class Source:
    """A source is a `.cu` file, with the constants that it is compiled for.

    `#include "a/b.cuh"` is a path from `root`, which is the file's own folder unless it is given.
    `#include <b.cuh>` is one of the runtime's headers, or <constants.cuh>.
    """

    path: Path
    constants: tuple[tuple[str, Constant], ...] = ()
    flags: tuple[str, ...] = FLAGS
    root: Path | None = None

    def __hash__(self) -> int:
        return hash(self.constants)  # every launch looks a source up, and a path is slow to hash

    def where(self, **constants: Constant) -> "Source":
        """Returns a copy in which each name is a `constexpr int`, or an array of them."""
        return replace(self, constants=tuple(constants.items()))

    def headers(self) -> dict[str, str]:
        """Returns the text of every header that the file reaches, by its name in `#include`."""
        found = {"constants.cuh": "#pragma once\n" + "".join(map(_define, self.constants))}
        unread = [self.path.read_text("utf-8")]
        while unread:
            for bracket, name in INCLUDED.findall(unread.pop()):
                file = (INCLUDE if bracket == "<" else self.root or self.path.parent) / name
                if name not in found and file.is_file():  # the compiler reports any that is missing
                    found[name] = file.read_text("utf-8")
                    unread.append(found[name])
        return found


def _define(constant: tuple[str, Constant]) -> str:
    name, value = constant
    if isinstance(value, tuple):
        return f"__device__ constexpr int {name}[] = {{{', '.join(str(int(v)) for v in value)}}};\n"
    return f"constexpr int {name} = {int(value)};\n"


def cubin(source: Source, architecture: str) -> bytes:
    """Returns machine code for an architecture such as "sm_90a", from the cache if it can."""
    text, headers = source.path.read_text("utf-8"), source.headers()
    flags = (*source.flags, f"--gpu-architecture={_target(architecture)}")
    key = json.dumps([text, headers, flags, _compiler_version()], sort_keys=True)
    return remembered(
        source.path.stem, key, lambda: _compile(source.path.name, text, headers, flags)
    )


def _target(architecture: str) -> str:
    """A card that is newer than the compiler gets earlier code of the same major version."""
    wanted = int(architecture.removeprefix("sm_").removesuffix("a"))
    usable = [n for n in _known_architectures() if n // 10 == wanted // 10 and n <= wanted]
    if not usable:
        major, minor = _compiler_version()
        raise RuntimeError(
            f"NVRTC {major}.{minor} cannot compile for {architecture}: "
            "install a build of PyTorch whose CUDA supports this card"
        )
    return architecture if wanted in usable else f"sm_{max(usable)}"


def _nvrtc() -> Any:
    if not driver.has_bindings():
        raise RuntimeError(driver.NO_BINDINGS)
    from cuda.bindings import nvrtc

    return nvrtc


def _checked(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if int(status):
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return values


def _compiler_version() -> list[int]:
    return _checked(_nvrtc().nvrtcVersion())


def _known_architectures() -> list[int]:
    return list(*_checked(_nvrtc().nvrtcGetSupportedArchs()))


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
