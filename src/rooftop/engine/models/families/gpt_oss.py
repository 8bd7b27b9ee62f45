"""gpt-oss: sinks, a window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace

from ..config import Config
from ..model import ClampedGate, Model
from ..names import Names
from ..readers import read_decoder, read_experts, read_sliding, with_experts, with_window

NAMES = Names(router="mlp.router", gate_up=("gate_up_proj",), transposes_experts=True)
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def describe(config: Config) -> Model:
    config = config.with_defaults(
        num_hidden_layers=36,
        hidden_size=2880,
        intermediate_size=2880,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        num_experts_per_tok=4,
        vocab_size=201088,
        max_position_embeddings=131072,
        sliding_window=128,
        rms_norm_eps=1e-5,
        rope_theta=150_000.0,
    )
    if config.get("rope_parameters") is None:
        config = config.overridden(rope_parameters=YARN)
    model = read_decoder(config.overridden(hidden_act="silu"))  # the family ignores that key
    sliding = read_sliding(config, [n % 2 == 0 for n in range(model.layers)])
    model = with_window(model, config, sliding)
    model = model.with_attention(lambda _, attention: replace(attention, has_sinks=True))
    model = with_experts(model, read_experts(config, 128, normalised=True))
    gate = ClampedGate(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
    bias = config.flag("attention_bias", True)
    return replace(model, activation=gate, qkv_bias=bias, out_bias=bias, mlp_bias=True, names=NAMES)
