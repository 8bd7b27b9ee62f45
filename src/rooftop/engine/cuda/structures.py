"""Spelling a C structure's fields for ctypes."""

from typing import Any

import torch


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def pointers(structure: Any, buffers: dict[str, torch.Tensor]) -> dict[str, int]:
    """The addresses of those buffers that have a field of their name."""
    return {name: buffers[name].data_ptr() for name, _ in structure._fields_ if name in buffers}
