"""Whether a tensor that is to be written shares bytes with another, exactly."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy
from torch import Tensor


def check_writes(tensors: Mapping[str, Tensor | None], written: list[str], slot: int) -> None:
    """Whole tensors are written if named in `written`, and `blocks` only in `slot`, if not -1."""
    spans = {name: _span(x) for name, x in tensors.items() if x is not None and x.numel()}
    for name in [*written, "blocks"] if slot >= 0 else written:
        target, (start, end) = tensors[name], spans[name]
        assert target is not None
        if not target.is_contiguous():
            _check_itself(name, target, slot)
        for other, (other_start, other_end) in spans.items():
            if other_start < end and start < other_end and other != name:
                part = target[:, slot] if name == "blocks" else target
                if _share_bytes(part, tensors[other]):
                    raise ValueError(f"{name} is written in place, so it must not overlap {other}")


def _check_itself(name: str, target: Tensor, slot: int) -> None:
    overlaps = target.shape[0] > 1 and target.stride(0) < target.shape[-1]
    if name == "blocks" and not overlaps:
        rest = target[:, :slot], target[:, slot + 1 :]
        overlaps = any(_share_bytes(target[:, slot], part) for part in rest)
    if overlaps:
        raise ValueError(
            f"{name} is written in place, so its rows must not overlap one another, "
            f"but its strides are {target.stride()}"
        )


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _share_bytes(a: Tensor, b: Tensor | None) -> bool:
    """Interleaved rows, such as two halves of a wide matrix, share none."""
    return b is not None and b.numel() > 0 and numpy.shares_memory(_layout(a), _layout(b))


def _layout(tensor: Tensor) -> Any:
    """An array at the tensor's addresses, for NumPy's solver. It must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"<u{tensor.itemsize}",
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
