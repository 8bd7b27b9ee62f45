"""The text models of Gemma 3 and Gemma 4."""

import math
from dataclasses import replace

from ..config import Config, refuse
from ..model import Attention, Layer, Model
from ..names import UNUSED, LayerEmbeddingNames, Names, TwoBranchNames
from ..readers import (
    FULL,
    SLIDING,
    count_layers,
    read_attention,
    read_decoder,
    read_experts,
    read_sliding,
    with_window,
)

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
GEMMA4_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
NAMES = Names(
    mlp_norm="pre_feedforward_layernorm",
    output_norms=(
        "post_attention_layernorm",
        "post_feedforward_layernorm",
        "post_per_layer_input_norm",
    ),
    router="router.proj",
    experts="experts.",
    two_branches=TwoBranchNames(
        experts_norm="pre_feedforward_layernorm_2",
        output_norms=("post_feedforward_layernorm_1", "post_feedforward_layernorm_2"),
        router_norm="router.scale",
        expert_factors="router.per_expert_scale",
    ),
    layer_embedding=LayerEmbeddingNames(
        table="model.embed_tokens_per_layer",
        projection="model.per_layer_model_projection",
        norm="model.per_layer_projection_norm",
        gate="per_layer_input_gate",
        out="per_layer_projection",
    ),
)


def describe_gemma3(config: Config) -> Model:
    config = config.with_defaults(
        **DEFAULTS, num_hidden_layers=26, vocab_size=262208, sliding_window=4096
    )
    if (cap := config.get("attn_logit_softcapping")) is not None:
        refuse("attn_logit_softcapping", cap)
    ropes = _ropes(config)
    # transformers 4 spelt the full layers' RoPE as other families do, and the rest with one key.
    full = ropes.section(FULL).with_defaults(rope_theta=config.number("rope_theta", 1e6))
    full = full.overridden(**config.section("rope_scaling").values)
    local_theta = config.number("rope_local_base_freq", 1e4)
    local = ropes.section(SLIDING).with_defaults(rope_theta=local_theta)

    sliding = _read_sliding(config, config.count("sliding_window_pattern", 6))
    views = [_with_rope(config, local if slides else full) for slides in sliding]
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    return replace(_read(config, views, sliding, scale), gain_offset=1.0)


def describe_gemma4(config: Config) -> Model:
    config = config.with_defaults(
        **DEFAULTS, num_hidden_layers=30, vocab_size=262144, sliding_window=512
    )
    if config.get("use_bidirectional_attention") == "vision":  # text stays causal
        config = config.overridden(use_bidirectional_attention=None)
    ropes = _ropes(config) if config.get("rope_parameters") else Config(GEMMA4_ROPES)
    sliding = [*_read_sliding(config, 6)[:-1], False]  # transformers forces the last
    views = [
        _with_rope(config, ropes.section(SLIDING if slides else FULL)).overridden(**sizes)
        for slides, sizes in zip(sliding, _own_sizes(config, sliding), strict=True)
    ]
    model = _read(config, views, sliding, scale=1.0)

    lenders = _lenders(config, sliding)
    is_wide, one_matrix = config.flag("use_double_wide_mlp"), config.flag("attention_k_eq_v")

    def finish(layer: Layer, slides: bool, lender: int | None) -> Layer:
        assert isinstance(layer.mixer, Attention)
        if lender is not None and model.stack[lender].mixer != layer.mixer:
            refuse("per_layer_config", config.get("per_layer_config"), ": shared KV needs one size")
        return Layer(
            mixer=replace(layer.mixer, value_norm=True, borrows=lender),
            intermediate=layer.intermediate * (2 if is_wide and lender is not None else 1),
            one_kv_matrix=one_matrix and not slides,
        )

    embedding = config.count("hidden_size_per_layer_input", 256, low=0)
    if (
        embedding
        and (rows := config.count("vocab_size_per_layer_input", 262144)) != model.vocabulary
    ):
        refuse("vocab_size_per_layer_input", rows, ": it differs from vocab_size")
    stack = tuple(map(finish, model.stack, sliding, lenders))
    if config.flag("enable_moe_block"):
        experts = read_experts(config, None, normalised=True, chosen_key="top_k_experts")
        inner = config.count("moe_intermediate_size")
        stack = tuple(
            replace(x, experts=experts, intermediate=inner, dense_intermediate=x.intermediate)
            for x in stack
        )
    # The files keep the key and value weights of the layers that borrow their KV.
    borrowers = [n for n, lender in enumerate(lenders) if lender is not None]
    unused = (rf"model\.layers\.{n}\.self_attn\.[kv]_(proj|norm)\..*" for n in borrowers)
    names = replace(NAMES, factor="layer_scalar", unused=(*UNUSED, *unused))
    return replace(model, stack=stack, layer_embedding=embedding, names=names)


def describe_gemma4_unified(config: Config) -> Model:
    config = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    return describe_gemma4(config.overridden(hidden_size_per_layer_input=0))


def _read(config: Config, views: list[Config], sliding: list[bool], scale: float) -> Model:
    """`views` holds the config as each layer sees it."""

    def attention_of(layer: int, _: Attention) -> Attention:
        return replace(read_attention(views[layer]), scale=scale, norm="head")

    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    model = read_decoder(views[0].overridden(hidden_activation=activation), "hidden_activation")
    model = model.with_attention(attention_of)
    ropes = [rope for mixer in model.attentions.values() if (rope := mixer.rope)]
    model = replace(
        model,
        rope=min(ropes, key=lambda rope: (rope.steady_context(), rope.longest)),
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
        embedding_scale=math.sqrt(model.hidden),
        names=NAMES,
        logit_cap=config.number_if_any("final_logit_softcapping"),
    )
    return with_window(model, config, sliding)


def _read_sliding(config: Config, period: int) -> list[bool]:
    return read_sliding(config, [(n + 1) % period != 0 for n in range(count_layers(config))])


def _ropes(config: Config) -> Config:
    ropes = config.section("rope_parameters")
    if any(key not in (FULL, SLIDING) for key in ropes.values):
        config.reject("rope_parameters", f"an object with the keys {FULL} and {SLIDING}")
    return ropes


def _with_rope(config: Config, rope: Config) -> Config:
    return config.overridden(rope_parameters=rope.values, rope_scaling=None)


def _own_sizes(config: Config, sliding: list[bool]) -> list[dict[str, object]]:
    """Reads the sizes that layers override: one by one, or once for all full layers."""
    sizes: list[dict[str, object]] = [{"per_layer_config": None} for _ in sliding]
    if "per_layer_config" not in config.values:
        full = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            full["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return [own if slides else own | full for own, slides in zip(sizes, sliding, strict=True)]
    stated = config.section("per_layer_config")
    for layer in stated.values:
        if not str(layer).isdecimal() or int(layer) >= len(sliding):
            config.reject("per_layer_config", f"keyed by layers from 0 to {len(sliding) - 1}")
        for key, value in stated.section(layer).values.items():
            if key not in ("head_dim", "num_key_value_heads"):
                refuse(f"per_layer_config.{layer}.{key}", value)
            sizes[int(layer)][key] = value
    return sizes


def _lenders(config: Config, sliding: list[bool]) -> list[int | None]:
    """The last layers read the KV of the last layer of their own type that has any."""
    owners = max(0, len(sliding) - config.count("num_kv_shared_layers", 0, low=0))
    last = {slides: layer for layer, slides in enumerate(sliding[:owners])}
    if not last.keys() >= set(sliding):
        config.reject("num_kv_shared_layers", "small enough that each type of layer keeps some KV")
    return [None if layer < owners else last[slides] for layer, slides in enumerate(sliding)]
