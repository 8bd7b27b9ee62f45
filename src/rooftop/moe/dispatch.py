"""How a call reaches its code: through `torch.ops.rooftop`, then to a kernel or the reference."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import ParamSpec, TypeVar

import torch

from . import reference

P = ParamSpec("P")
R = TypeVar("R")

KERNEL_DEVICES = ("cuda",)


def implementation(tensor: torch.Tensor) -> ModuleType:
    """`kernels` or `reference`: they have the same functions, with the same signatures."""
    if tensor.device.type not in KERNEL_DEVICES:
        return reference
    from . import kernels  # loads Triton

    return kernels


def operator(
    *, mutates: Sequence[str] = (), fake: Callable[..., object] | None = None, prefix: str = ""
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes a function one opaque step for torch.compile. `fake` allocates its results."""

    def register(function: Callable[P, R]) -> Callable[P, R]:
        name = f"rooftop::{prefix}{function.__name__}"
        registered = torch.library.custom_op(name, function, mutates_args=mutates)
        if fake is not None:
            registered.register_fake(fake)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            result: R = registered(*args, **kwargs)
            return result

        return call

    return register
