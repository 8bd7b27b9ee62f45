"""The kernels' compile-time sizes and their limits: a pure function of the model."""

import enum
import itertools
import math
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...runtime.compiler import Constant, Source
from ...runtime.integers import ceil_div
from ..models import Attention, BlockDrafter, ClampedGate, Model
from ..options import MAX_DRAFTS
from ..program import Buffer, Epilogue, Phase, Product, Program, Section

ROOT = Path(__file__).parent

WARPS = 8  # that compute; also the number of segments in every sum along k
TILE = 8  # rows of a matrix that a block takes at a time
STRIP = 128  # columns that a warp takes at a time
STEP_ROWS = 16  # of a step of the persistent kernel
SEQUENCE_ROWS = 16  # of those, for one sequence
PIECE_ROWS = 16, 24, *range(32, 128, 16), *range(128, 257, 32)  # of a product in a pass
MOST_SPLIT_OUTPUTS = 1 << 20  # of a pass's product whose segments go to different blocks
TERM = len(Epilogue)  # the epilogue that keeps an expert's product, in a pass

DELTA_SIZE, DELTA_TAPS = 128, 4  # of a DeltaNet's heads and its convolution
HEAD_STATE_BYTES = 4 * DELTA_SIZE * (DELTA_SIZE + 3 * DELTA_TAPS) + 128

MAX_PHASES = 570  # the program must fit a kernel's 32 KB of arguments
MAX_HEAD_SIZE = 512
MAX_VARIANTS = 2
MAX_EXPERTS = 512  # besides a shared one
MAX_CHOSEN = 32
MAX_VOCABULARY = 2**23 - 1  # the sum of fixed-point masses must fit 64 bits


class Op(enum.IntEnum):
    """The kernels know phases by these. Every step runs those before HEAD, and the rest at need."""

    ADVANCE = 0
    EMBED = enum.auto()
    EMBED_LAYERS = enum.auto()
    PRODUCT = enum.auto()
    ATTEND = enum.auto()
    RECUR = enum.auto()
    JOIN = enum.auto()
    TAP = enum.auto()
    PAIR = enum.auto()
    PLACE = enum.auto()
    EMBED_GUESS = enum.auto()
    GUESS = enum.auto()
    HEAD = enum.auto()
    ADJUST = enum.auto()
    TOP_K = enum.auto()
    TOP_P = enum.auto()
    DRAW = enum.auto()
    SETTLE = enum.auto()


def source(path: str) -> Source:
    return Source(ROOT / path, root=ROOT)


def constants_of(*enums: type[enum.IntEnum] | type[enum.IntFlag]) -> dict[str, int]:
    return {name: int(member) for each in enums for name, member in each.__members__.items()}


def epilogue_constants(program: Program) -> dict[str, Constant]:
    """Returns the constants that leave out of a product's end what the model never needs."""
    products = program.products()
    used = {phase.epilogue for phase in products} | {TERM for p in products if p.sums_experts}
    gate = program.model.activation
    clamp = (
        (gate.slope * math.log2(math.e), gate.limit) if isinstance(gate, ClampedGate) else (0, 0)
    )
    return {
        **constants_of(Epilogue),
        "TERM": TERM,
        "EPILOGUES": sum(1 << epilogue for epilogue in used),
        "GELU": program.model.activation == "gelu",
        "CLAMPS": isinstance(gate, ClampedGate),
        "CLAMP_BITS": struct.unpack("2i", struct.pack("2f", *clamp)),
        "EXPERT_BIASES": any(phase.experts and phase.biases for phase in products),
        "CAPS": program.model.logit_cap is not None,
    }


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


class Style(enum.IntFlag):
    """A variant of attention does these to its heads."""

    WITH_SINKS = enum.auto()
    WITH_GATES = enum.auto()
    WITH_HEAD_NORMS = enum.auto()
    WITH_PROJECTION_NORMS = enum.auto()
    WITH_VALUE_NORMS = enum.auto()
    WITH_CLIPPING = enum.auto()

    @classmethod
    def of(cls, mixer: Attention) -> "Style":
        norms = mixer.norm == "head", mixer.norm == "projection", mixer.value_norm
        holds = mixer.has_sinks, mixer.is_gated, *norms, mixer.clip is not None
        return cls(sum(itertools.compress(cls, holds)))


@dataclass(frozen=True)
class Heads:
    """A variant of attention is what shapes the code for one cache group."""

    kv_heads: int
    group: int  # query heads for each of them
    head_size: int
    window: int  # 0: none
    style: Style

    @classmethod
    def of(cls, attention: Attention) -> "Heads":
        group, window = attention.heads // attention.kv_heads, attention.window or 0
        return cls(attention.kv_heads, group, attention.head_size, window, Style.of(attention))

    @property
    def queries(self) -> int:
        return self.kv_heads * self.group

    @property
    def width(self) -> int:
        return round_up(self.head_size, 16)

    @property
    def attended_width(self) -> int:
        return round_up(self.queries * self.width, STRIP)

    @property
    def team(self) -> int:
        """This many query heads share a reading of a page. Tensor cores take eight."""
        return max(n for n in range(1, 9) if self.group % n == 0)


@dataclass(frozen=True)
class Shape:
    """Each width is a size padded with zeros."""

    model: Model
    variants: tuple[Heads, ...]

    @property
    def hidden_width(self) -> int:
        return round_up(self.model.hidden, STRIP)

    @property
    def sum_squares_width(self) -> int:
        return round_up(self.hidden_width // TILE, 128)

    @property
    def layer_embedding_width(self) -> int:
        return round_up(self.model.layer_embedding, STRIP)

    @cached_property  # every pass asks
    def page(self) -> int:
        """One head's keys and values for this many positions fill a slot, or two at most."""
        own = (mixer for n, mixer in self.model.attentions.items() if n < self.model.layers)
        widest = max(Heads.of(mixer).width for mixer in own)  # a drafter must change no sum
        return 64 if widest <= 64 else 32 if widest <= 128 else 16

    @property
    def clip(self) -> float:
        """All layers that clip their heads do so alike."""
        return max(mixer.clip or 0 for mixer in self.model.attentions.values())

    @property
    def block_drafter(self) -> BlockDrafter | None:
        return self.model.drafter if isinstance(self.model.drafter, BlockDrafter) else None

    @property
    def overhang(self) -> int:
        """A drafter's block may reach so many positions past the context."""
        return self.block_drafter.rows if self.block_drafter else 0

    def epsilon(self, phase: Phase) -> float:
        learned = self.model.learned
        return (learned.body if learned and phase.section else self.model).epsilon

    @property
    def most_drafts(self) -> int:
        return MAX_DRAFTS if self.model.drafter else 0

    @property
    def tokens_variant(self) -> int:
        """The pages of this cache group keep their tokens too, since it sees the furthest."""
        sights = [heads.window or math.inf for heads in self.variants]
        return sights.index(max(sights))

    @property
    def expert_places(self) -> int:
        """A pass's routing has room for this many experts. Most models so share its code."""
        counts = (layer.experts.count for layer in self.model.stack if layer.experts)
        return round_up(max(32 * WARPS, *counts, 0), 32)

    @property
    def state_bytes(self) -> int:
        """A sequence takes this much in each recurrent layer."""
        return mixer.heads * HEAD_STATE_BYTES if (mixer := self.model.recurrence) else 0

    @property
    def convolved_bytes(self) -> int:
        """A prompt's row takes this much on its way through a recurrent layer."""
        return 4 * mixer.channels + 16 * mixer.heads if (mixer := self.model.recurrence) else 0

    @property
    def projected_bytes(self) -> int:
        """A row's projections and rates take this much in a recurrent layer."""
        mixer = self.model.recurrence
        return 4 * (mixer.channels + mixer.values + round_up(2 * mixer.heads, TILE)) if mixer else 0

    def stretch(self, heads: Heads) -> int:
        """Counts the positions that are weighed against one top score: 64, or else 32 KB."""
        return self.page * (1 if self.page == 64 or heads.width > 256 else 2)

    def variant_of(self, mixer: Attention) -> int:
        return self.variants.index(Heads.of(mixer))

    def attention_constants(self) -> dict[str, Constant]:
        """Returns the constants that heads.cuh needs."""
        return {
            **constants_of(Style),
            "STYLES": tuple(int(heads.style) for heads in self.variants),
            "PAGE": self.page,
            "VARIANTS": len(self.variants),
            "KV_HEADS": tuple(heads.kv_heads for heads in self.variants),
            "GROUPS": tuple(heads.group for heads in self.variants),
            "HEAD_SIZES": tuple(heads.head_size for heads in self.variants),
            "STRETCHES": tuple(map(self.stretch, self.variants)),
            "WINDOWS": tuple(heads.window for heads in self.variants),
        }

    def recurrence_constants(self) -> dict[str, Constant]:
        """Returns the constants that delta.cuh needs."""
        mixer = self.model.recurrence
        return {
            "DELTA_HEADS": mixer.heads if mixer else 1,
            "DELTA_KEY_HEADS": mixer.key_heads if mixer else 1,
            "INTERLEAVES": bool(mixer and mixer.is_interleaved),
            "HEAD_STATE_BYTES": HEAD_STATE_BYTES,
        }

    def spans(self, tokens: int) -> int:
        return ceil_div(tokens, WARPS * self.page)

    def attended_name(self, mixer: Attention) -> str:
        """Each variant of attention has a buffer of its own, since their padding differs."""
        return f"attended {self.variant_of(mixer)}"

    def input_name(self, phase: Product) -> str:
        """Names the buffer that holds what a product reads, in bf16."""
        if phase.reads is Buffer.ATTENDED and phase.mixer:
            return self.attended_name(phase.mixer)
        if phase.reads is Buffer.TAPS:
            return "taps"
        return normed_name(phase.norm_number) if phase.reads is Buffer.RESIDUAL else "gated"


def normed_name(number: int) -> str:
    """Names the buffer of the residual under one of its norms."""
    return f"normed {number}" if number else "normed"


def score_scale(mixer: Attention) -> float:
    """The kernels' softmax works in powers of 2."""
    return mixer.scale * math.log2(math.e)


def shape_of(program: Program) -> Shape:
    model = program.model
    variants = tuple(Heads.of(cache.mixer) for cache in program.caches)
    mixtures = {(layer.experts, layer.intermediate) for layer in model.stack if layer.experts}
    in_layers = sum(phase.layer is not None for phase in program.until(Section.CONTEXT).phases)
    per_layer, room = in_layers / model.layers, MAX_PHASES - (len(program.phases) - in_layers)
    whose = ", with the drafter's," if model.learned else ""
    for name, value, limit in (
        ("num_hidden_layers", model.layers, int(room / per_layer)),
        ("head_dim", max(heads.head_size for heads in variants), MAX_HEAD_SIZE),
        ("vocab_size", model.vocabulary, MAX_VOCABULARY),
        (f"the number of head shapes and windows{whose}", len(variants), MAX_VARIANTS),
        ("the number of expert shapes", len(mixtures), 1),
        *(("num_experts", experts.routed, MAX_EXPERTS) for experts, _ in mixtures),
        *(("num_experts_per_tok", experts.chosen, MAX_CHOSEN) for experts, _ in mixtures),
    ):
        if value > limit:
            raise ValueError(f"{name} is {value}, and the kernel's limit is {limit}")
    if model.layer_embedding % 2:
        raise ValueError("the kernel needs an even hidden_size_per_layer_input")
    if mixer := model.recurrence:
        for name, value, needed in (
            ("linear_key_head_dim", mixer.key_size, DELTA_SIZE),
            ("linear_value_head_dim", mixer.value_size, DELTA_SIZE),
            ("linear_conv_kernel_dim", mixer.taps, DELTA_TAPS),
        ):
            if value != needed:
                raise ValueError(f"{name} is {value}, and the kernel needs {needed}")
    shape = Shape(model, variants)
    if drafter := shape.block_drafter:
        value = max(mixer.head_size for mixer in drafter.body.attentions.values())
        if value > (limit := 4096 // shape.page):  # for a page to fit a slot
            raise ValueError(f"the drafter's head_dim is {value}, and this model allows {limit}")
    return shape


def workers_for(tiles: int, blocks: int) -> int:
    """Returns the fewest blocks that finish as early as all would, so that shares are even."""
    return ceil_div(tiles, ceil_div(tiles, blocks))
