"""Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from ..config import Config
from ..model import Model
from ..readers import read_decoder, read_experts, read_sliding, with_window


def describe_qwen2(config: Config) -> Model:
    return replace(_read(config), qkv_bias=True)  # no key says so


def describe_qwen3(config: Config) -> Model:
    return _as_qwen3(_read(config.with_defaults(head_dim=128)), config)


def describe_qwen3_moe(config: Config) -> Model:
    config = config.with_defaults(
        num_hidden_layers=24,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_experts_per_tok=8,
        vocab_size=151936,
        max_position_embeddings=32768,
        sliding_window=4096,
    )
    model = _as_qwen3(read_decoder(config), config)
    if config.flag("use_sliding_window"):
        model = with_window(model, config)  # this family ignores max_window_layers
    return with_sparse_layers(model, config, 128)


def with_sparse_layers(
    model: Model, config: Config, default_count: int, has_shared: bool = False
) -> Model:
    experts = read_experts(config, default_count, config.flag("norm_topk_prob"), has_shared)
    inner, step = config.count("moe_intermediate_size"), config.count("decoder_sparse_step", 1)
    dense = config.counts("mlp_only_layers")
    stack = (
        layer
        if n in dense or (n + 1) % step
        else replace(layer, intermediate=inner, experts=experts)
        for n, layer in enumerate(model.stack)
    )
    return replace(model, stack=tuple(stack))


def _as_qwen3(model: Model, config: Config) -> Model:
    bias = config.flag("attention_bias")
    model = model.with_attention(lambda _, attention: replace(attention, norm="head"))
    return replace(model, qkv_bias=bias, out_bias=bias)


def _read(config: Config) -> Model:
    config = config.with_defaults(
        num_hidden_layers=32,
        hidden_size=4096,
        num_attention_heads=32,
        num_key_value_heads=32,
        intermediate_size=22016,
        vocab_size=151936,
        max_position_embeddings=32768,
        sliding_window=4096,
    )
    model = read_decoder(config)
    first = config.count("max_window_layers", 28, low=0)
    sliding = read_sliding(config, [n >= first for n in range(model.layers)])
    return with_window(model, config, sliding) if config.flag("use_sliding_window") else model
