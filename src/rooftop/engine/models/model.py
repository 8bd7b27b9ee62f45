"""The one description that every family is turned into."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from .config import Config
from .names import Names
from .rope import Rope


@dataclass(frozen=True)
class ClampedGate:
    """This is (up + 1) * gate * sigmoid(slope * gate), with the gate and the size of up limited."""

    slope: float
    limit: float


Activation = Literal["silu", "gelu"] | ClampedGate  # GELU in its tanh form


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
    has_sinks: bool = False  # a score for each head that joins its softmax, and has no value
    is_gated: bool = False  # each query is followed by gates, whose sigmoids scale its result

    @property
    def kv_bytes(self) -> int:
        """A position's keys and values take this many bytes in bf16."""
        return 4 * self.kv_heads * self.head_size


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """A Gated DeltaNet has no KV. It keeps a matrix for each head, which each token rewrites."""

    heads: int  # of values; several share a query and a key
    key_heads: int
    key_size: int
    value_size: int
    taps: int  # of the causal convolution on the queries, keys and values
    is_interleaved: bool = False  # the projections are ordered by key head first, and then by kind

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    @property
    def state_bytes(self) -> int:
        """A sequence's matrices and the convolution's latest inputs take this much in float32."""
        return 4 * (self.key_size * self.values + (self.taps - 1) * self.channels)


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int  # by each token
    normalised: bool  # the softmax is over the chosen experts, and not over all
    # The last expert is one that all tokens choose. A sigmoid weighs it, outside the softmax.
    has_shared: bool = False
    # Or else that expert is a dense MLP, which these do not count. The results are the same.
    has_shared_aside: bool = False

    @property
    def routed(self) -> int:
        return self.count - self.has_shared


@dataclass(frozen=True, kw_only=True)
class Layer:
    mixer: Attention | DeltaNet  # what lets a token see those before it
    intermediate: int  # of the MLP, or of one expert
    experts: Experts | None = None
    dense_intermediate: int = 0  # of an MLP beside the experts
    one_kv_matrix: bool = False  # the keys' matrix projects the values too


@dataclass(frozen=True, kw_only=True)
class Drafter:
    """Any drafter copies from earlier in the sequence, and takes the text that a grammar forces."""


@dataclass(frozen=True, kw_only=True)
class LearnedDrafter(Drafter):
    """It has layers of its own, whose KV it makes from the model's residual."""

    body: "Model"


@dataclass(frozen=True, kw_only=True)
class DraftHead(LearnedDrafter):
    """It pairs a token with the model's output before it, and guesses the next. It can go on."""


@dataclass(frozen=True, kw_only=True)
class BlockDrafter(LearnedDrafter):
    """Its rows are the newest token and then masks. They all attend, and guess, at once."""

    taps: tuple[int, ...]  # it reads the residual after so many of the model's layers
    rows: int
    mask_token: int
    from_anchor: bool  # each row guesses the token after its own, and not that in its place
    causal: tuple[bool, ...]  # whether a layer hides the later rows
    has_table: bool  # or else it embeds with the model's
    logits: int  # of an output layer of its own; 0: it has the model's
    maps_logits: bool  # to token ids
    markov_rank: int  # of what each guess adds to the logits of the next; 0: nothing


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
    drafter: Drafter | None = None

    @property
    def layers(self) -> int:
        return len(self.stack)

    @property
    def learned(self) -> LearnedDrafter | None:
        return self.drafter if isinstance(self.drafter, LearnedDrafter) else None

    @property
    def attentions(self) -> dict[int, Attention]:
        """Maps the number of each layer that has attention to it. A drafter's come last."""
        stack = self.stack + (self.learned.body.stack if self.learned else ())
        return {n: x.mixer for n, x in enumerate(stack) if isinstance(x.mixer, Attention)}

    @property
    def recurrent_layers(self) -> list[int]:
        return [n for n, x in enumerate(self.stack) if isinstance(x.mixer, DeltaNet)]

    @property
    def recurrence(self) -> DeltaNet | None:
        """Gives the mixer of the recurrent layers, which are all alike."""
        return next((x.mixer for x in self.stack if isinstance(x.mixer, DeltaNet)), None)

    def with_shared_expert_aside(self) -> "Model":
        """Returns a copy whose shared expert can have another format than the rest."""

        def changed(layer: Layer) -> Layer:
            if not ((experts := layer.experts) and experts.has_shared):
                return layer
            routed = replace(experts, count=experts.routed, chosen=experts.chosen - 1)
            return replace(layer, experts=replace(routed, has_shared=False, has_shared_aside=True))

        drafter = self.drafter
        if self.learned:
            drafter = replace(self.learned, body=self.learned.body.with_shared_expert_aside())
        return replace(self, stack=tuple(map(changed, self.stack)), drafter=drafter)

    def with_attention(self, change: Callable[[int, Attention], Attention | DeltaNet]) -> "Model":
        """Returns a copy in which `change` has had each attention, with its layer's number."""
        stack = list(self.stack)
        for number, attention in self.attentions.items():
            stack[number] = replace(stack[number], mixer=change(number, attention))
        return replace(self, stack=tuple(stack))
