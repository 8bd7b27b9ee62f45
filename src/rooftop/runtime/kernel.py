"""A compiled kernel on one card."""

import ctypes
import weakref

import torch

from . import driver

Argument = torch.Tensor | int | float | ctypes.Structure | None


class Kernel:
    def __init__(self, code: bytes, name: str, device: int, shared_limit: int) -> None:
        self._device = device
        self._context = driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", device))
        with torch.cuda.device(device):
            self._bind()
            module = driver.call("cuModuleLoadData", code)
            weakref.finalize(self, driver.api().cuModuleUnload, module).atexit = False
            self._function = driver.call("cuModuleGetFunction", module, name.encode())
            attributes = driver.api().CUfunction_attribute
            static = attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            room = shared_limit - driver.call("cuFuncGetAttribute", static, self._function)
            dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", self._function, dynamic, room)

    def launch(
        self,
        blocks: int,
        threads: int,
        *arguments: Argument,
        shared: int = 0,
        cooperative: bool = False,
    ) -> None:
        """On the current stream of the kernel's card, which must be the current card.

        An int fills a parameter of any integer type, and a float one of float32. A cooperative
        launch has all its blocks resident at once, or the driver refuses it.
        """
        self._bind()
        values = [_as_c(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        common = self._function, blocks, 1, 1, threads, 1, 1, shared, stream
        if cooperative:
            driver.call("cuLaunchCooperativeKernel", *common, ctypes.addressof(pointers))
        else:
            driver.call("cuLaunchKernel", *common, ctypes.addressof(pointers), 0)

    def resident_blocks(self, threads: int, shared: int = 0) -> int:
        """On each multiprocessor."""
        self._bind()
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return int(driver.call(query, self._function, threads, shared))

    def _bind(self) -> None:
        """A thread has no context until it first needs one."""
        driver.call("cuCtxSetCurrent", self._context)


def _as_c(argument: Argument) -> ctypes.c_int64 | ctypes.c_float | ctypes.Structure:
    if isinstance(argument, torch.Tensor):
        return ctypes.c_int64(argument.data_ptr())
    if isinstance(argument, ctypes.Structure):
        return argument
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_int64(argument or 0)  # the driver takes as many low bytes as it needs
