"""Phases that start before the fence. With hints that always say "go", nearly all read too soon."""

import pytest
import torch

from rooftop import Launch
from rooftop.bench.shapes import NAMED_SHAPES
from rooftop.engine.cuda.decode.handovers import plan_handovers
from rooftop.engine.cuda.decode.structs import Flag
from rooftop.engine.cuda.weights.layout import padded_size
from rooftop.engine.models import describe
from rooftop.engine.program import Buffer, Product, compile_program

from ..checkpoints import CASES, MORE_CASES, WIDE_CASES, model_of, random_model
from ..emulator import GPU, KERNELS, on_kernels
from .executors import engine_on, executor_of
from .test_same_bits import requests_of

ON_CPU = ["llama", "qwen3-moe", "qwen3-next", "gemma4-26b", "gpt-oss"]
OTHERS = [case for case in ("qwen3", *MORE_CASES, *WIDE_CASES) if case not in ON_CPU]


def with_false_hints(engine):
    executor = executor_of(engine)

    def launch(launch=executor.kernel.launch):
        executor._mailbox.buffers["arrivals"].view(torch.int32)[1].fill_(1 << 30)
        launch()

    executor.kernel.launch = launch
    return executor


def answers_of(engine, max_tokens):
    """Steps of one row, of a few, and of more than eight."""
    prompts, samplings = requests_of([1, 2, 7], max_tokens)
    return [engine.generate_batch(prompts[:count], samplings[:count]) for count in (1, 3)]


def fenced_answers(engine, max_tokens):
    executor_of(engine).configure(Launch(per_phase=True))
    answers = answers_of(engine, max_tokens)
    executor_of(engine).configure(Launch())
    return answers


@pytest.mark.parametrize(("where", "case"), [*on_kernels(ON_CPU), *on_kernels(OTHERS, [GPU])])
def test_false_hints_change_no_bit(where, case):
    max_tokens = 20 if where == "gpu" else 2
    with engine_on(where, model_of(case)) as engine:
        expected = fenced_answers(engine, max_tokens)
    # Only packed weights are not zero in their padding.
    with engine_on(where, model_of(case), weight_format="packed", drafter="auto") as engine:
        with_false_hints(engine)
        for _ in range(20 if where == "gpu" else 1):
            assert answers_of(engine, max_tokens) == expected


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("label", ["qkv", "attention", "attention_out", "gate_up", "down"])
def test_they_do_where_an_input_is_not_blanked(where, label):
    with engine_on(where, model_of("llama")) as engine:
        expected, executor = fenced_answers(engine, 4), with_false_hints(engine)
        phases = zip(executor.program.phases, executor.kernel.arguments.program, strict=True)
        for encoded in (encoded for phase, encoded in phases if phase.label == label):
            encoded.blanked = 0
        assert any(answers_of(engine, 4) != expected for _ in range(20))


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("matrix", ["self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj"])
def test_a_real_nan_is_not_taken_for_a_missing_input(where, matrix):
    """It has the very bits of a blank."""
    model = random_model(CASES["llama"])
    model.model.layers[0].get_submodule(matrix).weight.view(torch.int32)[0, 0] = -1
    with engine_on(where, model) as engine:
        with_false_hints(engine)
        for _ in range(100 if where == "gpu" else 1):
            with pytest.raises(RuntimeError, match="NaN"):
                engine.generate([5, 6], max_tokens=2)


@pytest.mark.parametrize(
    ("shape", "fenced"),
    [
        ("Llama-3.1-8B", set()),
        ("Qwen3-30B-A3B", set()),
        ("gpt-oss-20b", set()),
        ("Qwen3.5-35B-A3B", {"recurrence"}),
        ("Gemma-4-26B-A4B", {"join", "attention", "gate_up", "dense_down"}),
        ("OLMoE-1B-7B", {"attention"}),
    ],
)
def test_nearly_all_phases_start_early(shape, fenced):
    phases = compile_program(describe(NAMED_SHAPES[shape], {})).phases
    plans = zip(phases, plan_handovers(phases), strict=True)
    assert {p.label for p, plan in plans if p.layer and Flag.EARLY not in plan.flags} == fenced


def test_a_blank_covers_the_padding_where_a_wider_product_has_written():
    phases = compile_program(describe(MORE_CASES["gemma4-e2b"], {})).phases
    found = {
        (8 * plan.blanked, padded_size(phase)[1])
        for phase, plan in zip(phases, plan_handovers(phases), strict=True)
        if isinstance(phase, Product) and phase.reads is Buffer.GATED and plan.blanked
    }
    assert found == {(128, 128), (256, 256)}
