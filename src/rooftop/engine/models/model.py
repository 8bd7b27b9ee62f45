"""The one description that every family is turned into."""

from dataclasses import dataclass

from .config import Config, refuse
from .rope import Rope, read_rope

MAX_LAYERS = 1024


@dataclass(frozen=True, kw_only=True)
class Model:
    """A pre-norm decoder with RMS norms, RoPE, grouped-query attention and a SwiGLU MLP."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    vocabulary: int
    epsilon: float
    rope: Rope
    tied: bool
    end_tokens: frozenset[int]
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False  # an RMS norm on each query and key head

    def kv_elements_per_token(self) -> int:
        return self.layers * self.kv_heads * self.head_size * 2


def read_decoder(config: Config) -> Model:
    """Reads the keys that all families spell alike."""
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        refuse("hidden_act", activation)
    if not config.flag("is_causal", True):
        refuse("is_causal", False)
    for key in ("use_bidirectional_attention", "per_layer_config"):
        if config.get(key):
            refuse(key, config.get(key))

    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.reject("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_size = config.count("head_dim", hidden // heads)
    if head_size % 2 or head_size < 4:
        raise ValueError(f"RoPE needs an even head_dim of 4 or more; the config gives {head_size}")
    if (layers := config.count("num_hidden_layers")) > MAX_LAYERS:
        config.reject("num_hidden_layers", f"at most {MAX_LAYERS}")
    return Model(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        intermediate=config.count("intermediate_size"),
        vocabulary=config.count("vocab_size"),
        epsilon=config.number("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_size),
        tied=config.flag("tie_word_embeddings"),
        end_tokens=config.token_ids("eos_token_id"),
    )


def refuse_window(config: Config, model: Model) -> None:
    """A window as long as the model's whole context hides nothing, and passes."""
    if (window := config.count("sliding_window", model.rope.longest)) < model.rope.longest:
        refuse("sliding_window", window)
