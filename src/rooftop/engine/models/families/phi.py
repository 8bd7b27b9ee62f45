"""Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini."""

from dataclasses import replace

from ..config import Config
from ..model import Model
from ..names import Names
from ..readers import read_decoder, with_window
from ..rope import rope_key, rope_kind

NAMES = Names(fused_qkv="self_attn.qkv_proj", fused_gate_up="gate_up_proj")


def describe(config: Config) -> Model:
    config = config.with_defaults(
        num_hidden_layers=32,
        hidden_size=3072,
        num_attention_heads=32,
        intermediate_size=8192,
        vocab_size=32064,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        eos_token_id=32000,
    )
    key = rope_key(config)
    if rope_kind(rope := config.section(key)) in ("su", "yarn"):  # its names in the first releases
        config = config.overridden(**{key: rope.overridden(rope_type="longrope").values})
    return replace(with_window(read_decoder(config, partial_rope=True), config), names=NAMES)
