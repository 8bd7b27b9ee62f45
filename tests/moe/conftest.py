"""A test that takes `target` runs on the reference, in Triton's interpreter and on the GPU.

The interpreter must be chosen before Triton loads, so test_interpreter.py gives it a process.
"""

import os
from typing import NamedTuple

import pytest
import torch

from rooftop.moe import dispatch, plan

H100 = plan.Gpu((9, 0), 132)
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class Target(NamedTuple):
    name: str
    device: str
    half: torch.dtype  # the interpreter is silently wrong in bfloat16

    def tensor(self, values, dtype):
        return torch.tensor(values, dtype=dtype, device=self.device)


TARGETS = [
    Target("reference", "cpu", torch.bfloat16),
    pytest.param(Target("gpu", "cuda", torch.bfloat16), marks=pytest.mark.gpu),
]
if IS_INTERPRETED:
    TARGETS = [Target("interpreted", "cpu", torch.float16)]


@pytest.fixture(scope="module", params=TARGETS, ids=lambda target: target.name)
def target(request):
    with pytest.MonkeyPatch.context() as patch:
        if IS_INTERPRETED:
            patch.setattr(dispatch, "KERNEL_DEVICES", ("cpu",))
            patch.setattr(plan, "gpu_of", lambda device: H100)
            _hasten_the_interpreter(patch)
        yield request.param


def _hasten_the_interpreter(patch):
    """It patches the language anew for every nested call, which takes most of its time."""
    import triton.language as tl
    from triton.runtime import interpreter

    def call(function, *args, **kwargs):
        return function.rewrite()(*args, **kwargs)

    interpreter._patch_lang(tl.sum.fn)
    patch.setattr(interpreter.InterpretedFunction, "__call__", call)


@pytest.fixture
def native_target(target):
    """For a test that the interpreter would be too slow for, or would add nothing to."""
    if IS_INTERPRETED:
        pytest.skip("not for the interpreter")
    return target


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
