"""Every kernel compiles for Ampere and Hopper, as a real launch would specialise it."""

import importlib
import pkgutil
import re

import pytest
import torch

from rooftop.moe import plan
from rooftop.moe.activations import Activation

from ..machine_code import opcodes, stack_bytes
from .conftest import H100

kernels = pytest.importorskip("rooftop.moe.kernels")
compiling_for = importlib.import_module(".compiling", __package__).compiling_for

GPUS = {"sm_80": plan.Gpu((8, 0), 108), "sm_90": H100}
SHARED_BYTES = {"sm_80": 99 * 1024, "sm_90": 227 * 1024}  # the least of sm_80, sm_86 and sm_89


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(*shape):
    return empty(*shape, dtype=torch.int32)


def launch_gemms(tokens, training, H=2048, F=1024, E=64, K=8):
    rows, silu = tokens * K, Activation("silu")
    x, gate_up, down = empty(tokens, H), empty(E, 2 * F, H), empty(E, H, F)
    pre, hidden, d_pre = empty(rows, 2, F), empty(rows, F), empty(rows, 2 * F)
    routing, scales = (integers(E + 1), integers(rows)), empty(rows, dtype=torch.float32)
    gate, up = gate_up.mT.chunk(2, 2)
    kept = pre if training else None
    kernels.multiply_and_activate(x, gate, up, *routing, None, silu, kept, hidden)
    kernels.multiply(hidden, down.mT, routing[0], None, None, empty(rows, H))
    if training:
        kernels.multiply_and_differentiate(
            x, down, *routing, scales, pre, silu, False, d_pre, hidden
        )
        kernels.multiply_transposed(d_pre, x, *routing, gate_up)


def launch_the_rest():
    rows, positions, bins = empty(4096, 2048), integers(512, 8), integers(64)
    scales = empty(4096, dtype=torch.float32)
    for tokens in (1, 16384):
        kernels.route(empty(tokens, 8, dtype=torch.int64), 128)
    kernels.combine(rows, positions, empty(512, 8), empty(512, 2048))
    kernels.dot_rows(rows, rows, positions, scales)
    kernels.sum_groups(rows, integers(65), integers(4096), scales, empty(64, 2048))
    kernels.offsets_of(empty(64, dtype=torch.int64), 4096)
    kernels.histogram(integers(1, 4096), 64)
    kernels.indices(bins, 128, empty(32, 8, dtype=torch.int16))
    kernels.replicate(empty(2, 64), bins, empty(2, 4096))


def names_of_all_kernels():
    modules = pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
    names = (name for module in modules for name in vars(importlib.import_module(module.name)))
    return {name for name in names if name.endswith("_kernel")}


@pytest.mark.parametrize("architecture", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
def test_every_kernel_compiles_without_spills(architecture):
    with compiling_for(GPUS[architecture]) as compiled:
        launch_gemms(tokens=16384, training=True)
        launch_gemms(tokens=1, training=False)
        launch_the_rest()
    assert {kernel.name for kernel in compiled} == names_of_all_kernels()
    for kernel in compiled:
        assert stack_bytes(kernel.asm["cubin"]) == 0, kernel.name
        assert kernel.metadata.shared <= SHARED_BYTES[architecture], kernel.name

    product = "HGMMA" if architecture == "sm_90" else "HMMA"
    for number, kernel in enumerate(compiled[:6]):
        found = " ".join(opcodes(kernel.asm["cubin"], kernel.name))
        assert (product if number < 4 else "HMMA") in found, kernel.name
        assert re.search(r"LDGSTS\S*\.128", found), f"{kernel.name} must copy 16 bytes at a time"
        assert "ATOM" not in found
        assert "RED.E" not in found


def test_float32_stays_off_the_tensor_cores():
    a, b, out = (empty(*shape, dtype=torch.float32) for shape in [(99, 64), (2, 64, 32), (99, 32)])
    with compiling_for(H100) as compiled:
        kernels.multiply(a, b, integers(3), None, None, out)
    found = " ".join(opcodes(compiled[0].asm["cubin"], "multiply_kernel"))
    assert "FFMA" in found
    assert "MMA." not in found.replace("HFMA2.MMA", "")


@pytest.mark.parametrize(("tokens", "launches"), [(1, 1), (64, 1), (16384, 3)])
def test_routing_takes_few_launches(tokens, launches):
    with compiling_for(H100) as compiled:
        kernels.route(empty(tokens, 8, dtype=torch.int64), 128)
    assert len(compiled) == launches
