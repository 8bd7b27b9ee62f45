"""The keys that the families spell alike."""

from collections.abc import Sequence
from dataclasses import replace

from .config import Config, refuse
from .model import Activation, Attention, Experts, Layer, Model
from .rope import read_rope

MAX_LAYERS = 1024
MAX_EXPERTS = 1024
FULL, SLIDING = "full_attention", "sliding_attention"
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
}


def read_decoder(
    config: Config, activation_key: str = "hidden_act", partial_rope: bool = False
) -> Model:
    """Reads a model whose layers are all alike."""
    activation = config.get(activation_key, "silu")
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        refuse(activation_key, activation)
    if not config.flag("is_causal", True):
        refuse("is_causal", False)
    for key in ("use_bidirectional_attention", "per_layer_config"):
        if config.get(key):
            refuse(key, config.get(key))

    attention = read_attention(config, partial_rope)
    assert attention.rope
    layer = Layer(mixer=attention, intermediate=config.count("intermediate_size"))
    return Model(
        stack=(layer,) * count_layers(config),
        hidden=config.count("hidden_size"),
        vocabulary=config.count("vocab_size"),
        epsilon=config.number("rms_norm_eps", 1e-6),
        activation=ACTIVATIONS[activation],
        rope=attention.rope,
        tied=config.flag("tie_word_embeddings"),
        end_tokens=config.token_ids("eos_token_id"),
    )


def count_layers(config: Config) -> int:
    if (layers := config.count("num_hidden_layers")) > MAX_LAYERS:
        config.reject("num_hidden_layers", f"at most {MAX_LAYERS}")
    return layers


def read_attention(config: Config, partial_rope: bool = False) -> Attention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.reject("num_key_value_heads", f"a divisor of the {heads} attention heads")
    size = config.count("head_dim", hidden // heads)
    if size % 2 or size < 4:
        raise ValueError(f"RoPE needs an even head_dim of 4 or more; the config gives {size}")
    rope = read_rope(config, size, partial_rope)
    return Attention(heads=heads, kv_heads=kv_heads, head_size=size, scale=size**-0.5, rope=rope)


def read_sliding(config: Config, default: Sequence[bool]) -> list[bool]:
    """Says which layers have a window."""
    return read_kinds(config, SLIDING, default)


def read_kinds(config: Config, other: str, default: Sequence[bool]) -> list[bool]:
    """Says which layers are of the one `other` kind that a family has beside full attention."""
    kinds = config.get("layer_types")
    if kinds is None:
        return list(default)
    if not isinstance(kinds, list | tuple) or len(kinds) != len(default):
        config.reject("layer_types", f"a list of {len(default)} names")
    for kind in kinds:
        if kind not in (FULL, other):
            refuse("layer_types", kind)
    return [kind == other for kind in kinds]


def with_window(model: Model, config: Config, sliding: Sequence[bool] | None = None) -> Model:
    """Gives every layer a window, or those of `sliding`. One as long as the context is none."""
    if sliding is None:
        sliding = [True] * model.layers
    longest = model.rope.longest
    if not any(sliding) or (window := config.count("sliding_window", longest)) >= longest:
        return model
    return model.with_attention(lambda n, a: replace(a, window=window) if sliding[n] else a)


def read_experts(
    config: Config,
    default_count: int | None,
    normalised: bool,
    has_shared: bool = False,
    chosen_key: str = "num_experts_per_tok",
) -> Experts:
    key = "num_local_experts" if config.get("num_local_experts") is not None else "num_experts"
    count, chosen = config.count(key, default_count), config.count(chosen_key)
    if count > MAX_EXPERTS:
        config.reject(key, f"at most {MAX_EXPERTS}")
    if chosen > count:
        config.reject(chosen_key, f"at most the {count} experts")
    count, chosen = count + has_shared, chosen + has_shared
    return Experts(count=count, chosen=chosen, normalised=normalised, has_shared=has_shared)


def with_experts(model: Model, experts: Experts) -> Model:
    return replace(model, stack=tuple(replace(layer, experts=experts) for layer in model.stack))
