import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rooftop.engine.cuda.config import Op

from ..checkpoints import CASES, VOCABULARY, model_of, random_ids, random_model
from ..emulator import KERNELS, SLOW_KERNELS
from .executors import EVERYWHERE, engine_on, executor_of, poison
from .judge import Judge

IDS = random_ids(270)
ON_GPU = pytest.param("torch-on-gpu", marks=pytest.mark.gpu)


@functools.cache
def judge_of(case):
    return Judge(model_of(case), IDS)


@pytest.mark.parametrize("where", ["float32", *EVERYWHERE, ON_GPU])
@pytest.mark.parametrize("case", CASES)
def test_logits_meet_the_rule(case, where):
    with engine_on(where, model_of(case)) as engine:
        poison(engine)
        logits = engine.logits(IDS)
        assert logits.shape == (len(IDS), VOCABULARY)
        assert (logits.dtype, logits.device) == (torch.float32, engine.device)
    judge_of(case).check(where, logits)


@pytest.mark.parametrize("where", ["float32", *SLOW_KERNELS])
def test_a_context_of_more_spans_than_one_fold_takes(where):
    model, ids = model_of("qwen3-wide-heads"), random_ids(1200)
    if where == "emulated":
        least = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        model = random_model(CASES["qwen3-wide-heads"] | least)
    with engine_on(where, model) as engine:
        Judge(model, ids).check(where, engine.logits(ids))


@pytest.mark.parametrize("where", SLOW_KERNELS)
@settings(max_examples=4)
@given(
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 9),
    head_size=st.sampled_from([8, 20, 48, 80, 96]),
    hidden=st.integers(24, 140) | st.just(1160),
    inner=st.integers(9, 150),
    vocabulary=st.integers(40, 300),
)
def test_any_shape(where, kv_heads, group, head_size, hidden, inner, vocabulary):
    shape = {
        "num_hidden_layers": 1,
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * group,
        "head_dim": head_size,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
    }
    model, ids = random_model(CASES["qwen3"] | shape), random_ids(200, vocabulary=vocabulary)
    with engine_on(where, model) as engine:
        Judge(model, ids).check(where, engine.logits(ids))


@pytest.mark.parametrize("where", ["float32", *KERNELS])
def test_activations_beyond_the_range_of_fp16(where):
    model = copy.deepcopy(model_of("llama"))
    model.model.layers[0].mlp.up_proj.weight.mul_(2.0**18)
    with engine_on(where, model) as engine:
        Judge(model, IDS).check(where, engine.logits(IDS))


def other_epsilon(model):
    model.config.rms_norm_eps = 0.1


def other_rope(model):
    model.config.rope_parameters = {"rope_type": "linear", "rope_theta": 500.0, "factor": 32.0}


def dropped_bias(model):
    model.model.layers[1].self_attn.q_proj.bias.zero_()


@pytest.mark.parametrize("where", ["float32", *EVERYWHERE])
@pytest.mark.parametrize("fault", [other_epsilon, other_rope, dropped_bias])
def test_the_rules_catch_a_fault(fault, where):
    model = copy.deepcopy(model_of("qwen2"))
    fault(model)
    with engine_on(where, model) as engine:
        assert not judge_of("qwen2").accepts(where, engine.logits(IDS))


@pytest.mark.parametrize("where", ["float32", *EVERYWHERE])
def test_the_rules_catch_a_window_off_by_one(where):
    """This model has no window, so the judge gets one that hides one key from one token."""
    model = random_model(CASES["mistral"])
    model.model.embed_tokens.weight[0].mul_(8)  # so that this key is noticed
    ids = [0, *IDS[:199]]
    with engine_on(where, model) as engine:
        logits = engine.logits(ids)
    verdicts = []
    for window in (len(ids), len(ids) - 1):
        model.config.sliding_window = window
        verdicts.append(Judge(model, ids).accepts(where, logits))
    assert verdicts == [True, False]


@pytest.mark.parametrize("case", ["llama-biases", "qwen3-wide-heads"])
def test_every_tensor_moves_the_logits(case):
    for name, _ in model_of(case).named_parameters():
        model = copy.deepcopy(model_of(case))
        model.get_parameter(name).zero_()
        with engine_on("float32", model) as engine:
            assert not judge_of(case).accepts("float32", engine.logits(IDS)), name


@pytest.mark.parametrize("where", KERNELS)
def test_a_tied_output_layer_is_stored_once(where):
    with engine_on(where, model_of("llama")) as engine:
        phases = executor_of(engine).kernel.arguments.program
        assert len({p.matrix.data for p in phases if p.op in (Op.EMBED, Op.HEAD)}) == 1


@pytest.mark.parametrize("where", ["float32", "torch"])
def test_decoding_follows_the_judge(where):
    model, prompt = model_of("qwen2"), IDS[:30]
    with engine_on(where, model) as engine:
        done = engine.generate(prompt, max_tokens=40, logprobs=True, ignore_eos=True)
    truth = model(torch.tensor([prompt + done.token_ids])).logits[0, 29:-1].log_softmax(-1)
    chosen = truth[range(40), done.token_ids]
    tolerance = 1e-4 if where == "float32" else 0.1
    assert done.logprobs == pytest.approx(chosen.tolist(), abs=tolerance)
    assert (truth.amax(-1) - chosen).max() <= tolerance
