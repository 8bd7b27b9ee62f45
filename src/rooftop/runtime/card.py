"""One GPU: its facts, a stream of our own on it, and kernels launched through the driver."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .compiler import Source, cubin


def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _call(function: str, *arguments: object) -> Any:
    status, *values = getattr(_driver(), function)(*arguments)
    if int(status):
        raise RuntimeError(f"{function} failed with {status.name}")
    return values[0] if values else None


class Card:
    def __init__(self, device: torch.device) -> None:
        facts = torch.cuda.get_device_properties(device)
        self.device = device
        self.name: str = facts.name
        self.multiprocessors: int = facts.multi_processor_count
        self.shared_bytes: int = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.architecture = f"sm_{facts.major}{facts.minor}" + "a" * (facts.major >= 9)
        self._stream = torch.cuda.Stream(device)

    def attribute(self, name: str) -> int:
        """One of the driver's CU_DEVICE_ATTRIBUTE_ values."""
        which = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", which, _call("cuDeviceGet", self.device.index)))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Sends this thread's work to our stream, where nobody else's waits behind it."""
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            self._stream.query()  # the first runtime call in a thread binds the context
            yield

    def is_idle(self) -> bool:
        return self._stream.query()

    def synchronize(self) -> None:
        self._stream.synchronize()

    def host_memory(self, size: int) -> torch.Tensor:
        """Zeroed bytes that kernels can read and write at the same address."""
        return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def free_bytes(self) -> int:
        spare = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + spare

    def load(self, source: Source, name: str, threads: int, shared_bytes: int) -> "Kernel":
        with self.current():
            return Kernel(cubin(source, self.architecture), name, threads, shared_bytes)


class Kernel:
    """A loaded kernel that takes one structure by value."""

    def __init__(self, code: bytes, name: str, threads: int, shared_bytes: int) -> None:
        module = _call("cuModuleLoadData", code)
        weakref.finalize(self, _driver().cuModuleUnload, module).atexit = False
        self._function = _call("cuModuleGetFunction", module, name.encode())
        self._threads, self._shared_bytes = threads, shared_bytes
        limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", self._function, limit, shared_bytes)

    def launch_cooperative(self, blocks: int, arguments: ctypes.Structure) -> None:
        """On the current stream. All blocks are resident at once, or the driver refuses."""
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
        _call(
            "cuLaunchCooperativeKernel",
            self._function,
            *(blocks, 1, 1),
            *(self._threads, 1, 1),
            self._shared_bytes,
            torch.cuda.current_stream().cuda_stream,
            ctypes.addressof(pointers),
        )
