"""What every launch has in common."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from .. import plan


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Launches on the first argument's device. Grids are flat: only that axis goes past 65,535."""
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **options)


def early(tensor: Tensor, starts: bool = True) -> dict[str, bool]:
    """Returns options that let a kernel with `take_turn` start before the one ahead ends.

    They let the next start early too. A GEMM behind another must not start so: its blocks would
    crowd the few free multiprocessors.
    """
    is_possible = not tensor.is_cpu and not plan.gpu_of(tensor.device).is_portable
    return {"EARLY": is_possible, "launch_pdl": is_possible and starts}


@triton.jit
def take_turn(EARLY: tl.constexpr):
    if EARLY:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


def strided(tensor: Tensor | None, dimensions: int = 0) -> tuple[object, ...]:
    """Returns a tensor and its strides, as a kernel takes them.

    An absent tensor needs its `dimensions`.
    """
    return (None,) * (1 + dimensions) if tensor is None else (tensor, *tensor.stride())
