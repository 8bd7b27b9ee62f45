"""config.json to a model description."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rooftop.bench.shapes import SHAPES
from rooftop.engine.capacity import Budget, choose_capacity
from rooftop.engine.cuda.config import shape_of
from rooftop.engine.models import FAMILIES, describe
from rooftop.engine.program import compile_program
from rooftop.engine.weights.dialects import dialect_of

from ..checkpoints import CASES, LINEAR, LLAMA3, MORE_CASES, SHORT, WINDOW, YARN

ALL = CASES | MORE_CASES


def judged_config(settings):
    return transformers.AutoConfig.for_model(**copy.deepcopy(settings))


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(family):
    sparse = {"model_type": family}
    assert describe(sparse, {}) == describe(judged_config(sparse).to_dict(), {})


@pytest.mark.parametrize("settings", [*CASES.values(), *SHAPES.values()], ids=[*CASES, *SHAPES])
def test_a_program_uses_exactly_the_tensors_of_transformers(settings):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(judged_config(settings))
    program = compile_program(describe(settings, {}))
    expected = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    assert {tensor.name: tensor.shape for tensor in program.tensors()} == expected


@pytest.mark.parametrize("case", MORE_CASES)
def test_what_transformers_saves_describes_the_same_model(case):
    saved = json.loads(judged_config(MORE_CASES[case]).to_json_string())
    assert describe(saved, {}) == describe(MORE_CASES[case], {})


GEMMA3_4B = {
    "model_type": "gemma3",
    "text_config": {
        "hidden_size": 2560,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "rope_local_base_freq": 5000.0,
        "rope_theta": 2e6,
        "sliding_window_pattern": 4,
    },
}
PHI3_FIRST = {
    "model_type": "phi3",
    "max_position_embeddings": 131072,
    "rope_scaling": {"type": "yarn", "short_factor": [1.5] * 48, "long_factor": [9.0] * 48},
}


@pytest.mark.parametrize("old", [GEMMA3_4B, PHI3_FIRST], ids=["gemma3", "phi3"])
def test_a_familys_old_spellings_are_read_as_transformers_reads_them(old):
    assert describe(old, {}) == describe(judged_config(old).to_dict(), {})


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
@pytest.mark.parametrize("case", CASES)
def test_both_spellings_describe_the_same_model(case, type_key):
    new = json.loads(judged_config(CASES[case]).to_json_string(use_diff=False))
    old = {key: value for key, value in new.items() if key not in ("rope_parameters", "dtype")}
    rope = dict(new["rope_parameters"])
    old |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": "bfloat16"}
    kind = rope.pop("rope_type")
    old["rope_scaling"] = None if kind == "default" else {type_key: kind, **rope}
    wrapped = {"model_type": "llava", "text_config": old}
    assert describe(old, {}) == describe(new, {}) == describe(wrapped, {})


def test_head_dim_may_be_stated_absent_or_null():
    base = CASES["llama"]
    models = [describe(base | x, {}) for x in ({}, {"head_dim": None}, {"head_dim": 64})]
    sizes = [model.stack[0].mixer.head_size for model in models]
    assert sizes == [32, 32, 64]


LONG = {"short_factor": [1 + i / 9 for i in range(16)], "long_factor": [2.0 + i for i in range(16)]}


@pytest.mark.parametrize("context", [64, 2048, 5000])
@pytest.mark.parametrize(
    "rope",
    [
        LINEAR,
        LLAMA3 | SHORT,
        YARN | SHORT,
        YARN | SHORT | {"beta_fast": 8, "beta_slow": 0.5, "truncate": False},
        YARN | SHORT | {"mscale": 0.7, "mscale_all_dim": 1.1},
        YARN | SHORT | {"attention_factor": 0.8},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", **SHORT, **LONG},
    ],
    ids=lambda rope: "-".join(rope)[10:] + "-" + rope["rope_type"],
)
def test_rope_is_that_of_transformers_for_a_full_context(rope, context):
    settings = CASES["llama"] | {"rope_parameters": {"rope_theta": 500.0, **rope}}
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](
        judged_config(settings), seq_len=context
    )
    ours = describe(settings, {}).rope
    torch.testing.assert_close(ours.frequencies(context), frequencies, rtol=1e-6, atol=0)
    assert ours.amplitude() == pytest.approx(amplitude)


WINDOWS = {"use_sliding_window": True, "sliding_window": 16}
SECOND = ["full_attention", "sliding_attention"]


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("llama", {"model_type": "gpt2"}, "model_type = 'gpt2'.*llama, mistral"),
        ("llama", {"model_type": ["llama"]}, "model_type"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, "rope_scaling.rope_type = 'mrope'"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "differs by layer"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor must be .* it is missing"),
        ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1}}, "rope_theta must be above 1"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_size": "96"}, "hidden_size must be a whole number"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers must be at most 1024"),
        ("llama", {"num_key_value_heads": 2}, "a divisor of the 3 attention heads"),
        ("llama", {"head_dim": 33}, "even head_dim"),
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps must be a positive number"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ("llama", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("mistral", {"sliding_window": 0}, "sliding_window must be a whole number"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types must be a list of 2"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok must be at most the 8"),
        ("olmoe", {"num_experts": 10**9}, "num_experts must be at most 1024"),
        ("olmoe", {"clip_qkv": "8"}, "clip_qkv must be a positive number"),
        ("qwen3-moe", {"mlp_only_layers": 1}, "mlp_only_layers must be a list"),
        ("phi3", {"partial_rotary_factor": 0.3}, "partial_rotary_factor = 0.3"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must be a list of 2"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation = 'gelu'"),
        ("gemma3", {"rope_parameters": {"rope_theta": 9.0}}, "rope_parameters must be an object"),
        ("gemma4-e2b", {"enable_moe_block": True}, "num_experts"),
        ("gemma4-e2b", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-e2b", {"num_kv_shared_layers": 3}, "num_kv_shared_layers must be small enough"),
        ("gemma4-e2b", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input = 9"),
        ("gemma4-e2b", {"per_layer_config": {"4": {"head_dim": 8}}}, "shared KV needs one size"),
        ("gemma4-e2b", {"per_layer_config": {"5": {}}}, "keyed by layers from 0 to 4"),
        ("gemma4-e2b", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config.1.skip"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types = 'linear_attention'"),
    ],
)
def test_refusals_name_the_cause(case, change, named):
    with pytest.raises(ValueError, match=named):
        dialect_of(describe(ALL[case] | change, {}))


@pytest.mark.parametrize(
    ("case", "change", "windows"),
    [
        ("mistral", {"sliding_window": 2047}, [2047, 2047]),
        ("mistral-window", {"layer_types": SECOND}, [None, WINDOW]),
        ("mixtral", {"sliding_window": 16}, [16, 16]),
        ("qwen3", WINDOWS | {"layer_types": SECOND}, [None, 16]),
        ("qwen3-moe", WINDOWS | {"max_window_layers": 1}, [16, 16]),
        ("smollm3", WINDOWS, [None, 16]),
    ],
)
def test_which_layers_have_a_window(case, change, windows):
    assert [layer.mixer.window for layer in describe(ALL[case] | change, {}).stack] == windows


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("mistral", {"sliding_window": 2048}),
        ("qwen2", {"sliding_window": 16, "max_window_layers": 0}),
        ("qwen2", WINDOWS | {"max_window_layers": 2}),
    ],
)
def test_a_window_that_hides_nothing_passes(case, change):
    assert describe(CASES[case] | change, {}) == describe(CASES[case], {})


@pytest.mark.parametrize(
    "change",
    [{"num_hidden_layers": 112}, {"head_dim": 514}, {"vocab_size": 1 << 23}, {"num_experts": 513}],
    ids=str,
)
def test_the_kernels_limits_are_named(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} is .* the kernel's limit"):
        shape_of(
            compile_program(
                describe(ALL["olmoe" if "num_experts" in change else "llama"] | change, {})
            )
        )


@pytest.mark.parametrize(
    ("rope", "steady"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, 2048),
        ({"rope_type": "longrope", **SHORT, **LONG}, 64),
    ],
    ids=["dynamic", "longrope"],
)
def test_by_default_a_changing_rope_keeps_its_short_form(rope, steady, caplog):
    model = describe(CASES["llama"] | {"rope_parameters": rope}, {})
    program, budget = compile_program(model), Budget(1 << 40, [1], lambda _: 0)
    assert choose_capacity(program, budget).context == steady
    assert not caplog.text
    choose_capacity(program, budget, steady + 1)
    assert "uses the long form" in caplog.text


def test_custom_model_code_gets_a_warning(caplog):
    describe(CASES["llama"] | {"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, {})
    assert "custom.Model" in caplog.text


def test_rope_tables_do_not_depend_on_the_hosts_vector_instructions():
    script = """
import hashlib
from rooftop.bench.shapes import SHAPES
from rooftop.engine.models import describe
for shape in SHAPES.values():
    print(hashlib.sha256(describe(shape, {}).rope.table(4096).numpy()).hexdigest())
"""
    plain, native = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | setting)
        for setting in ({"ATEN_CPU_CAPABILITY": "default"}, {})
    )
    assert len(set(plain.split())) == 3
    assert plain == native
