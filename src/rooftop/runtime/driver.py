"""Checked calls into the CUDA driver, which is imported only when it is first needed."""

import functools
from typing import Any


@functools.cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def call(function: str, *arguments: object) -> Any:
    status, *values = getattr(api(), function)(*arguments)
    if int(status):
        raise RuntimeError(f"{function} failed with {status.name}")
    return values[0] if values else None


@functools.cache
def primary_context(device: int) -> Any:
    """The one that PyTorch uses. A thread has none until it first needs one."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))
