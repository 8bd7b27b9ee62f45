"""Launches that are made ready once, and then queued together by one call."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_uint8, c_uint64, c_void_p
from itertools import pairwise
from typing import NamedTuple

import torch

from . import driver
from .kernel import Kernel

PROGRAMMATIC_EDGE = (1, 0, 1, 0, 0, 0, 0, 0)  # CUgraphEdgeData: from that port, and of that type


class Call(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    arguments: bytes  # the kernel's one parameter
    shared: int = 0

    def launch(self) -> None:
        self.kernel.launch(self.blocks, self.threads, self.arguments, shared=self.shared)


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("parameters", ctypes.POINTER(ctypes.c_char_p)),
        ("unused", c_void_p * 3),
    )


class Graph:
    """It is built node by node, since a capture would fail any thread that synchronises the card.

    With `early`, each kernel may start before the one before has ended, and must `await_previous`.
    """

    def __init__(self, calls: Sequence[Call], device: int, early: bool) -> None:
        self._device = device
        self._kernels = {call.kernel for call in calls}  # which must outlive the graph
        driver.call("cuCtxSetCurrent", driver.primary_context(device))
        graph, self._executable = c_void_p(), c_void_p()
        driver.call_directly("cuGraphCreate", byref(graph), 0)
        try:
            nodes = [_add_node(graph, call) for call in calls]
            for before, after in pairwise(nodes):
                edge = graph, byref(before), byref(after)
                if early:
                    kind = (c_uint8 * 8)(*PROGRAMMATIC_EDGE)
                    driver.call_directly("cuGraphAddDependencies_v2", *edge, kind, c_size_t(1))
                else:
                    driver.call_directly("cuGraphAddDependencies", *edge, c_size_t(1))
            made = byref(self._executable)
            driver.call_directly("cuGraphInstantiateWithFlags", made, graph, c_uint64(0))
        finally:
            driver.call_directly("cuGraphDestroy", graph)
        handle = self._executable.value
        weakref.finalize(self, driver.destroy, "cuGraphExecDestroy", handle).atexit = False

    def launch(self) -> None:
        """Queues the kernels on the current stream. Their card must be the current one."""
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(self._device))
        driver.call_directly("cuGraphLaunch", self._executable, stream)


def _add_node(graph: c_void_p, call: Call) -> c_void_p:
    node, parameters = c_void_p(), ctypes.pointer(ctypes.c_char_p(call.arguments))
    sizes = (call.blocks, 1, 1), (call.threads, 1, 1), call.shared
    described = byref(_KernelNode(call.kernel.handle, *sizes, parameters))
    driver.call_directly(
        "cuGraphAddKernelNode_v2", byref(node), graph, None, c_size_t(0), described
    )
    return node
