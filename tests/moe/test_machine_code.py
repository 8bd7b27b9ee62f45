"""Every kernel compiles for every card, as a real launch would specialise it."""

import importlib
import itertools
import pkgutil
import re

import pytest
import torch

from rooftop.moe import plan
from rooftop.moe.activations import Activation

from ..cards import CARDS, H100, on_every_card
from ..machine_code import opcodes, stack_bytes
from ..marks import slow

kernels = pytest.importorskip("rooftop.moe.kernels")
compiling_for = importlib.import_module(".compiling", __package__).compiling_for

HOPPERS_OWN = re.compile(r"cp\.async\.bulk|barrier\.cluster|ctapercluster|griddepcontrol")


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


def assert_fit(compiled, card):
    for kernel in compiled:
        assert stack_bytes(kernel.asm["cubin"]) == 0, kernel.name
        assert kernel.metadata.shared <= card.shared_bytes, kernel.name
        if card.is_portable:
            assert not HOPPERS_OWN.search(kernel.asm["ptx"]), kernel.name


@on_every_card("moe")
def test_the_products_compile_without_spills(card):
    with compiling_for(card) as compiled:
        launch_gemms(tokens=16384, training=True)
        launch_gemms(tokens=1, training=False)
    assert_fit(compiled, card)

    product = {9: "HGMMA", 10: "UTCHMMA"}.get(card.capability[0], "HMMA")  # Triton's choice
    for number, kernel in enumerate(compiled):
        found = " ".join(opcodes(kernel.asm["cubin"], kernel.name))
        assert (product if number < 4 else "HMMA") in found, kernel.name
        assert re.search(r"LDGSTS\S*\.128", found), f"{kernel.name} must copy 16 bytes at a time"
        # A B200 allocates its tensor memory with atomics in shared memory.
        assert "ATOM" not in (found.replace("ATOMS", "") if product == "UTCHMMA" else found)
        assert "RED.E" not in found


@pytest.mark.parametrize("name", [name if name == "H100" else slow(name) for name in CARDS])
def test_every_kernel_compiles_without_spills(name):
    with compiling_for(CARDS[name]) as compiled:
        launch_gemms(tokens=16384, training=True)
        launch_the_rest()
    assert {kernel.name for kernel in compiled} == names_of_all_kernels()
    assert_fit(compiled, CARDS[name])


@pytest.mark.slow
@on_every_card("moe")
def test_the_tiles_of_small_groups_fit_too(card):
    with compiling_for(card) as compiled:
        for tokens in 16, 512:
            launch_gemms(tokens, training=True)
    assert_fit(compiled, card)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("kind", ["forward", "activation_backward", "transposed"])
def test_stages_shrink_to_the_shared_memory_and_not_on_an_h100(kind, portable):
    for rows, vectorised in itertools.product([8, 512, 4096, 2**17], [True, False]):
        shape = plan.Shape(kind, rows, 64, 2048, vectorised)
        least, h100, ample = (
            plan.plan(shape, plan.Gpu(portable, 132, 1024 * size)) for size in (99, 227, 9999)
        )
        assert h100 == ample
        assert 2 <= least.stages <= 99 * 1024 / (2 * (least.m + least.n) * least.k)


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
