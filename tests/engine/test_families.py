"""Experts, windows, fused tensors and layers that differ, against transformers."""

import copy
import functools

import pytest
import torch
import transformers

from rooftop import Launch, Sampling
from rooftop.engine.models import describe
from rooftop.engine.program import compile_program

from ..checkpoints import (
    HYBRIDS,
    MORE_CASES,
    WINDOW,
    model_of,
    random_ids,
    random_model,
    with_separated_routers,
)
from ..emulator import KERNELS, SLOW_KERNELS
from .executors import engine_on, poison
from .judge import Judge
from .test_checkpoint import edit_json, edit_tensors

IDS = random_ids(270)  # more than one step of the PyTorch executor
SPARSE = [case for case, settings in MORE_CASES.items() if "num_experts_per_tok" in settings]
WINDOWED = [case for case, settings in MORE_CASES.items() if "sliding_window" in settings]


def runs(cases, wheres=("float32", "torch"), quick=()):
    """Pairs of a case and an executor. In the emulator all but the `quick` cases are slow."""
    on_gpu = [pytest.param(case, "torch-on-gpu", marks=pytest.mark.gpu) for case in cases]
    return [
        *((case, where) for case in cases for where in wheres),
        *on_gpu,
        *(
            pytest.param(case, *kernel.values, marks=kernel.marks)
            for case in cases
            for kernel in (KERNELS if case in quick else SLOW_KERNELS)
        ),
    ]


@functools.cache
def judge_of(case):
    return Judge(model_of(case), IDS)


def logits_of(model, where="float32", ids=IDS, **options):
    with engine_on(where, model, max_context=len(IDS), **options) as engine:
        poison(engine)
        return engine.logits(ids)


def changed(case, **settings):
    """The same weights under another config."""
    model = random_model(MORE_CASES[case] | settings)
    model.load_state_dict(model_of(case).state_dict())
    return model


@pytest.mark.parametrize(
    ("case", "where"),
    runs(MORE_CASES, quick=["qwen3-moe", "gemma4-e2b", "qwen3-next", "gemma4-26b", "gpt-oss"]),
)
def test_a_saved_checkpoint_meets_the_rule(case, where, tmp_path):
    model_of(case).save_pretrained(tmp_path)
    judge_of(case).check(where, logits_of(tmp_path, where))


@pytest.mark.parametrize(("case", "where"), runs(SPARSE, ["torch"], quick=["qwen3-moe"]))
def test_experts_meet_the_full_rule_where_routers_do_not_tie(case, where):
    model = with_separated_routers(model_of(case))
    Judge(model, IDS, separated=True).check(where, logits_of(model, where))


@pytest.mark.parametrize("case", [case for case in SPARSE if case != "gpt-oss"])
def test_experts_one_by_one_and_packed_give_the_same_bits(case, tmp_path):
    model_of(case).save_pretrained(tmp_path)
    assert b"experts.0." in (tmp_path / "model.safetensors").read_bytes()
    assert any(tensor.ndim == 3 for tensor in model_of(case).state_dict().values())
    assert torch.equal(logits_of(tmp_path, ids=IDS[:20]), logits_of(model_of(case), ids=IDS[:20]))


@pytest.mark.parametrize("chunk", [1, 16])
@pytest.mark.parametrize("case", ["olmoe", "qwen2-window", "gemma4-e2b", "qwen3-next"])
def test_short_steps_on_both_sides_of_the_window(case, chunk):
    ids = IDS[: WINDOW + 13]
    logits = logits_of(model_of(case), ids=ids, launch=Launch(chunk=chunk))
    torch.testing.assert_close(logits, judge_of(case).truth[: len(ids)], atol=2e-4, rtol=0)


@pytest.mark.parametrize("case", ["qwen3-moe", "gemma4-e2b", "qwen3.5"])
def test_a_batch_decodes_as_the_judge_does(case):
    prompts = [IDS[:length] for length in (3, WINDOW - 2, WINDOW + 1)]
    with engine_on("float32", model_of(case)) as engine:
        done = engine.generate_batch(
            prompts, Sampling(max_tokens=4, logprobs=True, ignore_eos=True)
        )
    for prompt, each in zip(prompts, done, strict=True):
        truth = model_of(case)(torch.tensor([prompt + each.token_ids])).logits[0, -5:-1]
        assert each.logprobs == pytest.approx(truth.log_softmax(-1).amax(-1).tolist(), abs=1e-4)


@pytest.mark.parametrize(("case", "where"), runs(WINDOWED, ["torch"]))
def test_the_rules_catch_a_window_off_by_one(case, where):
    for window in (WINDOW - 1, WINDOW + 1):
        logits = logits_of(changed(case, sliding_window=window), where)
        assert not judge_of(case).accepts(where, logits)


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("mixtral", {"num_experts_per_tok": 3}),
        ("olmoe", {"clip_qkv": None}),
        ("phi3-partial", {"original_max_position_embeddings": 512}),
        ("smollm3", {"no_rope_layer_interval": 3}),
        ("gemma3", {"query_pre_attn_scalar": 32}),
        ("gemma3", {"hidden_activation": "silu"}),
        ("qwen3-next", {"norm_topk_prob": True}),
        ("qwen3.5", {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5}}),
        ("gemma4-26b", {"top_k_experts": 2}),
        ("gpt-oss", {"swiglu_limit": 7.0}),
        ("gpt-oss", {"swiglu_alpha": 2.0}),
        ("gemma4-31b", {"final_logit_softcapping": None}),
    ],
    ids=str,
)
def test_the_rules_catch_a_changed_setting(case, fault):
    assert not judge_of(case).accepts("torch", logits_of(changed(case, **fault), "torch"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    ["olmoe", "phi3", "gemma3", "gemma4-e2b", "gemma4-31b", "gemma4-26b", "gpt-oss", *HYBRIDS],
)
def test_every_tensor_moves_the_logits(case):
    for name in model_of(case).state_dict():
        model = copy.deepcopy(model_of(case))
        model.state_dict()[name].mul_(0.5)
        assert not judge_of(case).accepts("float32", logits_of(model)), name


@pytest.mark.parametrize(
    "case", ["olmoe", "phi3", "gemma3", "gemma4-e2b", "qwen3.5-moe", "gpt-oss"]
)
def test_an_update_in_two_parts_gives_the_new_models_bits(case):
    new = random_model(MORE_CASES[case], seed=1)
    tensors = list(new.state_dict().items())
    with engine_on("float32", model_of(case), max_context=len(IDS)) as engine:
        for part in (tensors[::2], tensors[1::2]):
            engine.update_weights(dict(part))
        assert torch.equal(engine.logits(IDS[:20]), logits_of(new, ids=IDS[:20]))


@pytest.mark.parametrize(("family", "case"), [("gemma3", "gemma3"), ("gemma4", "gemma4-e2b")])
def test_gemma_inside_its_multimodal_model(family, case, tmp_path):
    text = model_of(case)
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    eyes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16}
    config = transformers.AutoConfig.for_model(
        family, text_config=text.config.to_dict(), vision_config=eyes
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert torch.equal(logits_of(tmp_path, ids=IDS[:20]), logits_of(text, ids=IDS[:20]))


def test_gemma4_unified_is_gemma4_without_layer_embeddings():
    model = random_model(MORE_CASES["gemma4-31b"] | {"model_type": "gemma4_unified_text"})
    Judge(model, IDS).check("float32", logits_of(model))


def test_only_a_layer_that_borrows_its_kv_may_have_idle_key_weights(tmp_path):
    model_of("gemma4-e2b").save_pretrained(tmp_path)
    edit_tensors(
        tmp_path, lambda ts: ts | {"model.layers.3.self_attn.k_proj.weight": torch.ones(3)}
    )
    judge_of("gemma4-e2b").check("float32", logits_of(tmp_path))
    edit_json(tmp_path / "config.json", attention_k_eq_v=True)
    with pytest.raises(ValueError, match=r"does not use: model.layers.2.self_attn.v_proj"):
        logits_of(tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model.layers.1.mlp.experts.7.up_proj.weight": None}, "lacks .*experts.7.up_proj"),
        ({"model.layers.1.mlp.experts.12.up_proj.weight": torch.ones(2)}, "not use: .*experts.12"),
        ({"model.layers.0.mlp.experts.down_proj": torch.ones(2)}, "not use: .*experts.0.down_proj"),
    ],
)
def test_a_wrong_expert_is_named(change, named, tmp_path):
    model_of("olmoe").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | change)
    with pytest.raises(ValueError, match=named):
        logits_of(tmp_path)


@pytest.mark.parametrize("case", MORE_CASES)
def test_a_program_has_as_many_parameters_as_transformers(case):
    model = model_of(case)
    factors = sum(name.endswith("layer_scalar") for name in model.state_dict())
    program = compile_program(describe(MORE_CASES[case], {}))
    assert program.parameters() == model.num_parameters() + factors
