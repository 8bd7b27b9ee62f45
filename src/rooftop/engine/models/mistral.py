"""Mistral without a sliding window."""

from .config import Config
from .model import Model, read_decoder, refuse_window


def describe(config: Config) -> Model:
    config = config.with_defaults(
        num_hidden_layers=32,
        hidden_size=4096,
        num_attention_heads=32,
        num_key_value_heads=8,
        intermediate_size=14336,
        vocab_size=32000,
        max_position_embeddings=131072,
        eos_token_id=2,
        sliding_window=4096,
    )
    model = read_decoder(config)
    refuse_window(config, model)
    return model
