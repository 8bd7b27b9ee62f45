from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rooftop.attnres import kernels, plan
from rooftop.runtime.compiler import cubin

from ..cards import CARDS, on_every_card
from ..machine_code import (
    needs_compiler,
    opcodes,
    stack_bytes,
    static_shared_bytes,
    undefined_registers,
)
from .judge import BF16, F32, inputs, weights_of

AMPERE_SHARED = 99 * 1024  # the least of any supported card


@given(st.integers(1, 16384), st.integers(1, 65), st.sampled_from(plan.DTYPES), st.booleans())
def test_a_block_covers_its_row_and_fits_any_card(hidden, sources, dtype, normed):
    problem = plan.Problem(hidden, sources, dtype, dtype, False)
    for launch in plan.forward(problem), plan.backward(problem, normed, AMPERE_SHARED):
        assert hidden <= launch.width < hidden + 1024
        assert launch.threads <= 512
        assert launch.threads * launch.resident <= 1536
        assert launch.shared <= AMPERE_SHARED
        assert 1 <= dict(launch.source.constants)["GROUP"] <= min(sources, 16)


@given(st.integers(1, 16384), st.integers(1, 65), st.sampled_from(plan.DTYPES))
def test_alignment_changes_only_the_accesses(hidden, sources, dtype):
    a, b = (plan.forward(plan.Problem(hidden, sources, dtype, dtype, x)) for x in (True, False))
    assert set(a.source.constants) - set(b.source.constants) == {("ALIGNED", True)}


@given(st.integers(1, 16384), st.integers(1, 65), st.sampled_from(plan.DTYPES), st.integers(0, 132))
def test_a_cluster_has_the_threads_and_groups_of_a_block(hidden, sources, dtype, idle):
    problem = plan.Problem(hidden, sources, dtype, dtype, True)
    whole, split = plan.forward(problem), plan.forward(problem, idle)
    assert split.split <= min(max(idle, 1), 8)
    assert split.threads * split.split == whole.threads
    assert split.threads % 32 == 0
    changed = dict(set(split.source.constants) - set(whole.source.constants))
    assert set(changed) <= {"SPLIT"}


@pytest.mark.parametrize("name", CARDS)
def test_only_hopper_splits_a_token_over_a_cluster(name):
    loaded, x = [], inputs(1, 7168, 8)

    def kernel(source, _):
        loaded.append(source.path)
        return SimpleNamespace(launch=lambda *_, **__: None)

    facts = CARDS[name]
    card = SimpleNamespace(**facts._asdict(), is_portable=facts.is_portable, kernel=kernel)
    kernels.mix(card, weights_of(x), [x.blocks.transpose(0, 1)], x.delta, (1, 1, 1))([0] * 6)
    assert loaded == [(plan.FORWARD_SPLIT if name == "H100" else plan.FORWARD).path]


@needs_compiler
def test_a_cluster_exchanges_its_sums_without_a_fence():
    code = cubin(plan.forward(plan.Problem(7168, 9, BF16, BF16, True), 132).source, "sm_90a")
    found = opcodes(code, "forward")
    assert stack_bytes(code) == 0
    assert not undefined_registers(code)
    assert sum(op.startswith("STAS") for op in found) == 2 * 7
    assert not any(op.startswith("MEMBAR") for op in found)


@needs_compiler
def test_the_kernel_that_keeps_the_scores_has_one_narrow_store():
    problem = plan.Problem(7168, 9, BF16, BF16, True, keeps_scores=True)
    code = cubin(plan.forward(problem).source, "sm_90a")
    assert stack_bytes(code) == 0
    assert not undefined_registers(code)
    assert sum(op.startswith("STG") and ".128" not in op for op in opcodes(code, "forward")) == 1


@needs_compiler
@on_every_card("attnres")
def test_machine_code_of_kimi_k3(card):
    problem = plan.Problem(7168, 9, BF16, BF16, True)
    code = cubin(plan.forward(problem).source, card.architecture)
    found = opcodes(code, "forward")
    assert stack_bytes(code) == 0
    assert not undefined_registers(code)
    assert all(".128" in op for op in found if op.startswith(("LDG", "STG")))
    assert sum(op.startswith("BAR") for op in found) == 2
    arithmetic = next(i for i, op in enumerate(found) if op in ("FADD", "FMUL", "FFMA"))
    assert sum(op.startswith("LDG") for op in found[:arithmetic]) == 2 * (9 + 3)  # all but the gain

    launch = plan.backward(problem, True, card.shared_bytes)
    code = cubin(launch.source, card.architecture)
    assert launch.shared + static_shared_bytes(code) <= card.shared_bytes
    found = opcodes(code, "backward")
    assert stack_bytes(code) <= 32
    assert not undefined_registers(code)
    assert all(".128" in op for op in found if op.startswith(("LDG", "STG")))
    assert sum(op.startswith("LDG") and "CONSTANT" not in op for op in found) == 2 * (9 + 1)


@needs_compiler
@pytest.mark.parametrize(
    "problem",
    [plan.Problem(16384, 65, F32, F32, True), plan.Problem(7168, 4, BF16, F32, False)],
    ids=["largest", "unaligned"],
)
def test_other_shapes_keep_their_rows_in_registers(problem):
    for launch in plan.forward(problem), plan.backward(problem, True, AMPERE_SHARED):
        assert stack_bytes(cubin(launch.source, "sm_90a")) <= 64
