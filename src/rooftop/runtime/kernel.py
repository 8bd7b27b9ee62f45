"""A compiled kernel on one card."""

import ctypes
import functools
import struct
import weakref

import torch

from . import driver

Argument = torch.Tensor | int | float | ctypes.Structure | bytes | None


class Kernel:
    def __init__(self, code: bytes, name: str, device: int, shared_limit: int) -> None:
        self._name, self._device = name, device
        self._context = driver.primary_context(device)
        with torch.cuda.device(device):
            self._bind()
            module = driver.call("cuModuleLoadData", code)
            weakref.finalize(self, driver.destroy, "cuModuleUnload", int(module)).atexit = False
            self._function = driver.call("cuModuleGetFunction", module, name.encode())
            attributes = driver.api().CUfunction_attribute
            static = attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            room = shared_limit - driver.call("cuFuncGetAttribute", static, self._function)
            dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", self._function, dynamic, room)

    @property
    def handle(self) -> int:
        return int(self._function)

    def launch(
        self,
        blocks: int,
        threads: int,
        *arguments: Argument,
        shared: int = 0,
        cooperative: bool = False,
        early: bool = False,
        stream: int | None = None,
    ) -> None:
        """Queues the kernel on `stream` or the current one. Its card must be the current card.

        An int fills a parameter of any integer type, and a float one of float32. A cooperative
        launch has all its blocks resident at once, or the driver refuses it. An early one
        (from sm_90 on) may start before the one before has ended, and must `await_previous`.
        """
        values: ctypes.c_char_p | ctypes.Array[ctypes.c_char_p]
        if len(arguments) == 1:
            values = ctypes.c_char_p(_as_bytes(arguments[0]))
        else:
            values = (ctypes.c_char_p * len(arguments))(*map(_as_bytes, arguments))
        if stream is None:
            stream = torch._C._cuda_getCurrentRawStream(self._device)
        common = self._function, blocks, 1, 1, threads, 1, 1, shared, stream
        api = driver.api()  # called directly, since small operators are bound by this function
        api.cuCtxSetCurrent(self._context)
        if cooperative:
            (status,) = api.cuLaunchCooperativeKernel(*common, ctypes.addressof(values))
        elif early:
            config = _early_launch(blocks, threads, shared, stream)
            (status,) = api.cuLaunchKernelEx(config, self._function, ctypes.addressof(values), 0)
        else:
            (status,) = api.cuLaunchKernel(*common, ctypes.addressof(values), 0)
        if status:
            raise RuntimeError(f"the launch of {self._name} failed with {status.name}")

    def resident_blocks(self, threads: int, shared: int = 0) -> int:
        """Returns how many blocks each multiprocessor holds at once."""
        self._bind()
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return int(driver.call(query, self._function, threads, shared))

    def _bind(self) -> None:
        driver.call("cuCtxSetCurrent", self._context)


@functools.lru_cache(1024)
def _early_launch(blocks: int, threads: int, shared: int, stream: int) -> object:
    api = driver.api()
    attribute = api.CUlaunchAttribute()
    attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, api.CUstream(stream)
    config.attrs, config.numAttrs = [attribute], 1
    return config


def _as_bytes(argument: Argument) -> bytes:
    if type(argument) is bytes:
        return argument
    if isinstance(argument, ctypes.Structure):
        return bytes(argument)
    if isinstance(argument, float):
        return struct.pack("f", argument)
    value = argument.data_ptr() if isinstance(argument, torch.Tensor) else int(argument or 0)
    return (value % 2**64).to_bytes(8, "little")  # the driver takes as many low bytes as it needs
