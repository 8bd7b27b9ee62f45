import functools
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from rooftop.moe import ClampedSwiGLU, experts, layer

from .judge import (
    FUNCTIONS,
    LAYOUTS,
    assert_as_close,
    assert_right,
    assert_same_bits,
    assert_strays_are_loud,
    cast,
    loop,
    random_case,
    results,
    transposed,
)

GPT_OSS = {"activation": ClampedSwiGLU(limit=1.5 + 1 / 32), "interleaved": True}
PATHS = pytest.mark.parametrize("activation", ["silu", torch.tanh], ids=["fused", "unfused"])


def laid_out(case, layout, names=("gate_up", "down")):
    return case | {name: layout(case[name]) for name in names}


@pytest.mark.parametrize("slots_per_expert", [8, 40, 108])
def test_each_size_of_tile(target, slots_per_expert):
    count = 3 if target.name == "interpreted" else 5
    tokens = slots_per_expert * count // 2 + 1
    assert_right(random_case(target.device, target.half, T=tokens, H=144, F=160, E=count))


@pytest.mark.parametrize(
    ("activation", "gated"),
    [("gelu", True), ("gelu_tanh", False), ("relu", True), ("relu2", False), ("silu", True)],
)
def test_activations_in_float32_which_is_not_tf32(target, activation, gated):
    case = random_case(target.device, torch.float32, T=9, H=16, F=32, E=3, gated=gated)
    assert_right(case, activation=activation, gated=gated)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_every_activation_with_and_without_a_gate(activation, gated):
    case = random_case("cpu", torch.float32, gated=gated, biased=True)
    assert_right(case, activation=activation, gated=gated)


@pytest.mark.parametrize(
    ("layout", "tokens"), [("transposed", 21), ("transposed", 150), ("contiguous", 21)]
)
def test_the_gate_and_layout_of_gpt_oss(target, layout, tokens):
    case = random_case(target.device, target.half, T=tokens, E=3, biased=True)
    # On this grid no sum is rounded, so none crosses a clamp's edge, where the gradient jumps.
    for name, steps in {"x": 2, "gate_up": 8, "gate_up_bias": 16}.items():
        case[name] = (case[name] * steps).round() / steps
    assert_right(laid_out(case, LAYOUTS[layout]), **GPT_OSS)


@PATHS
def test_gate_and_up_as_two_tensors(target, activation):
    def from_a_pair(gate_up, **arguments):
        gate, up = gate_up.chunk(2, 1)
        return experts(gate_up=(gate.clone(), transposed(up)), **arguments)

    case = random_case(target.device, target.half, E=3, biased=True)
    assert_right(case, from_a_pair, activation=activation)


def test_a_callable_without_a_gate_can_be_any_gate(native_target):
    def product_of_neighbours(pre):
        return pre[:, ::2] * pre[:, 1::2].cos()

    case = random_case(native_target.device, native_target.half, biased=True)
    assert_right(case, activation=product_of_neighbours, gated=False)
    assert_right(case, activation=torch.tanh, interleaved=True)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.nn.functional.silu, "silu"),
        (torch.nn.ReLU(), "relu"),
        (torch.nn.functional.gelu, "gelu"),
        (torch.nn.GELU("tanh"), "gelu_tanh"),
        (functools.partial(torch.nn.functional.gelu, approximate="tanh"), "gelu_tanh"),
    ],
)
def test_pytorchs_own_activations_are_fused(function, name, monkeypatch):
    monkeypatch.delattr(layer, "unfused_experts")
    case = random_case("cpu", torch.float32)
    assert torch.equal(experts(**case, activation=function), experts(**case, activation=name))


@settings(max_examples=5)
@given(
    sizes=st.fixed_dictionaries(
        {
            name: st.integers(1, most)
            for name, most in {"T": 20, "H": 40, "F": 35, "E": 4, "K": 10}.items()
        }
    ),
    layout=st.sampled_from(list(LAYOUTS)),
    interleaved=st.booleans(),
)
def test_any_shape_and_strides(target, sizes, layout, interleaved):
    case = random_case(target.device, target.half, **sizes, biased=True)
    assert_right(laid_out(case, LAYOUTS[layout], names=case), interleaved=interleaved)


@PATHS
def test_the_two_markers_add_exactly_nothing_over_two_steps(target, activation):
    case = random_case(target.device, target.half, E=3, biased=True)
    ids = case["ids"]
    ids[0], ids[1, 0], ids[2, 1], ids[3, 0] = 3, -1, -1, 3
    skipped = (ids < 0) | (ids >= 3)
    case["weights"][skipped] = torch.nan
    for _ in range(2):
        found = assert_right(case, activation=activation)
        assert not any(t.any() for t in (found["y"][0], found["x"][0], found["weights"][skipped]))
        for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
            assert not found[name][-1].any(), "the expert without tokens"
            case[name] = case[name] - 0.01 * found[name]


@PATHS
def test_any_other_id_out_of_range_raises_or_gives_nan(target, activation):
    case = random_case(target.device, target.half, T=4, H=16, F=16, E=2)

    def run(ids):
        return experts(**case | {"ids": ids}, activation=activation)

    assert_strays_are_loud(run, case["ids"], 2, target.name == "reference")


@PATHS
@pytest.mark.parametrize("tokens", [1, 3])
def test_the_backward_of_a_stray_spoils_only_its_token(target, activation, tokens):
    if target.name == "reference":
        pytest.skip("the forward raises")
    case = random_case(target.device, target.half, T=tokens, H=16, F=16, E=2, K=1, biased=True)
    case["ids"][0] = -1
    expected = results(experts, case, activation=activation)
    expected["y"][0] = expected["x"][0] = torch.nan
    case["ids"][0] = 3
    found = results(experts, case, activation=activation)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@PATHS
@pytest.mark.parametrize("tokens", [0, 3])
def test_no_slot_at_all(target, activation, tokens):
    case = random_case(target.device, target.half, T=tokens, E=3, biased=True)
    case["ids"].fill_(3)
    assert not any(t.any() for t in assert_right(case, activation=activation).values())


def test_one_expert_and_one_choice_of_weight_one(target):
    case = random_case(target.device, target.half, E=1, K=1)
    case["weights"].fill_(1)
    assert_right(case)


@pytest.mark.parametrize(
    "sizes",
    [
        {"T": 70_000, "H": 16, "F": 32, "E": 2, "K": 1},  # all on one expert
        {"T": 9, "H": 16, "F": 14336, "E": 2},
        {"T": 9, "H": 1025, "F": 33, "E": 3},
        {"T": 9, "H": 33, "F": 1025, "E": 3},
        {"T": 9, "H": 2880, "F": 48, "E": 3},
    ],
    ids=str,
)
def test_awkward_sizes(native_target, sizes):
    assert_right(random_case(native_target.device, native_target.half, **sizes))


@pytest.mark.parametrize("wide", [["x"], ["gate_up", "down"], ["weights"]], ids=str)
def test_autocast(native_target, wide):
    def under_autocast(**arguments):
        with torch.autocast(native_target.device, torch.bfloat16):
            return experts(**arguments)

    case = laid_out(random_case(native_target.device, torch.bfloat16), torch.Tensor.float, wide)
    assert_same_bits(
        cast(assert_right(case, under_autocast, torch.bfloat16), torch.bfloat16),
        cast(results(under_autocast, cast(case, torch.bfloat16)), torch.bfloat16),
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(native_target, reentrant):
    case = random_case(native_target.device, native_target.half)
    found = []
    for run in (experts, functools.partial(checkpoint, experts, use_reentrant=reentrant)):
        leaves = {n: t.clone().requires_grad_() for n, t in case.items() if n != "ids"}
        x, gate_up, down, weights = leaves.values()
        run(x, gate_up, down, case["ids"], weights).sum().backward()
        found.append({name: leaf.grad for name, leaf in leaves.items()})
    assert_same_bits(*found)


@pytest.mark.parametrize(
    "options", [{}, GPT_OSS, {"activation": torch.tanh}], ids=["silu", "gpt-oss", "unfused"]
)
def test_compiles_as_one_graph(native_target, options):
    torch.compiler.reset()
    backend = "inductor" if native_target.device == "cuda" and not options else "aot_eager"
    compiled = torch.compile(experts, fullgraph=True, backend=backend)
    for tokens in (21, 13) if not options else (21,):  # a second size makes it dynamic
        case = random_case(native_target.device, native_target.half, T=tokens, biased=bool(options))
        case = laid_out(case, transposed) if options is GPT_OSS else case
        assert_same_bits(results(compiled, case, **options), results(experts, case, **options))
    assert torch.equal(compiled(**case, **options), experts(**case, **options))


def test_inference_gives_the_bits_of_training(target):
    case = random_case(target.device, target.half, E=3)
    with torch.inference_mode():
        y = experts(**case)
    case["x"].requires_grad_()
    assert torch.equal(y, experts(**case))


@pytest.mark.parametrize("name", ["x", "weights", "gate_up", "down", "gate_up_bias", "down_bias"])
def test_one_gradient_alone_and_in_its_parameters_strides(name):
    case = laid_out(random_case("cpu", torch.float32, biased=True), transposed)
    case[name].requires_grad_()
    (ours,), (stock,), (exact,) = (
        torch.autograd.grad(run(**inputs).sum(), inputs[name])
        for run, inputs in ((experts, case), (loop, case), (loop, cast(case, torch.float64)))
    )
    assert_as_close(ours, stock, exact)
    assert ours.stride() == case[name].stride()


def test_the_backward_keeps_only_the_pre_activation_and_the_routing():
    case, saved = random_case("cpu", torch.bfloat16), []
    case["x"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        experts(**case)
    inputs = {tensor.data_ptr() for tensor in case.values()}
    new = [t for t in saved if t.data_ptr() not in inputs and t.is_floating_point()]
    assert [tuple(tensor.shape) for tensor in new] == [(42, 2, 80)]


@PATHS
def test_a_second_derivative_and_forward_mode_are_refused(activation):
    case = random_case("cpu", torch.float32)
    x = case["x"].requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(experts(**case, activation=activation).sum(), x, create_graph=True)
    with forward_ad.dual_level():
        case["x"] = forward_ad.make_dual(x.detach(), torch.ones_like(x))
        with pytest.raises(NotImplementedError, match="jvp"):
            experts(**case, activation=activation)


@PATHS
def test_a_nan_stays_with_its_token_and_its_expert(target, activation):
    case = random_case(target.device, target.half, T=6, H=16, F=32, E=3, K=1)
    case["ids"][:, 0] = torch.arange(6) % 3
    case["x"][4, 0] = torch.nan
    for name, result in results(experts, case, activation=activation).items():
        spoiled = result.isnan().flatten(1).any(1).nonzero().flatten().tolist()
        assert spoiled == ([1] if name in ("gate_up", "down") else [4]), name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(1, 21, 48)}, r"x must have the shape \[tokens, hidden\]"),
        ({"x": torch.zeros(21, 48).double()}, "x must be torch.bfloat16 or"),
        ({"x": torch.zeros(21, 48).half()}, "down must be torch.float16, not torch.float32"),
        ({"ids": torch.zeros(21, 2)}, "ids must be torch.int16 or"),
        ({"ids": torch.zeros(20, 2).long()}, r"ids must have the shape \[21, top_k\]"),
        ({"ids": torch.zeros(21, 0).long(), "weights": torch.zeros(21, 0)}, "ids must have a col"),
        ({"weights": torch.zeros(21, 3)}, r"weights must have the shape \[21, 2\]"),
        ({"weights": torch.zeros(21, 2, device="meta")}, "weights must be on cpu"),
        ({"down": torch.zeros(5, 80, 48)}, r"down must have the shape \[experts, 48, width\]"),
        ({"down": torch.zeros(0, 48, 80)}, "down must have no dimension of size 0"),
        ({"down": torch.zeros(5, 48, 0)}, "down must have no dimension of size 0"),
        ({"gated": False}, r"gate_up must have the shape \[5, 80, 48\]"),
        ({"gate_up": (torch.zeros(5, 80, 48), torch.zeros(5, 81, 48))}, r"gate_up\[1\] must have"),
        ({"gate_up": (torch.zeros(5, 80, 48),)}, "gate_up must be one tensor, or"),
        ({"gate_up_bias": torch.zeros(5, 80)}, r"gate_up_bias must have the shape \[5, 160\]"),
        ({"down_bias": torch.zeros(48)}, r"down_bias must have the shape \[5, 48\]"),
        ({"activation": "swish"}, "activation must be one of silu"),
        ({"activation": torch.tanh, "gated": False}, r"activation gave the shape \[42, 160\]"),
        ({"activation": ClampedSwiGLU(), "gated": False}, "ClampedSwiGLU needs gated=True"),
        ({"interleaved": True, "gated": False}, "interleaved needs"),
    ],
)
def test_errors_name_the_argument(change, message):
    with pytest.raises(ValueError, match=message):
        experts(**random_case("cpu", torch.float32) | change)


def test_errors_of_type_and_of_the_gates_numbers():
    with pytest.raises(TypeError, match="ids must be a tensor"):
        experts(**random_case("cpu", torch.float32) | {"ids": [[0, 1]]})
    with pytest.raises(ValueError, match="limit must be a finite number above 0"):
        ClampedSwiGLU(limit=-1)


def test_importing_and_training_on_the_cpu_load_no_compiler_and_no_transformers():
    script = (
        "import sys, torch, rooftop; x = torch.ones(1, 2, 2, requires_grad=True); "
        "rooftop.moe.experts(x[0], x, x, x[0].long(), x[0], gated=False).sum().backward(); "
        "heavy = {'triton', 'transformers', 'torch._dynamo'}; "
        "print(heavy & set(sys.modules), torch.cuda.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set() False\n"
