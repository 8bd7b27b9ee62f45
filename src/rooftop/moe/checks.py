"""Checks of tensor arguments, whose errors name the argument."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int16, torch.int32, torch.int64)
MOST_ROWS = 2**31 - 2**12  # row numbers are int32, and a kernel's last block runs past the end


def check_tensor(
    name: str,
    value: Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    error: type[Exception] = ValueError,
) -> None:
    """A word in `shape` names a dimension that may have any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {value!r:.40}")
    if value.dim() != len(shape) or any(
        not isinstance(wanted, str) and wanted != size
        for wanted, size in zip(shape, value.shape, strict=True)
    ):
        listed = ", ".join(map(str, shape))
        raise error(f"{name} must have the shape [{listed}], not {list(value.shape)}")
    if value.dtype not in dtypes:
        raise error(f"{name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if device is not None and value.device != device:
        raise error(f"{name} must be on {device} with the other tensors, not on {value.device}")


def check_bins(
    name: str, bins: Tensor, end: int, holder: str, error: type[Exception] = ValueError
) -> None:
    """Checks that the bins are running totals up to `end`.

    Those on the GPU pass, since reading them means waiting.
    """
    if bins.is_cpu and len(bins) and not torch.compiler.is_compiling():
        if bins[0] < 0 or (bins[1:] < bins[:-1]).any():
            raise error(f"{name} must be running totals, which never fall or go below 0")
        if int(bins[-1]) > end:
            raise error(f"{name} end at {int(bins[-1])}, but {holder} {end}")


def refuse_second_derivative(name: str) -> None:
    """Raises if a backward is being recorded, since autograd would take its steps for constants.

    Call it at the start of the backward.
    """
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative, so create_graph must be False")


def autocast(tensor: Tensor) -> Tensor:
    """Casts as autocast casts the inputs of a matrix product."""
    if isinstance(tensor, Tensor) and tensor.dtype in FLOATS:
        kind = tensor.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
