"""Llama 2 and 3, TinyLlama and SmolLM2."""

from dataclasses import replace

from .config import Config
from .model import Model, read_decoder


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
