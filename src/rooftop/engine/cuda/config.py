"""The kernels' compile-time sizes and their limits: a pure function of the model."""

from dataclasses import dataclass
from pathlib import Path

from ...runtime.compiler import Source
from ...runtime.integers import ceil_div
from ..models import Attention, Model
from ..program import Kind, Program

WARPS = 8  # that compute; also the number of segments in every sum along k
TILE = 8  # rows of a matrix that a block takes at a time
STRIP = 128  # columns that a warp takes at a time
DIGITS = 256  # of one round of a filter's radix selection

MAX_PHASES = 570  # the program must fit a kernel's 32 KB of arguments
MAX_HEAD_SIZE = 512
MAX_VARIANTS = 2
MAX_EXPERTS = 256
MAX_CHOSEN = 32
MAX_VOCABULARY = 2**23 - 1  # the sum of fixed-point masses must fit 64 bits


ROOT = Path(__file__).parent


def source(path: str) -> Source:
    return Source(ROOT / path, root=ROOT)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


@dataclass(frozen=True)
class Heads:
    """A variant of attention, as far as it shapes the code."""

    kv_heads: int
    group: int  # query heads for each of them
    head_size: int
    window: int  # 0: none

    @classmethod
    def of(cls, attention: Attention) -> "Heads":
        group = attention.heads // attention.kv_heads
        return cls(attention.kv_heads, group, attention.head_size, attention.window or 0)

    @property
    def queries(self) -> int:
        return self.kv_heads * self.group

    @property
    def width(self) -> int:
        return round_up(self.head_size, 16)

    @property
    def attended_width(self) -> int:
        return round_up(self.queries * self.width, STRIP)


@dataclass(frozen=True)
class Shape:
    """Each width is a size padded with zeros."""

    model: Model
    variants: tuple[Heads, ...]

    @property
    def hidden_width(self) -> int:
        return round_up(self.model.hidden, STRIP)

    @property
    def energy_width(self) -> int:
        return round_up(self.hidden_width // TILE, 128)

    @property
    def own_width(self) -> int:
        return round_up(self.model.layer_embedding, STRIP)

    @property
    def page(self) -> int:
        """Positions. One head's keys and values then fill a slot, or two at most."""
        widest = max(heads.width for heads in self.variants)
        return 64 if widest <= 64 else 32 if widest <= 128 else 16

    def variant_of(self, attention: Attention | None) -> int:
        return 0 if attention is None else self.variants.index(Heads.of(attention))

    def attention_constants(self) -> dict[str, int]:
        """Those of heads.cuh."""
        attention = self.model.stack[0].attention
        constants = {
            "PAGE": self.page,
            "NORMS_HEADS": attention.norm == "head",
            "NORMS_PROJECTIONS": attention.norm == "projection",
            "NORMS_VALUES": attention.value_norm,
            "CLIPS": attention.clip is not None,
        }
        for number, heads in enumerate((self.variants[0], self.variants[-1])):
            constants |= {f"{name.upper()}_{number}": size for name, size in vars(heads).items()}
        return constants


def shape_of(program: Program) -> Shape:
    model = program.model
    attentions = [layer.attention for layer in model.stack]
    variants = tuple(dict.fromkeys(map(Heads.of, attentions)))
    mixtures = {(layer.experts, layer.intermediate) for layer in model.stack if layer.experts}
    per_layer = sum(Kind.QKV <= phase.kind < Kind.HEAD for phase in program.phases) / model.layers
    room = MAX_PHASES - (len(program.phases) - per_layer * model.layers)
    for name, value, limit in (
        ("num_hidden_layers", model.layers, int(room / per_layer)),
        ("head_dim", model.head_size, MAX_HEAD_SIZE),
        ("vocab_size", model.vocabulary, MAX_VOCABULARY),
        ("the number of head shapes and windows", len(variants), MAX_VARIANTS),
        (
            "the number of ways to norm heads",
            len({(a.norm, a.value_norm, a.clip) for a in attentions}),
            1,
        ),
        ("the number of expert shapes", len(mixtures), 1),
        *(("num_experts", experts.count, MAX_EXPERTS) for experts, _ in mixtures),
        *(("num_experts_per_tok", experts.chosen, MAX_CHOSEN) for experts, _ in mixtures),
    ):
        if value > limit:
            raise ValueError(f"{name} is {value}, and the kernel's limit is {limit}")
    if model.layer_embedding % 2:
        raise ValueError("the kernel needs an even hidden_size_per_layer_input")
    return Shape(model, variants)


def workers_for(tiles: int, blocks: int) -> int:
    """The fewest blocks that finish as early as all would, so that their shares are even."""
    return ceil_div(tiles, ceil_div(tiles, blocks))
