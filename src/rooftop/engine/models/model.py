"""The one description that every family is turned into."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from .config import Config
from .names import Names
from .rope import Rope

Activation = Literal["silu", "gelu"]  # GELU in its tanh form


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Queries attend in groups. The projections are normed, clipped and turned, in that order."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope | None
    window: int | None = None  # the keys that a query sees, its own included
    norm: Literal["head", "projection"] | None = None  # what one RMS norm of q or k spans
    value_norm: bool = False  # an RMS norm without a gain on each value head
    clip: float | None = None
    borrows: int | None = None  # the earlier layer whose KV it reads, having none of its own

    @property
    def kv_bytes(self) -> int:
        """A position's keys and values take this many bytes in bf16."""
        return 4 * self.kv_heads * self.head_size


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int  # by each token
    normalised: bool  # the softmax is over the chosen experts, and not over all


@dataclass(frozen=True, kw_only=True)
class Layer:
    mixer: Attention  # what lets a token see those before it
    intermediate: int  # of the MLP, or of one expert
    experts: Experts | None = None
    one_kv_matrix: bool = False  # the keys' matrix projects the values too


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model is a pre-norm decoder with RMS norms and gated MLPs."""

    stack: tuple[Layer, ...]
    hidden: int
    vocabulary: int
    epsilon: float
    activation: Activation
    rope: Rope  # of the layers' tables, the one that limits the context
    tied: bool
    end_tokens: frozenset[int]
    suppressed_tokens: frozenset[int] = frozenset()  # never sampled
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    gain_offset: float = 0.0  # added to every stored gain
    embedding_scale: float = 1.0
    layer_embedding: int = 0  # the size of the embedding that each layer has for itself
    logit_cap: float | None = None
    names: Names = field(default_factory=Names)
    quantisation: Config | None = None  # the checkpoint's quantization_config

    @property
    def layers(self) -> int:
        return len(self.stack)

    def with_attention(self, change: Callable[[int, Attention], Attention]) -> "Model":
        """Returns a copy in which `change` has had each layer's number and attention."""
        stack = (replace(x, mixer=change(n, x.mixer)) for n, x in enumerate(self.stack))
        return replace(self, stack=tuple(stack))
