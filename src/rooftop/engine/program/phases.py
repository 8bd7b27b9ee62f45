"""The phases of a step. They talk through named buffers, and each needs all of the one before."""

import enum
import math
from dataclasses import dataclass, fields, replace
from typing import ClassVar

from ..models import Activation, Attention, DeltaNet, Experts, Model

FILTER_ROUNDS = 4


class Buffer(enum.Enum):
    """Each holds a vector for every row of the step."""

    RESIDUAL = enum.auto()
    PRODUCTS = enum.auto()  # projections, a router's logits, or a branch that awaits its Join
    ASIDE = enum.auto()  # products that must outlast the next: a DeltaNet's rates, or a branch
    ATTENDED = enum.auto()
    GATED = enum.auto()
    LOGITS = enum.auto()
    TAPS = enum.auto()  # what a learned drafter is told of the model's residual


class Section(enum.IntEnum):
    """The program has these in order. A step is the first two, or else one of the others."""

    MODEL = 0
    CONTEXT = enum.auto()  # makes a learned drafter's KV for the step's rows
    DRAFTER = enum.auto()
    MARKOV = enum.auto()  # adds to a block drafter's logits what follows from the guess before


class Epilogue(enum.IntEnum):
    """An epilogue says what becomes of a product y. cuda/common/epilogue.cuh computes them."""

    ADD = 0  # residual + y
    STORE = enum.auto()  # y
    GATE = enum.auto()  # activation(gate) * up, of two parts or of the alternating rows of one
    GATE_EMBEDDING = enum.auto()  # activation(y) * the layer's own embedding
    LOGITS = enum.auto()  # cap * tanh(y / cap), if there is a cap


WRITTEN_BY = {
    Epilogue.ADD: Buffer.RESIDUAL,
    Epilogue.STORE: Buffer.PRODUCTS,
    Epilogue.GATE: Buffer.GATED,
    Epilogue.GATE_EMBEDDING: Buffer.GATED,
    Epilogue.LOGITS: Buffer.LOGITS,
}


class Stage(enum.Enum):
    """A step runs only those stages of sampling that some row needs."""

    ADJUST = enum.auto()  # apply the bias and the penalties, and bound the likeliest from below
    TOP_K = enum.auto()  # find a digit of the filter's threshold
    TOP_P = enum.auto()
    DRAW = enum.auto()  # sample, and sum the softmax for the log-prob


@dataclass(frozen=True)
class TensorSpec:
    """Executors find this tensor under `name`, once `bind` has cut and folded it."""

    name: str
    shape: tuple[int, ...]
    within: "TensorSpec | None" = None  # a larger one, which the checkpoint may have in its place
    first_row: int = 0  # in that one, with all dimensions but the last counted as rows
    offset: float = 0.0  # executors get (stored + offset) * scale
    scale: float = 1.0


@dataclass(frozen=True)
class MatrixSpec:
    """A matrix is its parts one below the other, expert after expert."""

    parts: tuple[TensorSpec, ...]
    is_quantisable: bool = False

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]


@dataclass(frozen=True)
class CacheSpec:
    """The layers of a group keep KV of one shape for equally long, and so share a page table."""

    mixer: Attention  # of the first of them
    layers: tuple[int, ...]  # without those that borrow another's KV

    @property
    def token_bytes(self) -> int:
        return len(self.layers) * self.mixer.kv_bytes


@dataclass(frozen=True, kw_only=True)
class _Phase:
    label: str  # for traces and errors
    layer: int | None = None
    section: Section = Section.MODEL
    # A phase that writes the residual also prepares it for the norm that comes next, if one does.
    next_norm: TensorSpec | None = None

    def tensors(self) -> list[TensorSpec]:
        found: list[object] = []
        for value in (getattr(self, field.name) for field in fields(self)):
            value = value.parts if isinstance(value, MatrixSpec) else value
            found += value if isinstance(value, tuple) else [value]
        return [value for value in found if isinstance(value, TensorSpec)]


@dataclass(frozen=True, kw_only=True)
class Advance(_Phase):
    """Appends the sampled tokens, applies the stop test, and chooses the step's rows."""

    writes: ClassVar = None


@dataclass(frozen=True, kw_only=True)
class Embed(_Phase):
    """The residual becomes the token's row of the matrix, times `scale`."""

    matrix: MatrixSpec
    scale: float
    writes: ClassVar = Buffer.RESIDUAL


@dataclass(frozen=True, kw_only=True)
class EmbedLayers(_Phase):
    """Each layer's own embedding is its part of the products, normed, plus its part of a row.

    The residual stays as it is, but is written again for the first layer's norm.
    """

    matrix: MatrixSpec
    scale: float  # of the token's row
    norm: TensorSpec
    writes: ClassVar = Buffer.RESIDUAL


@dataclass(frozen=True, kw_only=True)
class Product(_Phase):
    """The epilogue gets matrix @ norm(reads) + bias, or without a norm scale * matrix @ reads.

    With experts, a row is multiplied by each that it chose. If the product reads their gated
    outputs, the epilogue gets the weighted sum.
    """

    matrix: MatrixSpec
    biases: tuple[TensorSpec, ...] = ()  # one for each part of the matrix, or none
    reads: Buffer = Buffer.RESIDUAL
    norm: TensorSpec | None = None
    epilogue: Epilogue
    experts: Experts | None = None
    mixer: Attention | None = None  # whose heads it writes or reads
    activation: Activation | None = None
    scale: float = 1.0
    cap: float | None = None
    is_aside: bool = False  # it stores its products there
    norm_number: int = 0  # which of the residual's norms its own is
    restarts: bool = False  # it adds to zero, and not to the residual

    @property
    def writes(self) -> Buffer:
        return Buffer.ASIDE if self.is_aside else WRITTEN_BY[self.epilogue]

    @property
    def parts_of_each(self) -> int:
        """Counts an expert's parts, or those of a dense matrix."""
        return len(self.matrix.parts) // (self.experts.count if self.experts else 1)

    @property
    def sums_experts(self) -> bool:
        return self.experts is not None and self.reads is Buffer.GATED


@dataclass(frozen=True, kw_only=True)
class Route(Product):
    """The softmax of this product chooses and weighs each row's experts for those that follow."""

    among: Experts
    factors: TensorSpec | None = None  # of each expert's weight


@dataclass(frozen=True, kw_only=True)
class Recur(_Phase):
    """The projections update the sequence's state at the rates, and their queries read it."""

    mixer: DeltaNet
    filters: TensorSpec  # of the convolution
    norm: TensorSpec  # of each head's output
    log_rate: TensorSpec  # a head decays by exp(-exp(log_rate) * softplus(its rate + step_bias))
    step_bias: TensorSpec
    writes: ClassVar = Buffer.GATED


@dataclass(frozen=True, kw_only=True)
class Attend(_Phase):
    """The projections' queries attend to the sequence's KV, which their keys and values join."""

    mixer: Attention
    norms: tuple[TensorSpec, ...]  # of the queries and the keys
    sinks: TensorSpec | None = None
    skips_first: bool = False  # position 0 is not seen
    is_of_block: bool = False  # the keys and values are not kept
    sees_ahead: bool = False  # as far as its block's last row
    writes: ClassVar = Buffer.ATTENDED


@dataclass(frozen=True, kw_only=True)
class Place(Attend):
    """The projections' keys and values join the sequence's KV, and nothing attends."""


@dataclass(frozen=True, kw_only=True)
class Join(_Phase):
    """The residual becomes (residual + norm(products)) * factor.

    If two branches meet, the products are first their own norm plus that of those aside.
    """

    norm: TensorSpec
    branch_norms: tuple[TensorSpec, ...] = ()
    further_norms: tuple[TensorSpec, ...] = ()  # under which products read it, after `next_norm`
    factor: TensorSpec | None = None
    writes: ClassVar = Buffer.RESIDUAL


@dataclass(frozen=True, kw_only=True)
class Sample(_Phase):
    stage: Stage
    round: int = 0
    writes: ClassVar = None


@dataclass(frozen=True, kw_only=True)
class Settle(_Phase):
    """The recurrent states take those of the step's drafts that the samples have accepted."""

    writes: ClassVar = None


@dataclass(frozen=True, kw_only=True)
class Tap(_Phase):
    """The residual becomes one of the taps, which lie side by side."""

    number: int
    writes: ClassVar = Buffer.TAPS


@dataclass(frozen=True, kw_only=True)
class Pair(_Phase):
    """The taps become the token's row of the matrix, and the residual of the position before.

    The former takes the first norm, and the latter the other two. Position 0 has zeros before it.
    """

    matrix: MatrixSpec
    scale: float
    norms: tuple[TensorSpec, TensorSpec, TensorSpec]
    writes: ClassVar = Buffer.TAPS


@dataclass(frozen=True, kw_only=True)
class EmbedGuess(_Phase):
    """The token's row of the matrix becomes the input of the next product."""

    matrix: MatrixSpec
    scale: float = 1.0
    writes: ClassVar = Buffer.GATED


@dataclass(frozen=True, kw_only=True)
class Guess(_Phase):
    """A drafter's logits are drawn from with the very noise that the model's will get."""

    logits: int
    ids: TensorSpec | None = None  # the token of each
    writes: ClassVar = None


# Every `match` on a phase ends in `assert_never`, so mypy lists the places that lack a new one.
Drafting = Settle | Tap | Pair | EmbedGuess | Guess
Phase = Advance | Embed | EmbedLayers | Product | Attend | Recur | Join | Sample | Drafting
Reader = Embed | EmbedLayers | Product | Pair | EmbedGuess  # of a matrix


def cache_key(mixer: Attention) -> object:
    style = mixer.norm, mixer.value_norm, mixer.clip, mixer.has_sinks, mixer.is_gated
    return mixer.heads, mixer.kv_heads, mixer.head_size, mixer.window, style


@dataclass(frozen=True)
class Program:
    model: Model
    phases: tuple[Phase, ...]
    caches: tuple[CacheSpec, ...]

    def tensors(self) -> list[TensorSpec]:
        """Lists each tensor once, in the order of their first use."""
        return list(dict.fromkeys(t for phase in self.phases for t in phase.tensors()))

    def until(self, section: Section) -> "Program":
        """Returns the program without this section and those after it."""
        return replace(self, phases=tuple(p for p in self.phases if p.section < section))

    def needed_names(self) -> frozenset[str]:
        """Names the tensors on which results depend, which leaves out a drafter's."""
        return frozenset(tensor.name for tensor in self.until(Section.CONTEXT).tensors())

    def matrices(self) -> dict[str, Reader]:
        """Maps each matrix's name to the last phase that reads it, so a tied one counts once."""
        return {p.matrix.name: p for p in self.phases if isinstance(p, Reader)}

    def vectors(self) -> list[TensorSpec]:
        """Lists the tensors that are in no matrix. Executors hold them flat, in float32."""
        in_matrices = {part for phase in self.matrices().values() for part in phase.matrix.parts}
        return [tensor for tensor in self.tensors() if tensor not in in_matrices]

    def products(self) -> list[Product]:
        return [phase for phase in self.phases if isinstance(phase, Product)]

    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors())

    def group_of(self, mixer: Attention) -> int:
        """Returns the number of the cache that a layer reads."""
        return [cache_key(cache.mixer) for cache in self.caches].index(cache_key(mixer))

    @property
    def kv_token_bytes(self) -> int:
        return sum(cache.token_bytes for cache in self.caches)
