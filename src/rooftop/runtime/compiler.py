"""CUDA C++ to machine code with NVRTC, behind a disk cache."""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

INCLUDE = Path(__file__).with_name("include")
# Without contraction a sum rounds as it is written, whatever the code around it.
FLAGS = ("--std=c++17", "--fmad=false", "--generate-line-info")

logger = logging.getLogger("rooftop")


@dataclass(frozen=True)
class Source:
    """A `.cu` file. It may include its neighbours, the runtime's headers and the generated ones."""

    path: Path
    generated: Mapping[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = FLAGS

    def headers(self) -> dict[str, str]:
        files = [*sorted(INCLUDE.glob("*.cuh")), *sorted(self.path.parent.glob("*.cuh"))]
        return {file.name: file.read_text("utf-8") for file in files} | dict(self.generated)


def cache_folder() -> Path:
    if chosen := os.environ.get("ROOFTOP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rooftop"


def cubin(source: Source, architecture: str) -> bytes:
    """Machine code for an architecture such as "sm_90a", compiled only if the cache lacks it."""
    text, headers = source.path.read_text("utf-8"), source.headers()
    flags = (*source.flags, f"--gpu-architecture={architecture}")
    key = json.dumps([text, headers, flags, _compiler_version()], sort_keys=True)
    entry = cache_folder() / f"{source.path.stem}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    if (code := _read_entry(entry)) is None:
        code = _compile(source.path.name, text, headers, flags)
        _write_entry(entry, code)
    return code


def _read_entry(entry: Path) -> bytes | None:
    """An entry is the code's SHA-256 and then the code. A damaged one counts as absent."""
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    digest, code = content[:32], content[32:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write_entry(entry: Path, code: bytes) -> None:
    """Publishes by renaming, so that no other process sees half an entry."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            draft = Path(folder, entry.name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(entry)
    except OSError as error:
        logger.warning(
            "Compiled kernels cannot be kept (%s). Set ROOFTOP_CACHE to a writable folder.", error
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
