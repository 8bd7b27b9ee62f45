"""A test that takes `target` runs on the reference, in Triton's interpreter and on the GPU.

The interpreter must be chosen before Triton loads, so test_interpreter.py gives it a process.
"""

import dataclasses
import os
from typing import NamedTuple

import pytest
import torch

from rooftop.moe import dispatch, plan

from ..cards import H100

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def gpu_of(card):
    return plan.Gpu(card.is_portable, card.multiprocessors, card.shared_bytes)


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
            patch.setattr(plan, "gpu_of", lambda device: gpu_of(H100))
            _hasten_the_interpreter(patch)
        yield request.param


def _hasten_the_interpreter(patch):
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    # It patches the language anew for every nested call.
    def call(function, *args, **kwargs):
        return function.rewrite()(*args, **kwargs)

    interpreter._patch_lang(tl.sum.fn)
    patch.setattr(interpreter.InterpretedFunction, "__call__", call)

    # It reduces by xor, of which tl.sort is made, one element at a time.
    def reduce(self, inputs, slowly=interpreter.ReduceOps.generic_reduce):
        if self.combine_fn is not tl.standard._xor_combine:
            return slowly(self, inputs)
        (x,) = inputs
        found = np.bitwise_xor.reduce(x.handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(found, x.dtype)

    patch.setattr(interpreter.ReduceOps, "generic_reduce", reduce)

    # It repeats integer arithmetic in 64 bits, for assertions that it then leaves out.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


@pytest.fixture(autouse=True)
def _few_ranking_programs(request, monkeypatch):
    """The interpreter runs programs one by one, so only the routing tests keep the GPU's grid."""
    if IS_INTERPRETED and request.path.name != "test_routing.py":
        monkeypatch.setattr("rooftop.moe.kernels.sorting.RANKED_BY_A_WARP", 256)


@pytest.fixture
def native_target(target):
    """For a test that the interpreter would be too slow for, or would add nothing to."""
    if IS_INTERPRETED:
        pytest.skip("not for the interpreter")
    return target


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
