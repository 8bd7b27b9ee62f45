"""Qwen3.5 to 3.8 and Qwen3-Next, in which most layers have a Gated DeltaNet and no attention."""

from dataclasses import replace

from ..config import Config, refuse
from ..model import Attention, DeltaNet, Model
from ..names import UNUSED, Names
from ..readers import read_decoder, read_kinds
from .qwen import with_sparse_layers

LINEAR = "linear_attention"
NAMES = Names(unused=(*UNUSED, r"model\.visual\..*"), draft_head="model.mtp.")
COMMON = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}


def describe(config: Config) -> Model:
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 4}
    return _read(config.with_defaults(**COMMON | sizes, num_hidden_layers=32))


def describe_moe(config: Config) -> Model:
    """This family ignores the keys with which Qwen3-Next keeps some layers dense."""
    config = config.with_defaults(**COMMON, num_hidden_layers=40, num_experts_per_tok=8)
    fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    config = config.overridden(**fixed, intermediate_size=1)
    return _with_experts(_read(config), config, 256)


def describe_next(config: Config) -> Model:
    sizes = {"vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48}
    config = config.with_defaults(**COMMON | sizes, num_experts_per_tok=10, norm_topk_prob=True)
    return _with_experts(_read(config, is_interleaved=True), config, 512)


def _read(config: Config, is_interleaved: bool = False) -> Model:
    if not config.flag("attn_output_gate", True):
        refuse("attn_output_gate", False)
    for key in "output_gate_type", "hidden_act":  # the latter follows the convolution too
        if config.get(key, "silu") not in ("silu", "swish"):
            refuse(key, config.get(key))
    model, bias = read_decoder(config, partial_rope=True), config.flag("attention_bias")
    interval = config.count("full_attention_interval", 4)
    is_linear = read_kinds(config, LINEAR, [(n + 1) % interval > 0 for n in range(model.layers)])
    if all(is_linear):
        config.reject("layer_types", "a list with at least one full_attention")
    recurrent = _read_delta_net(config, is_interleaved)

    def mixer(number: int, attention: Attention) -> Attention | DeltaNet:
        return recurrent if is_linear[number] else replace(attention, norm="head", is_gated=True)

    model = model.with_attention(mixer)
    return replace(model, qkv_bias=bias, out_bias=bias, gain_offset=1, names=NAMES)


def _read_delta_net(config: Config, is_interleaved: bool) -> DeltaNet:
    key_heads = config.count("linear_num_key_heads", 16)
    if (heads := config.count("linear_num_value_heads", 32)) % key_heads:
        config.reject("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
    return DeltaNet(
        heads=heads,
        key_heads=key_heads,
        key_size=config.count("linear_key_head_dim", 128),
        value_size=config.count("linear_value_head_dim", 128),
        taps=config.count("linear_conv_kernel_dim", 4),
        is_interleaved=is_interleaved,
    )


def _with_experts(model: Model, config: Config, default_count: int) -> Model:
    config = config.with_defaults(moe_intermediate_size=512)
    key, inner = "shared_expert_intermediate_size", config.count("moe_intermediate_size")
    if (shared := config.count(key, 512, low=0)) != inner:
        refuse(key, shared, f": it must equal moe_intermediate_size, which is {inner}")
    return with_sparse_layers(model, config, default_count, has_shared=True)
