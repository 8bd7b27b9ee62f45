"""The kernel's compile-time sizes: a pure function of the model."""

import math
from dataclasses import asdict, dataclass

from ..models import Model
from .support import kernel_gaps

WARPS = 8  # that compute; also the number of segments in every sum along k
THREADS = 32 * (WARPS + 4)
TILE = 8  # rows of a matrix that a block takes at a time
STRIP = 128  # columns that a warp takes at a time
DIGITS = 256  # of one round of a filter's radix selection

MAX_LAYERS = 110  # the program must fit a kernel's 32 KB of arguments
MAX_HEAD_SIZE = 256
MAX_GROUP_WIDTH = 2048  # the queries of one KV head must fit shared memory
MAX_VOCABULARY = 2**23 - 1  # the sum of fixed-point masses must fit 64 bits


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Shape:
    """Each width is a size padded with zeros."""

    hidden: int
    hidden_width: int
    energy_width: int
    kv_heads: int
    group: int  # query heads for each KV head
    head_size: int
    head_width: int
    head_norm: bool
    part_width: int  # a head's weighted values, its top score and its sum of weights
    page: int  # positions
    qkv_width: int
    attended_width: int
    gated_width: int
    vocabulary: int

    @property
    def page_bytes(self) -> int:
        """Of one layer and one KV head."""
        return self.page * self.head_width * 4

    @property
    def score_scale(self) -> float:
        return math.log2(math.e) / math.sqrt(self.head_size)

    def constants(self) -> dict[str, int]:
        return {name.upper(): value for name, value in asdict(self).items()}


def shape_of(model: Model) -> Shape:
    if gaps := kernel_gaps(model):
        raise ValueError(f"the model has what the kernel does not support: {', '.join(gaps)}")
    head_width, group = round_up(model.head_size, 16), model.heads // model.kv_heads
    for name, value, limit in (
        ("num_hidden_layers", model.layers, MAX_LAYERS),
        ("head_dim", model.head_size, MAX_HEAD_SIZE),
        ("head_dim times the query heads per KV head", group * head_width, MAX_GROUP_WIDTH),
        ("vocab_size", model.vocabulary, MAX_VOCABULARY),
    ):
        if value > limit:
            raise ValueError(f"{name} is {value}, and the kernel's limit is {limit}")
    hidden_width = round_up(model.hidden, STRIP)
    return Shape(
        hidden=model.hidden,
        hidden_width=hidden_width,
        energy_width=round_up(hidden_width // TILE, 128),
        kv_heads=model.kv_heads,
        group=group,
        head_size=model.head_size,
        head_width=head_width,
        head_norm=model.head_norm,
        part_width=head_width + 4,
        page=64 if head_width <= 64 else 32 if head_width <= 128 else 16,  # fills a slot
        qkv_width=(model.heads + 2 * model.kv_heads) * head_width,
        attended_width=round_up(model.heads * head_width, STRIP),
        gated_width=round_up(model.intermediate, STRIP),
        vocabulary=model.vocabulary,
    )


def workers_for(tiles: int, blocks: int) -> int:
    """The fewest blocks that finish as early as all would, so that their shares are even."""
    return -(-tiles // -(-tiles // blocks))
