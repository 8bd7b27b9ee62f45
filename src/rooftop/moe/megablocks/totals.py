"""The Hub build's running totals, which take a vector or a matrix, along any dimension."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import native
from ..checks import INTEGERS, check_tensor


def cumsum(x: Tensor, dim: int = -1, exclusive: bool = False) -> Tensor:
    return (exclusive_cumsum if exclusive else inclusive_cumsum)(x, dim, torch.empty_like(x))


def inclusive_cumsum(x: Tensor, dim: int, out: Tensor) -> Tensor:
    return _along(native.inclusive_cumsum, x, dim, out)


def exclusive_cumsum(x: Tensor, dim: int, out: Tensor) -> Tensor:
    return _along(native.exclusive_cumsum, x, dim, out)


def _along(
    operation: Callable[[Tensor, int, Tensor], Tensor], x: Tensor, dim: int, out: Tensor
) -> Tensor:
    shape = ("length",) if isinstance(x, Tensor) and x.dim() < 2 else ("rows", "length")
    check_tensor("x", x, shape, INTEGERS, error=RuntimeError)
    check_tensor("out", out, x.shape, [x.dtype], x.device, RuntimeError)
    if not -x.dim() <= dim < x.dim():
        raise RuntimeError(f"dim must be from {-x.dim()} to {x.dim() - 1}, not {dim}")
    rows, totals = (torch.atleast_2d(each.movedim(dim, -1)) for each in (x, out))
    operation(rows, 1, totals)
    return out
