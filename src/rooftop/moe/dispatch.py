"""How a call reaches its code: through `torch.ops.rooftop`, then to a kernel or the reference."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..runtime.operators import define
from . import reference

P = ParamSpec("P")
R = TypeVar("R")

KERNEL_DEVICES = ("cuda",)


def implementation(tensor: Tensor) -> ModuleType:
    """Returns `kernels` or `reference`, which have the same functions and signatures."""
    return _kernels() if tensor.device.type in KERNEL_DEVICES else reference


@functools.cache
def _kernels() -> ModuleType:
    from . import kernels  # loads Triton

    return kernels


def operator(
    *, fake: Callable[..., object], prefix: str = ""
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes a function one opaque step for torch.compile. `fake` allocates its results."""

    def register(function: Callable[P, R]) -> Callable[P, R]:
        schema = torch.library.infer_schema(function, mutates_args=())
        registered = define(prefix + function.__name__ + schema, function, fake)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            result: R = registered(*args, **kwargs)
            return result

        return call

    return register


def writer(*outputs: str) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Makes an `operator` that writes into the arguments named `outputs`, and returns the first.

    Under `torch.ops` it returns nothing, since torch.compile refuses a result that is an argument.
    """

    def register(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        places = [list(inspect.signature(function).parameters).index(name) for name in outputs]

        def write(*args: Any) -> None:
            # Kernels write behind the back of autograd, which may have saved the old values.
            torch.autograd.graph.increment_version([args[place] for place in places])
            with torch.no_grad():
                function(*args)  # type: ignore[call-arg]

        parameters, _ = torch.library.infer_schema(function, mutates_args=outputs).rsplit("->", 1)
        registered = define(f"{function.__name__}{parameters}-> ()", write, lambda *_: None)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            registered(*args, **kwargs)
            first: Any = args[places[0]] if places[0] < len(args) else kwargs[outputs[0]]
            return first  # type: ignore[no-any-return]

        return call

    return register
