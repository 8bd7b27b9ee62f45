"""Checks of shapes, dtypes, devices and numbers, whose errors name the argument."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .plan import DTYPES, MOST_BLOCKS, MOST_HIDDEN, MOST_TOKENS

LARGEST = torch.finfo(torch.float32).max
STEP_TENSORS = "qk_weight", "norm_weight", "output_norm_weight", "prefix", "delta", "blocks", "out"


def check_step(tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
    """Checks the arguments of `attn_res`, as far as a trace knows them."""
    qk_weight, norm_weight, output_norm_weight, prefix, delta, blocks, out = tensors
    num_blocks, block_write_idx, eps, output_norm_eps = numbers
    check_is_tensor("prefix", prefix)
    check_is_tensor("blocks", blocks)
    shape = prefix.shape
    if len(shape) != 2:
        raise ValueError(f"prefix must have the shape [tokens, hidden], not {list(shape)}")
    check_leader("prefix", prefix, shape)
    if blocks.ndim != 3:
        raise ValueError(
            f"blocks must have the shape [tokens, slots, hidden], not {list(blocks.shape)}"
        )
    slots = blocks.shape[1]
    check_like("blocks", blocks, (shape[0], slots, shape[1]), prefix)
    if delta is not None:
        check_like("delta", delta, shape, prefix)
    if out is not None:
        check_like("out", out, shape, prefix)
    weights = {
        "norm_weight": norm_weight,
        "qk_weight": qk_weight,
        "output_norm_weight": output_norm_weight,
    }
    check_weights(weights, prefix)

    check_index("num_blocks", num_blocks, 0, min(slots, MOST_BLOCKS))
    check_index("block_write_idx", block_write_idx, -1, slots - 1)
    check_eps("eps", eps)
    check_eps("output_norm_eps", output_norm_eps)


def check_unit_strides(tensors: Sequence[Tensor | None]) -> None:
    for name, x in zip(STEP_TENSORS, tensors, strict=True):
        if x is not None and x.stride(-1) != 1 and x.shape[-1] > 1 and x.numel():
            raise ValueError(f"{name} must have stride 1 in its last dimension, not {x.stride(-1)}")


def check_no_derivative(tensors: Sequence[object]) -> None:
    for name, x in zip(STEP_TENSORS, tensors, strict=True):
        if not isinstance(x, Tensor):
            continue
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but attn_res has no backward: "
                "call it under torch.no_grad(), or train with mix"
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise ValueError(f"{name} has a tangent, but attn_res has no derivative")


def check_no_transform(name: str) -> None:
    """Refuses torch.func and torch.jit, which would not see a launch and go on without it."""
    if torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state():
        raise RuntimeError(f"{name} works under torch.compile, but not torch.func or torch.jit")


def check_mix(
    tensors: Sequence[Any], stacked: bool, numbers: Sequence[float], d_out: Tensor | None = None
) -> None:
    query, norm_weight, output_norm_weight, *sources = tensors
    count, name = len(sources), "sources" if stacked else "sources[0]"
    if sources:
        check_is_tensor(name, sources[0])
    if stacked:
        count = sources[0].shape[0] if sources[0].ndim else 0
    if not 1 <= count <= MOST_BLOCKS + 1:
        raise ValueError(f"sources must hold 1 to {MOST_BLOCKS + 1} sources, not {count}")
    first = sources[0]
    shape = first.shape[1:] if stacked else first.shape
    check_leader(name, first, shape)
    for index in range(1, len(sources)):
        check_like(f"sources[{index}]", sources[index], first.shape, first)
    if d_out is not None:
        check_like("d_out", d_out, shape, first)
    weights = {"query": query, "norm_weight": norm_weight, "output_norm_weight": output_norm_weight}
    check_weights(weights, first)
    eps, output_norm_eps, scale = numbers
    check_eps("eps", eps)
    check_eps("output_norm_eps", output_norm_eps)
    check_is_number("scale", scale)
    if not -LARGEST <= scale <= LARGEST:
        raise ValueError(f"scale must be finite, not {scale}")


def check_leader(name: str, rows: Tensor, shape: Sequence[int]) -> None:
    """Checks the tensor that the others must match. `shape` is that of one source."""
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
    if isinstance(tokens, int) and tokens > MOST_TOKENS:  # a symbol is checked when it is run
        raise ValueError(f"{name} must have fewer than 2**31 tokens, not {tokens}")


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {value!r:.40}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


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
    """Checks that the weights have the dtype of the rows, or are all float32."""
    first = next(iter(weights.values()))
    dtype = torch.float32 if isinstance(first, Tensor) and first.dtype == torch.float32 else None
    shape = (rows.shape[-1],)
    for name, weight in weights.items():
        if weight is not None or name != "output_norm_weight":
            check_like(name, weight, shape, rows, dtype)  # type: ignore[arg-type]


def check_is_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int)):
        raise TypeError(f"{name} must be a number, not {value!r:.40}")


def check_eps(name: str, value: float) -> None:
    check_is_number(name, value)
    if not 0 <= value <= LARGEST:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")


def check_index(name: str, value: int, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, not {value!r:.40}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
