"""Checked calls into the CUDA driver, which is imported only when it is first needed."""

import ctypes
import functools
import importlib.util
from typing import Any

NO_BINDINGS = "Rooftop's kernels need the package cuda-bindings, and run on Linux only"
LIBRARY = "libcuda.so.1"
RELAXED_CAPTURE = 2  # of CUstreamCaptureMode


@functools.cache
def has_bindings() -> bool:
    return all(map(importlib.util.find_spec, ("cuda", "cuda.bindings")))


@functools.cache
def api() -> Any:
    if not has_bindings():
        raise RuntimeError(NO_BINDINGS)
    from cuda.bindings import driver

    return driver


def call(function: str, *arguments: object) -> Any:
    status, *values = getattr(api(), function)(*arguments)
    if int(status):
        raise RuntimeError(f"{function} failed with {status.name}")
    return values[0] if values else None


@functools.cache
def library() -> ctypes.PyDLL:
    """Its calls keep the GIL, so a busy thread cannot come between each two of them."""
    return ctypes.PyDLL(LIBRARY)


def call_directly(symbol: str, *arguments: object) -> None:
    """This is for short calls that the bindings' versions spell differently, or get wrong."""
    if status := getattr(library(), symbol)(*arguments):
        raise RuntimeError(f"{symbol} failed with {api().CUresult(status).name}")


def destroy(symbol: str, handle: int | None) -> None:
    """A finaliser may call this at any time: it neither fails a graph's capture nor raises."""
    mode = ctypes.byref(ctypes.c_int(RELAXED_CAPTURE))
    library().cuThreadExchangeStreamCaptureMode(mode)
    getattr(ctypes.CDLL(LIBRARY), symbol)(ctypes.c_void_p(handle))  # it may wait for the card
    library().cuThreadExchangeStreamCaptureMode(mode)


@functools.cache
def primary_context(device: int) -> Any:
    """Returns the context that PyTorch uses. A thread has none until it first needs one."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))
