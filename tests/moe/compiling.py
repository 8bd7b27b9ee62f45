"""Compiles what a call would launch, for a GPU that is not there."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from rooftop.moe import plan

from .conftest import gpu_of


@contextlib.contextmanager
def compiling_for(card):
    """Yields the list of compiled kernels. Triton specialises them as it would for a launch."""
    architecture = 10 * card.capability[0] + card.capability[1]
    stand_in = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    compiled, run = [], JITFunction.run

    def compile_only(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(driver, "_active", stand_in),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(plan, "gpu_of", return_value=gpu_of(card)),
    ):
        yield compiled
