"""The one description that every family is turned into."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from .quantisation import Format, Quantisation
from .rope import Rope

Activation = Literal["silu", "gelu"]  # GELU in its tanh form


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Grouped-query attention. The projections are normed, clipped and turned, in that order."""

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

    def kv_elements(self) -> int:
        """That a position holds."""
        return 2 * self.kv_heads * self.head_size


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int  # by each token
    normalised: bool  # the softmax is over the chosen experts, and not over all


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention: Attention
    intermediate: int  # of the MLP, or of one expert
    experts: Experts | None = None
    one_kv_matrix: bool = False  # the keys' matrix projects the values too


@dataclass(frozen=True, kw_only=True)
class Model:
    """A pre-norm decoder with RMS norms and gated MLPs."""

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
    fused: bool = False  # q, k and v are stored as one tensor, and so are gate and up
    gain_offset: float = 0.0  # added to every stored gain
    embedding_scale: float = 1.0
    output_norms: bool = False  # on what attention and the MLP add to the residual
    layer_factors: bool = False  # a stored number multiplies the residual after each layer
    layer_embedding: int = 0  # the size of the embedding that each layer has for itself
    logit_cap: float | None = None
    quantisation: Quantisation | None = None  # of the checkpoint
    format: Format = "bf16"  # in which the layers' matrices are to be held

    @property
    def layers(self) -> int:
        return len(self.stack)

    @property
    def heads(self) -> int:
        """This size and the next three are the largest of any layer."""
        return max(layer.attention.heads for layer in self.stack)

    @property
    def kv_heads(self) -> int:
        return max(layer.attention.kv_heads for layer in self.stack)

    @property
    def head_size(self) -> int:
        return max(layer.attention.head_size for layer in self.stack)

    @property
    def intermediate(self) -> int:
        return max(layer.intermediate for layer in self.stack)

    @property
    def head_norm(self) -> bool:
        return any(layer.attention.norm == "head" for layer in self.stack)

    def kv_elements_per_token(self) -> int:
        attentions = (layer.attention for layer in self.stack)
        return sum(each.kv_elements() for each in attentions if each.borrows is None)

    def with_attention(self, change: Callable[[int, Attention], Attention]) -> "Model":
        """`change` gets each layer's number and attention."""
        stack = (replace(x, attention=change(n, x.attention)) for n, x in enumerate(self.stack))
        return replace(self, stack=tuple(stack))

    def held_as(self, format: Format) -> "Model":
        """Loading then quantises, or dequantises, as needed."""
        if self.quantisation and format not in ("bf16", self.quantisation.format):
            raise ValueError(
                f"weight_format={format!r} needs a checkpoint that is not quantised, "
                f"and this one is in {self.quantisation.format}"
            )
        return replace(self, format=format)
