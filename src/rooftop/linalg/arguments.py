"""What the public functions accept, where it is computed, and how results are handed back."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.card import OLDEST
from ..runtime.checks import one_of

HALVES = (torch.bfloat16, torch.float16)
DTYPES = (torch.float32, *HALVES, torch.float64, torch.complex64, torch.complex128)


def check(name: str, value: object, dimensions: int, like: Tensor | None = None) -> None:
    """Requires a tensor of at least so many dimensions, with the dtype and device of `like`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in DTYPES or value.layout != torch.strided:
        kind = value.layout if value.dtype in DTYPES else value.dtype
        raise TypeError(f"{name} must be a dense floating-point or complex tensor, not {kind}")
    if value.ndim < dimensions:
        raise ValueError(
            f"{name} must have at least {dimensions} dimensions, not shape {tuple(value.shape)}"
        )
    if like is not None:
        _check_kind(name, value, like)


def _check_kind(name: str, value: Tensor, like: Tensor) -> None:
    if value.dtype != like.dtype:
        raise TypeError(f"{name} must have the matrix's dtype, {like.dtype}, not {value.dtype}")
    if value.device != like.device:
        raise ValueError(
            f"{name} must be on the matrix's device, {like.device}, not {value.device}"
        )


def check_shape(name: str, value: Tensor, shape: Sequence[int]) -> None:
    if tuple(value.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(value.shape)}")


def is_tf32(precision: str) -> bool:
    return one_of("precision", precision, ("fp32", "tf32")) == "tf32"


def is_ours(a: Tensor) -> bool:
    """Tells whether our kernels take the tensor. Otherwise PyTorch computes the result."""
    if a.is_cuda and a.dtype == torch.float64:
        return torch.cuda.get_device_capability(a.device) >= OLDEST
    return a.is_cuda and not a.is_complex()


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def deliver(results: Sequence[Tensor], like: Tensor, out: Sequence[Tensor] | None) -> list[Tensor]:
    """Returns the results in the dtype of `like`, and in the tensors of `out` if there are any."""
    if out is None:
        return [x.to(like.dtype) for x in results] if like.dtype in HALVES else list(results)
    if not isinstance(out, tuple | list) or len(out) != len(results):
        raise TypeError(f"out must be a tuple of {len(results)} tensors")
    for target, result in zip(out, results, strict=True):
        check("out", target, 0, like)
        if result.requires_grad:
            raise RuntimeError("out cannot be given when an argument requires a gradient")
    for target, result in zip(out, results, strict=True):
        if target.shape != result.shape:
            if target.numel():
                warnings.warn(
                    "An output with one or more elements was resized since it had shape "
                    f"{list(target.shape)}, but the result has {list(result.shape)}. "
                    "Pass an out of that shape, or empty it first with resize_(0).",
                    stacklevel=3,
                )
            target.resize_(result.shape)
        target.copy_(result)
    return list(out)
