"""OLMoE."""

from dataclasses import replace

from ..config import Config
from ..model import Model
from ..readers import read_decoder, read_experts, with_experts


def describe(config: Config) -> Model:
    config = config.with_defaults(
        num_hidden_layers=16,
        hidden_size=2048,
        num_attention_heads=16,
        intermediate_size=2048,
        num_experts_per_tok=8,
        vocab_size=50304,
        max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        eos_token_id=50279,
    )
    bias, clip = config.flag("attention_bias"), config.number_if_any("clip_qkv")
    model = read_decoder(config).with_attention(
        lambda _, attention: replace(attention, norm="projection", clip=clip)
    )
    model = with_experts(model, read_experts(config, 64, config.flag("norm_topk_prob")))
    return replace(model, qkv_bias=bias, out_bias=bias)
