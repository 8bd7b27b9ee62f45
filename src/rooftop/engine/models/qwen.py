"""Qwen2, Qwen2.5 and Qwen3."""

from dataclasses import replace

from .config import Config, refuse
from .model import Model, read_decoder, refuse_window


def describe_qwen2(config: Config) -> Model:
    return replace(_read(config), qkv_bias=True)  # no key says so


def describe_qwen3(config: Config) -> Model:
    bias = config.flag("attention_bias")
    model = _read(config.with_defaults(head_dim=128))
    return replace(model, qkv_bias=bias, out_bias=bias, head_norm=True)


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
    kinds = config.get("layer_types")
    if kinds is None:
        has_window = config.count("max_window_layers", 28, low=0) < model.layers
    elif not isinstance(kinds, list):
        config.reject("layer_types", "a list")
    else:
        has_window = "sliding_attention" in kinds
        for kind in kinds:
            if kind not in ("full_attention", "sliding_attention"):
                refuse("layer_types", kind)
    if has_window and config.flag("use_sliding_window"):
        refuse_window(config, model)
    return model
