"""What every launch has in common."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """On the device of the first argument. Grids are flat: only that axis goes past 65,535."""
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **options)


def strided(tensor: Tensor | None, dimensions: int = 0) -> tuple[object, ...]:
    """A tensor and its strides, as a kernel takes them. An absent one needs its `dimensions`."""
    return (None,) * (1 + dimensions) if tensor is None else (tensor, *tensor.stride())


def blocks(length: int, block: int) -> int:
    return -(-length // block)
