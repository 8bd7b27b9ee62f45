"""Llama 2 and 3, TinyLlama, SmolLM2 and SmolLM3."""

from dataclasses import replace

from ..config import Config
from ..model import Model
from ..readers import read_decoder, read_sliding, with_window


def describe(config: Config) -> Model:
    config = config.with_defaults(
        num_hidden_layers=32,
        hidden_size=4096,
        num_attention_heads=32,
        intermediate_size=11008,
        vocab_size=32000,
        max_position_embeddings=2048,
        eos_token_id=2,
    )
    return replace(
        read_decoder(config),
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
    )


def describe_smollm3(config: Config) -> Model:
    """Describes a Llama in which some layers have no RoPE."""
    config = config.with_defaults(
        num_hidden_layers=36,
        hidden_size=2048,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=128256,
        max_position_embeddings=32768,
        rope_theta=2e6,
        tie_word_embeddings=True,
        eos_token_id=128001,
    )
    model = describe(config)
    period = config.count("no_rope_layer_interval", 4)
    # Despite the key's name, 1 marks a layer with RoPE.
    turns = config.counts("no_rope_layers") or [(n + 1) % period for n in range(model.layers)]
    if len(turns) < model.layers:
        config.reject("no_rope_layers", f"a list of {model.layers} zeros and ones")
    model = model.with_attention(lambda n, a: a if turns[n] else replace(a, rope=None))
    slides = config.flag("use_sliding_window")
    sliding = read_sliding(config, [slides and not turns[n] for n in range(model.layers)])
    return with_window(model, config, sliding)
