"""Checks of shapes, dtypes, devices and numbers, whose errors name the argument."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .plan import DTYPES, MOST_HIDDEN, MOST_TOKENS

LARGEST_EPS = torch.finfo(torch.float32).max


def check_leader(name: str, rows: Tensor, shape: Sequence[int]) -> None:
    """The tensor that the others must match. `shape` is that of one source."""
    if rows.dtype not in DTYPES:
        raise ValueError(f"{name} must be bfloat16, float16 or float32, not {rows.dtype}")
    if not (rows.is_cuda or rows.is_cpu or rows.is_meta):
        raise ValueError(f"{name} must be on a CPU or a CUDA GPU, not on {rows.device}")
    if not shape or not 1 <= shape[-1] <= MOST_HIDDEN:
        raise ValueError(
            f"{name} must end in a hidden size from 1 to {MOST_HIDDEN}, "
            f"but its shape is {list(rows.shape)}"
        )
    tokens = 1
    for size in shape[:-1]:
        tokens *= size
    if tokens > MOST_TOKENS:
        raise ValueError(f"{name} must have fewer than 2**31 tokens, not {tokens}")


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {value!r:.40}")


def check_like(
    name: str, value: Tensor, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None
) -> None:
    check_is_tensor(name, value)
    if value.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(value.shape)}")
    if value.dtype != (dtype or like.dtype):
        raise ValueError(f"{name} must be {dtype or like.dtype}, not {value.dtype}")
    if value.device != like.device:
        raise ValueError(
            f"{name} must be on {like.device} with the other tensors, not on {value.device}"
        )


def check_weights(weights: Mapping[str, Tensor | None], rows: Tensor) -> None:
    """They have the dtype of the rows, or all are float32."""
    first = next(iter(weights.values()))
    dtype = torch.float32 if isinstance(first, Tensor) and first.dtype == torch.float32 else None
    shape = (rows.shape[-1],)
    for name, weight in weights.items():
        if weight is not None or name != "output_norm_weight":
            check_like(name, weight, shape, rows, dtype)  # type: ignore[arg-type]


def check_eps(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int)):
        raise TypeError(f"{name} must be a number, not {value!r:.40}")
    if not 0 <= value <= LARGEST_EPS:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")


def check_index(name: str, value: int, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, not {value!r:.40}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
