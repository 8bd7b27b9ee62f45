"""Whether strided tensors share memory. Exact, so that interleaved views of one buffer pass."""

from types import SimpleNamespace
from typing import Any

import numpy
from torch import Tensor


def span(tensor: Tensor) -> int:
    """Counts the bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def overlap(first: Tensor, second: Tensor) -> bool:
    if not (first.numel() and second.numel()) or first.device != second.device:
        return False
    is_near = -span(second) < second.data_ptr() - first.data_ptr() < span(first)
    return is_near and numpy.shares_memory(_layout(first), _layout(second))


def overlaps_itself(tensor: Tensor) -> bool:
    """Tells whether elements share memory. If two slices meet, so do the first and a later one."""
    if tensor.is_contiguous():
        return False
    return overlap(tensor[0], tensor[1:]) or overlaps_itself(tensor[0])


def _layout(tensor: Tensor) -> Any:
    """Makes an array at the tensor's addresses, for NumPy's solver. It must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"<u{tensor.itemsize}",
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
