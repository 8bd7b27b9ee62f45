"""Mistral, Ministral and Mixtral."""

from dataclasses import replace

from ..config import Config
from ..model import Model
from ..names import Names
from ..readers import read_decoder, read_experts, read_sliding, with_experts, with_window

DEFAULTS = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 32000,
    "max_position_embeddings": 131072,
    "eos_token_id": 2,
}
MIXTRAL_NAMES = Names(
    aliases=(
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w2.", ".down_proj."),
        (".w3.", ".up_proj."),
    )
)


def describe(config: Config) -> Model:
    config = config.with_defaults(**DEFAULTS, sliding_window=4096)
    model = read_decoder(config)
    return with_window(model, config, read_sliding(config, [True] * model.layers))


def describe_mixtral(config: Config) -> Model:
    config = config.with_defaults(
        **DEFAULTS, rms_norm_eps=1e-5, rope_theta=1e6, num_experts_per_tok=2
    )
    model = replace(with_window(read_decoder(config), config), names=MIXTRAL_NAMES)
    return with_experts(model, read_experts(config, 8, normalised=True))
