"""The CUDA kernel behind large products, on a card and in the emulator."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from rooftop.moe import ClampedSwiGLU, experts, gemm, hopper
from rooftop.moe.activations import Activation
from rooftop.moe.plan import Operand, shared_operand
from rooftop.runtime.card import shared_card
from rooftop.runtime.compiler import cubin

from ..cards import CARDS, H100
from ..emulator import KERNELS, EmulatedCard
from ..machine_code import needs_compiler, opcodes, stack_bytes, undefined_registers
from ..marks import slow
from .judge import (
    FUNCTIONS,
    assert_as_close,
    assert_right,
    cast,
    loop,
    random_case,
    spaced,
    transposed,
)

BF16, FP16 = torch.bfloat16, torch.float16
SIZES = [70, 0, 1, 330]  # then five rows of no group


@pytest.fixture(params=KERNELS)
def device(request, monkeypatch):
    """Products that miss the kernel fail."""
    monkeypatch.setattr(gemm, "implementation", None)
    if request.param == "gpu":
        skip_without_the_kernel()
        return "cuda"
    monkeypatch.setattr(hopper, "card_of", lambda tensor: EmulatedCard())
    return "cpu"


def skip_without_the_kernel():
    card = shared_card(torch.cuda.current_device())
    if card.is_portable or card.shared_bytes < hopper.SHARED_BYTES:
        pytest.skip(f"needs Hopper's instructions and shared memory, which {card.name} lacks")


def whole_numbers(device, dtype, *shape):
    """Their sums are exact. The rows are padded with NaN."""
    padded = torch.full((*shape[:-1], shape[-1] + 8), torch.nan, dtype=dtype, device=device)
    return padded[..., :-8].copy_(torch.randint(-2, 3, shape))


def groups(device, is_gathered):
    ends = list(itertools.accumulate(SIZES, initial=0))
    sources = torch.randint(ends[-1], [ends[-1] + 5], dtype=torch.int32, device=device)
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    return list(itertools.pairwise(ends)), offsets, sources if is_gathered else None


@pytest.mark.parametrize(
    ("dtype", "along_k", "is_gathered", "shared"),
    [(BF16, True, False, "A"), slow(FP16, False, False, "NEITHER"), (BF16, False, True, "B")],
)
def test_products_are_exact_and_stay_in_their_rows(
    device, dtype, along_k, is_gathered, shared, monkeypatch
):
    monkeypatch.setattr(hopper, "shared_operand", lambda *_, **__: Operand[shared])
    spans, offsets, sources = groups(device, is_gathered)
    a, out = whole_numbers(device, dtype, 406, 136), whole_numbers(device, dtype, 406, 264)
    b = whole_numbers(device, dtype, 4, *((264, 136) if along_k else (136, 264)))
    b, expected = b.mT if along_k else b, out.clone()
    for g, (first, end) in enumerate(spans):
        expected[first:end] = (a[sources] if is_gathered else a)[first:end].double() @ b[g].double()
    gemm.multiply(a, b, offsets, sources, None, out)
    assert torch.equal(out, expected)
    assert out._base[:, -8:].isnan().all()


@pytest.mark.parametrize(
    ("by_columns", "is_gathered", "shared"),
    [(False, False, "B"), slow(False, True, "A"), (True, True, "NEITHER")],
)
def test_transposed_products_are_exact_and_keep_nan_in_its_group(
    device, by_columns, is_gathered, shared, monkeypatch
):
    monkeypatch.setattr(hopper, "shared_operand", lambda *_, **__: Operand[shared])
    spans, offsets, sources = groups(device, is_gathered)
    a, b = whole_numbers(device, BF16, 406, 136), whole_numbers(device, BF16, 406, 264)
    a[401:] = b[401:] = a[70] = torch.nan
    out = whole_numbers(device, BF16, 4, *((264, 136) if by_columns else (136, 264)))
    out, rows = out.mT if by_columns else out, b[sources] if is_gathered else b
    gemm.multiply_transposed(a, b, offsets, sources, out)
    expected = torch.stack([a[i:j].double().T @ rows[i:j].double() for i, j in spans])
    torch.testing.assert_close(out, expected.to(BF16), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("activation", "gated", "dtype"),
    [
        (slow if i else pytest.param)(name, i % 2 == 0, (BF16, FP16)[i // 3])
        for i, name in enumerate(FUNCTIONS)
    ],
)
def test_the_layer_with_each_activation(device, activation, gated, dtype):
    case = random_case(device, dtype, T=110, H=40, F=136, E=2, gated=gated, biased=dtype == FP16)
    options = {"activation": activation, "gated": gated}
    if device == "cuda":
        assert_right(case, **options)
    else:  # the backward takes three more slow builds, and later tests emulate it
        exact = loop(**cast(case, torch.float64), **options)
        assert_as_close(experts(**case, **options), loop(**case, **options), exact)


@pytest.mark.parametrize(
    ("name", "parts", "dtype", "along_k", "shared"),
    [
        ("silu", 2, BF16, False, "B"),
        slow("gelu", 1, FP16, True, "NEITHER"),
        slow("gelu_tanh", 2, FP16, False, "NEITHER"),
        slow("relu", 2, BF16, True, "B"),
        slow("relu2", 1, BF16, False, "B"),
    ],
)
def test_the_activations_backward_against_autograd(
    device, name, parts, dtype, along_k, shared, monkeypatch
):
    monkeypatch.setattr(hopper, "shared_operand", lambda *_, **__: Operand[shared])
    torch.manual_seed(0)
    spans, offsets, sources = groups(device, True)
    dy = whole_numbers(device, dtype, 406, 136)
    down = whole_numbers(device, dtype, 4, *((264, 136) if along_k else (136, 264)))
    down, scales = down.mT if along_k else down, torch.rand(406, device=device)
    pre = torch.randn(406, parts, 264, device=device).to(dtype)
    outs = [pre.new_full((406, n * 264), torch.nan) for n in (parts, 1)]
    d_scales = gemm.multiply_and_differentiate(
        dy, down, offsets, sources, scales, pre, Activation(name), False, *outs
    )

    pre, scales = (x[:401].double().requires_grad_() for x in (pre, scales))
    scaled = scales[:, None] * FUNCTIONS[name](pre[:, 0]) * (pre[:, 1] if parts == 2 else 1)
    d = torch.cat([dy[sources[i:j]].double() @ down[g].double() for g, (i, j) in enumerate(spans)])
    scaled.backward(d)
    for out, exact in zip(outs, (pre.grad.flatten(1), scaled), strict=True):
        torch.testing.assert_close(
            out[:401].double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4
        )
        assert out[401:].isnan().all()
    torch.testing.assert_close(d_scales[:401].double(), scales.grad, rtol=1e-5, atol=1e-3)


def test_the_layer_with_a_clamped_gate_and_interleaved_rows(device):
    case = random_case(device, BF16, T=150, E=3, biased=True)
    for name, steps in {"x": 2, "gate_up": 8, "gate_up_bias": 16}.items():
        case[name] = (case[name] * steps).round() / steps  # no sum is rounded across a clamp's edge
    assert_right(case, activation=ClampedSwiGLU(limit=1.5 + 1 / 32), interleaved=True)


def test_wide_products_take_their_rows_already_sorted(device, monkeypatch):
    monkeypatch.setattr(hopper, "WIDE", 8)
    monkeypatch.setattr(hopper, "shared_operand", lambda *_, **__: Operand.A)
    case = random_case(device, BF16, T=150, E=3)
    case["ids"][::7] = -1
    assert_right(case)


@pytest.mark.parametrize("rows", [3300, 3400], ids=["even rows of tiles", "odd"])
def test_a_group_of_several_bands(rows, device):
    a, b = whole_numbers(device, BF16, rows, 8), whole_numbers(device, BF16, 1, 8, 520)
    out = whole_numbers(device, BF16, rows, 520)
    gemm.multiply(a, b, torch.tensor([0, rows], dtype=torch.int32, device=device), None, None, out)
    assert torch.equal(out, (a.float() @ b[0].float()).to(BF16))


def test_it_takes_only_what_the_copy_engine_can_address(monkeypatch):
    monkeypatch.setattr(hopper, "card_of", lambda tensor: EmulatedCard())
    x, w = torch.empty(200, 48, dtype=BF16), torch.empty(2, 48, 80, dtype=BF16)
    assert hopper.takes(200, [x], [w, w])
    assert hopper.takes(200, [x[:, 8:]], [transposed(w)])
    assert not hopper.takes(100, [x], [w])
    assert not hopper.takes(200, [x.float()], [w.float()])
    for rows in (x[:, 1:41], x[:, :44], x[:, :0], x[:1].expand_as(x), transposed(x), spaced(x)):
        assert not hopper.takes(200, [rows], [w])
    for stacks in ([w, transposed(w)], [w[..., ::2]], [w[:1].expand_as(w)], [w[:, :0]]):
        assert not hopper.takes(200, [x], stacks)


@pytest.mark.parametrize(
    "card",
    [*CARDS.values(), H100._replace(shared_bytes=101376), H100._replace(multiprocessors=1)],
    ids=[*CARDS, "less shared memory", "one block"],
)
def test_it_runs_only_on_a_hopper_that_has_room(card, monkeypatch):
    monkeypatch.setattr(hopper, "shared_card", lambda index: card)
    tensor = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0))
    assert hopper.card_of(tensor) is (H100 if card is H100 else None)


def test_two_blocks_share_an_operand_only_where_both_have_work():
    assert shared_operand(Operand.NEITHER, 2048, 2048, is_mean=False) is Operand.B
    assert shared_operand(Operand.NEITHER, 300, 2048, is_mean=True) is Operand.A
    assert shared_operand(Operand.NEITHER, 2048, 768, is_mean=True) is Operand.B
    assert shared_operand(Operand.B, 2048, 2048, is_mean=False) is Operand.A
    assert shared_operand(Operand.A, 200, 2048, is_mean=True) is Operand.NEITHER


@pytest.mark.gpu
def test_operands_that_start_their_allocations():
    """The copy engine touches a map's address, even where no box reaches it."""
    skip_without_the_kernel()
    torch.cuda.empty_cache()
    a, out = (torch.ones(2**16, 512, dtype=BF16, device="cuda") for _ in range(2))
    b = torch.ones(2, 512, 512, dtype=BF16, device="cuda")
    gemm.multiply(a, b, torch.tensor([0, 1, 2**16], dtype=torch.int32).cuda(), None, None, out)
    assert (out == 512).all()


@needs_compiler
@pytest.mark.parametrize(
    "variant",
    [
        hopper.Variant(True, b_along_k=True),
        hopper.Variant(True, transposed=True, gathered=Operand.B),
        hopper.Variant(
            False, gathered=Operand.A, biased=True, parts=2, activation=2, keeps_pre=True
        ),
        hopper.Variant(True, gathered=Operand.A, shared=Operand.B, activation=1, pre_parts=2),
    ],
)
def test_machine_code(variant):
    code = cubin(variant.source(), "sm_90a")
    found = opcodes(code, "grouped")
    assert stack_bytes(code) == 0
    assert not undefined_registers(code)
    assert {"HGMMA", "UTMALDG", "UTMASTG", "USETMAXREG"} <= {op.split(".")[0] for op in found}
    # More waits would mean that the compiler has serialised the products.
    assert sum(op.startswith("WARPGROUP.DEPBAR") for op in found) == 2
