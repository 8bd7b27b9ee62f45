"""Qwen3.5's recurrent layers: the faults that other engines have had, and the same bits."""

import copy
import functools
import random
from dataclasses import replace

import pytest
import torch
import transformers

from rooftop import Launch, Sampling
from rooftop.engine.cuda.config import shape_of
from rooftop.engine.models import describe
from rooftop.engine.program import compile_program

from ..checkpoints import HYBRIDS, model_of, random_ids, random_model
from ..emulator import EMULATED, GPU, KERNELS, on_kernels
from ..quantised_checkpoints import Scheme, save_mixed
from . import test_masks
from .executors import engine_on, executor_of, poison
from .judge import Judge
from .test_adapters import IDS as ADAPTED_IDS
from .test_adapters import judged, with_lora
from .test_checkpoint import edit_tensors
from .test_families import IDS, judge_of, logits_of
from .test_overlap import widened
from .test_same_bits import alone, requests_of

SHORT = Sampling(max_tokens=3, temperature=1, seed=0, logprobs=True, ignore_eos=True)
SMALL = pytest.param("small", marks=EMULATED.marks)


@functools.cache
def brief_model():
    """It has one layer of each kind, and pages of 16 positions. The emulator is slow."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 160}
    return random_model(HYBRIDS["qwen3.5"] | layers | heads)


def model_for(where):
    return model_of("wide-hybrid") if where == "gpu" else brief_model()


@pytest.mark.parametrize("where", [*KERNELS, SMALL])
def test_no_cut_of_a_prompt_changes_a_bit(where):
    """Chunks of up to 16 go through the persistent kernel, and longer ones through the scan."""
    ids, chunks = random_ids(38), [2, 16, 17, 35]
    if where == "gpu":
        ids, chunks = random_ids(300), [1, 2, 3, 7, 16, 17, 33, 100, 299]
    with engine_on(where, model_for(where)) as engine:
        poison(engine)
        whole = engine.logits(ids)
        launches = [Launch(chunk=chunk) for chunk in chunks[-2 if where == "small" else 0 :]]
        for launch in *launches, Launch(chunk=13, per_phase=True, blocks=2):
            executor_of(engine).configure(launch)
            poison(engine)
            assert torch.equal(engine.logits(ids), whole), launch
    if where != "gpu":  # whose model has routers that tie, and is judged below
        truth = model_for(where)(torch.tensor([ids])).logits[0]
        assert (whole - truth).norm() < 0.03 * truth.norm()


@pytest.mark.gpu
def test_published_heads_and_experts_meet_the_rule():
    model = model_of("wide-hybrid")
    Judge(model, IDS).check("gpu", logits_of(model, "gpu"))


@pytest.mark.parametrize(("where", "narrow_rows"), on_kernels([4, 1]))
def test_no_batch_changes_a_bit(where, narrow_rows):
    """With one narrow row, prompts of a few tokens and decoding rows share passes."""
    lengths, sizes = [1, 2, 3, 9, 4], [2, 5]
    if where == "gpu":
        lengths, sizes = [1, 2, 3, 9, 4, 130, 17, 64] * 5, [2, 3, 4, 5, 17, 40]
    prompts, samplings = requests_of(lengths, 20 if where == "gpu" else 2)
    with engine_on(where, model_for(where)) as engine:
        expected = alone(engine, prompts, samplings)
        widened(engine, narrow_rows)
        for size in sizes:
            poison(engine)
            assert engine.generate_batch(prompts[:size], samplings[:size]) == expected[:size]
        scores = engine.score(prompts[3] + expected[3].token_ids)
    assert scores[len(prompts[3]) - 1 :] == expected[3].logprobs


@pytest.mark.parametrize("chunk", [None, 16, 31])
@pytest.mark.parametrize("where", ["float32", *KERNELS])
def test_a_hit_gives_the_bits_of_a_cold_run_on_both_sides_of_a_snapshot(where, chunk):
    """A snapshot is left within a chunk, between two, and a token into one."""
    ids, other = random_ids(40), random_ids(40, 1)
    prompts = [ids[:33], [*ids[:32], 5, 6], ids[:32], [*ids[:31], 5, 6]]
    prompts = prompts[:3] if where == "emulated" else prompts
    with engine_on(where, model_for(where), True, launch=Launch(chunk=chunk)) as engine:
        cold = [engine.generate(p, SHORT, cache_salt=str(n)) for n, p in enumerate(prompts)]
        poison(engine)
        engine.generate_batch([ids, other], SHORT)
        warm = [engine.generate(prompt, SHORT) for prompt in prompts]
    assert [done.cached_tokens for done in warm] == [32, 32, 0, 16][: len(prompts)]
    for hit, miss in zip(warm, cold, strict=True):
        assert hit.token_ids == miss.token_ids
        assert hit.logprobs == pytest.approx(miss.logprobs, abs=1e-5 * (where == "float32"), rel=0)


@pytest.mark.parametrize("where", KERNELS)
def test_preemption_and_sleep_change_no_bit(where):
    """Five pages of 16 positions, and two sequences that both grow into a third."""
    prompts, sampling = [random_ids(29, seed) for seed in range(2)], replace(SHORT, max_tokens=6)
    with engine_on(where, model_for(where), True, kv_tokens=80, launch=Launch(steps=1)) as engine:
        expected = [engine.generate(prompt, sampling) for prompt in prompts]
        engine.sleep()
        engine.wake()
        assert engine.generate_batch(prompts, sampling) == expected
        assert engine.stats().preemptions == 1


@pytest.mark.parametrize(("where", "narrow_rows"), on_kernels([16, 1], test_masks.QUEUEING))
def test_a_token_that_missed_its_mask_enters_the_state_once(where, narrow_rows, before_masks):
    prompts = [random_ids(35), [9]]
    samplings = [test_masks.DIGITS, test_masks.FREE]
    with test_masks.engine_on(where, brief_model()) as engine:
        expected = alone(engine, prompts, samplings)
        poison(widened(engine, narrow_rows))
        late = engine.stats().late_masks
        before_masks.append(test_masks.until_a_miss(engine, random.Random(1)))
        assert engine.generate_batch(prompts, samplings) == expected
        assert engine.stats().late_masks > late


@pytest.mark.parametrize("where", ["torch", GPU])
@pytest.mark.parametrize(
    ("tensor", "fault"),
    [
        ("linear_attn.norm.weight", lambda t: t + 1),
        ("input_layernorm.weight", lambda t: t - 1),
        ("linear_attn.conv1d.weight", lambda t: t.flip(2)),
        ("linear_attn.A_log", lambda t: t.flip(0)),
        ("linear_attn.dt_bias", lambda t: t + 1),
        ("linear_attn.in_proj_b.weight", torch.neg),
    ],
)
def test_the_rule_catches_a_planted_fault(where, tensor, fault):
    model = copy.deepcopy(model_of("qwen3.5"))
    weights = model.model.layers[0].get_parameter(tensor)
    weights.copy_(fault(weights))
    assert not judge_of("qwen3.5").accepts(where, logits_of(model, where))


@pytest.mark.parametrize(
    ("family", "case"), [("qwen3_5", "qwen3.5"), ("qwen3_5_moe", "qwen3.5-moe")]
)
def test_a_checkpoint_as_published_with_its_vision_tower_and_draft_head(family, case, tmp_path):
    text = model_of(case)
    eyes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    settings = text.config.to_dict()
    settings["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=settings,
        vision_config=eyes | {"out_hidden_size": 72, "num_position_embeddings": 4},
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    assert (
        b"model.language_model.layers.0.linear_attn"
        in (tmp_path / "model.safetensors").read_bytes()
    )
    edit_tensors(
        tmp_path, lambda tensors: tensors | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(2)}
    )
    truth = whole(torch.tensor([IDS[:20]])).logits[0]
    for source in tmp_path, whole:
        torch.testing.assert_close(logits_of(source, ids=IDS[:20]), truth, atol=2e-4, rtol=0)


@pytest.mark.parametrize("where", ["float32", *KERNELS])
def test_a_shared_expert_in_another_format_leaves_the_others_quantised(where, tmp_path, caplog):
    """As published, the rates are not quantised either. The twin has all its experts together."""
    settings = HYBRIDS["qwen3.5-moe"] | {"num_experts": 8, "hidden_size": 64}
    schemes = {r".*(\.experts\..*|in_proj_(qkv|z)|out_proj)$": Scheme("int4", 32)}
    twin, results = save_mixed(random_model(settings), tmp_path, schemes), []
    for source in tmp_path, twin:
        with engine_on(where, source) as engine:
            results.append(torch.cat([engine.logits(random_ids(count)) for count in (3, 35)]))
            experts = executor_of(engine).program.model.stack[0].experts
            assert experts.has_shared_aside == (source is tmp_path) != experts.has_shared
    assert "dequantised" not in caplog.text
    torch.testing.assert_close(*results, atol=1e-5 * (where == "float32"), rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_on_all_linear_layers_is_merged():
    model = with_lora("qwen3.5", target_modules="all-linear")
    with engine_on("float32", model) as engine:
        torch.testing.assert_close(engine.logits(ADAPTED_IDS), judged(model), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"hidden_act": "gelu_new"},
        {"layer_types": ["linear_attention"] * 2},
        {"layer_types": ["sliding_attention", "full_attention"]},
        {"linear_num_key_heads": 2},
        {"shared_expert_intermediate_size": 48},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(change):
    (key,) = change
    with pytest.raises(ValueError, match=key.replace("key_heads", "value_heads")):
        describe(HYBRIDS["qwen3.5-moe"] | change, {})


def test_other_sizes_of_heads_run_only_on_pytorch():
    sizes = {"linear_key_head_dim": 24, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 3}
    model = random_model(HYBRIDS["qwen3-next"] | sizes)
    Judge(model, IDS).check("float32", logits_of(model))
    with pytest.raises(ValueError, match="linear_key_head_dim is 24, and the kernel needs 128"):
        shape_of(compile_program(describe(HYBRIDS["qwen3-next"] | sizes, {})))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_absent_keys_have_the_defaults_of_transformers(family):
    stated = describe(transformers.AutoConfig.for_model(family).to_dict(), {})
    assert describe({"model_type": family}, {}) == stated
    assert shape_of(compile_program(stated)).state_bytes > stated.recurrence.state_bytes
