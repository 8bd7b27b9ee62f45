"""The owner of an engine's weights, cache and scratch memory, and whether they will fit."""

import ctypes
from dataclasses import replace

import torch
from torch import Tensor

from ...runtime.card import Card
from ...runtime.integers import ceil_div
from ...runtime.structs import read_struct
from ..capacity import Budget, Capacity, Room
from ..executor import SCORED_ROWS
from ..kv import Companion, KvMemory
from ..models import DraftHead
from ..options import PASS_ROWS, Launch
from ..program import Buffer, Product, Program, Section
from ..weights.formats import Formats
from .config import (
    MOST_SPLIT_OUTPUTS,
    PIECE_ROWS,
    ROOT,
    STEP_ROWS,
    STRIP,
    WARPS,
    Shape,
    normed_name,
    round_up,
    shape_of,
)
from .decode.structs import step_struct
from .sampler.adjust import full_table_bytes
from .sampler.structs import RowTotals
from .weights import layout
from .weights.operands import Operands, rotaries

LOADING_BYTES = 256 << 20
NO_CONTEXT = 1  # shorter than any that runs
SCORING_BYTES = 8  # for a logit, with its ranking
ROW_MULTIPLE = 128  # that a pass's rows may be rounded up to
ROW_SPAN_BYTES = ctypes.sizeof(read_struct(ROOT / "prefill/spans.cu", "RowSpan"))
LONG_PARAMETERS = (12, 1)  # the first driver that passes a kernel more than 4 KB


class Memory:
    """Nothing that it holds contains an address until `bind`, so all of it can move."""

    def __init__(
        self, program: Program, formats: Formats, capacity: Capacity, device: torch.device
    ) -> None:
        shape, self.device = shape_of(program), device
        self._program, self._shape, self._capacity = program, shape, capacity
        self.operands = Operands(program, shape, formats, NO_CONTEXT, device)
        page_bytes = [shape.page * size for size in token_bytes(shape)]
        self.kv = KvMemory(program, page_bytes, shape.state_bytes, device, companions(shape))
        self.release()
        self.acquire()

    def weights(self, of_drafter: bool = False) -> list[Tensor]:
        """Lists the tensors of the matrices and the biases. The rest are small, and stay."""
        program, operands = self._program, self.operands
        own = program.until(Section.CONTEXT).matrices()
        matrices = [each for name, each in operands.matrices.items() if (name in own) != of_drafter]
        vectors = zip(program.phases, operands.vectors, strict=True)
        biases = [v for p, v in vectors if isinstance(p, Product) and bool(p.section) == of_drafter]
        tensors = [tensor for matrix in matrices for tensor in matrix.tensors()]
        return tensors + [bias.values for bias in biases if bias]

    def acquire(self) -> None:
        self.resize(self._capacity.first_room(self._program, self._shape.page))

    def release(self) -> None:
        """Lets go of all but the weights."""
        self.room = Room(NO_CONTEXT, ())
        self.kv.layers.clear()  # first, since the card may be too full for the smallest table
        self.operands.set_context(NO_CONTEXT)
        self.page_tables = self._zeros((0,))
        self.step_buffers: dict[str, Tensor] = {}
        self.pass_buffers: dict[str, Tensor] = {}
        self._adjustments: dict[int, Tensor] = {}

    def growth_bytes(self, room: Room) -> int:
        """Returns the free memory that `resize` needs, if some is to stay for the rest."""
        scratch = context_bytes(self._program, replace(self._capacity, context=room.context))
        moves = room.context != self.room.context
        return self.kv.growth_bytes(room) + moves * scratch + passing_bytes(self._program)

    def resize(self, room: Room) -> None:
        """Keeps the KV, but not the page tables. The kernels must then be bound again."""
        moves, self.room = room.context != self.room.context, room
        if moves:
            self.operands.set_context(room.context)
            self._size_scratch(room.context)
        self.kv.resize(room)

    def bind(self) -> None:
        for matrix in self.operands.matrices.values():
            matrix.bind()

    @property
    def paged_buffers(self) -> dict[str, Tensor]:
        return {each.name: self.kv.layers[each.name] for each in companions(self._shape)}

    def pages_of(self, layer: int) -> int:
        """Returns the address of the KV pages or the states that a layer reads."""
        return self.kv.of(layer).data_ptr()

    def adjustment_table(self, slot: int, size: int) -> Tensor | None:
        """Replaces a slot's table. Most sequences need none, so they are made on demand."""
        self._adjustments.pop(slot, None)
        if size:
            self._adjustments[slot] = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._adjustments.get(slot)

    def _size_scratch(self, context: int) -> None:
        capacity = replace(self._capacity, context=context)
        self.page_tables = self._zeros(table_shape(self._shape, capacity), torch.int32)
        for buffers, sizes in ((self.step_buffers, step_bytes), (self.pass_buffers, pass_bytes)):
            for name, size in sizes(self._program, self._shape, capacity).items():
                if name not in buffers or len(buffers[name]) != size:
                    buffers[name] = self._zeros((size,))  # their padding must be zero

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)


def token_bytes(shape: Shape) -> list[int]:
    """Returns the size of a position's KV in one layer of each cache group."""
    return [4 * heads.kv_heads * heads.width for heads in shape.variants]


def companions(shape: Shape) -> list[Companion]:
    """A draft head needs the model's output before a row, even if a cached page ends there."""
    sizes = {"paged_tokens": 4 * shape.page} if shape.model.drafter else {}
    if isinstance(shape.model.drafter, DraftHead):
        sizes["paged_outputs"] = 2 * shape.hidden_width
    return [Companion(name, shape.tokens_variant, size) for name, size in sizes.items()]


def table_shape(shape: Shape, capacity: Capacity) -> tuple[int, int, int]:
    """Page tables are [slot][page][cache group]."""
    return capacity.sequences, ceil_div(capacity.longest, shape.page), len(shape.variants)


def step_bytes(program: Program, shape: Shape, capacity: Capacity) -> dict[str, int]:
    """Sizes each buffer of the persistent kernel. decode/structs.cuh says what they hold."""

    def gated(phase: Product) -> int:
        if not phase.experts:
            return layout.written_columns(phase)
        active = min(phase.experts.count, STEP_ROWS * phase.experts.chosen)
        return active * layout.expert_columns(phase)

    per_row = _common_bytes(program, shape) | {
        "twin_normed": 2 * shape.hidden_width,
        "sum_squares": 2 * 4 * shape.sum_squares_width,
        "products": 4 * max(map(layout.written_columns, _writers(program, Buffer.PRODUCTS))),
        "gated": 2 * max(_recurrent_outputs(shape), *map(gated, _writers(program, Buffer.GATED))),
        "span_parts": shape.spans(capacity.longest + shape.overhang) * _span_bytes(shape),
        "span_tickets": 4 * max(heads.queries for heads in shape.variants),
        "logits": 4 * shape.model.vocabulary,
        "totals": ctypes.sizeof(RowTotals),
    }
    if shape.model.drafter:
        per_row["draft_scratch"] = 4 * (128 + 4) * ceil_div(shape.model.vocabulary, 128)
        per_row |= {f"kept {n}": shape.projected_bytes for n in shape.model.recurrent_layers}
    if drafter := shape.block_drafter:
        folded = layout.MOST_FOLDED * round_up(drafter.markov_rank, STRIP)
        per_row["gated"] = max(per_row["gated"], 2 * folded)
    sizes = {name: STEP_ROWS * size for name, size in per_row.items()}
    return sizes | {"step": ctypes.sizeof(step_struct(shape))}


def pass_rows(capacity: Capacity) -> int:
    """Returns the most rows of a pass. With shared pages they can outnumber the pool's tokens."""
    most = capacity.sequences + min(PASS_ROWS, capacity.kv_tokens)
    return min(PASS_ROWS, round_up(most, ROW_MULTIPLE))


def pass_spans(shape: Shape, capacity: Capacity) -> int:
    """Returns the most spans that a pass's decoding rows can have between them."""
    of_all = shape.spans(capacity.attended_tokens) + capacity.sequences
    return min(capacity.sequences * shape.spans(capacity.longest), of_all)


def grouped_rows(phase: Product, rows: int) -> int:
    """Counts a product's rows: each expert's start at a multiple of 8."""
    if not (experts := phase.experts):
        return rows
    return rows * experts.chosen + 8 * experts.count


def body_rows(rows: int) -> int:
    """Rounds a pass's rows up to the products' pieces, so that few graphs serve all sizes."""
    return next((n for n in PIECE_ROWS if n >= rows), round_up(rows, 64 if rows <= 512 else 128))


def logit_rows(sequences: int) -> int:
    """Does the same for its output layer."""
    if sequences <= PIECE_ROWS[0]:
        return 1 << (sequences - 1).bit_length()
    return min(body_rows(sequences), round_up(sequences, 32))


def pass_bytes(program: Program, shape: Shape, capacity: Capacity) -> dict[str, int]:
    """Sizes each buffer of a pass. Its logits take the place of its products."""
    program = program.until(Section.DRAFTER)
    rows, spans = pass_rows(capacity), pass_spans(shape, capacity)
    sparse = [phase for phase in program.products() if phase.sums_experts]

    def outputs(phases: list[Product]) -> int:
        return max(grouped_rows(phase, rows) * layout.written_columns(phase) for phase in phases)

    queries = max(heads.queries * heads.width for heads in shape.variants)
    per_row = _common_bytes(program, shape) | {"scales": 4, "last_rows": 4, "queries": 2 * queries}
    widest = max(map(layout.expert_rows, program.products()))
    logits = logit_rows(capacity.sequences) * shape.model.vocabulary
    sizes = {
        **{name: rows * size for name, size in per_row.items()},
        "totals": ctypes.sizeof(RowTotals) * capacity.sequences,
        "carried_tokens": 4 * capacity.sequences,
        "products": 4 * max(outputs(_writers(program, Buffer.PRODUCTS)), logits),
        "gated": 2
        * max(rows * _recurrent_outputs(shape), outputs(_writers(program, Buffer.GATED))),
        "convolved": rows * shape.convolved_bytes,
        "terms": 4 * WARPS * min(MOST_SPLIT_OUTPUTS, rows * widest),
        "span_parts": spans * _span_bytes(shape),
    }
    for variant in range(len(shape.variants)):
        sizes |= {f"spans {variant}": ROW_SPAN_BYTES * spans, f"span_count {variant}": 4}
        sizes[f"first_spans {variant}"] = 4 * capacity.sequences
    if sparse:
        grouped = grouped_rows(sparse[0], rows)
        per_place = {"grouped": 2 * shape.hidden_width, "grouped_scales": 4}
        per_place |= {"choices": 8, "weights": 4, "groups": 12}
        sizes |= {name: grouped * size for name, size in per_place.items()}
        sizes |= {"counts": 4 * shape.expert_places, "group_count": 4}
    return sizes


def context_bytes(program: Program, capacity: Capacity) -> int:
    """Counts the rotary tables, the page tables and the spans, which grow with the context."""
    shape = shape_of(program)
    spans = STEP_ROWS * shape.spans(capacity.longest) + pass_spans(shape, capacity)
    tables = torch.Size(table_shape(shape, capacity)).numel()
    turns = capacity.context * sum(width for _, width in rotaries(program))
    return spans * _span_bytes(shape) + 4 * (tables + turns)


def passing_bytes(program: Program) -> int:
    """Loading needs this much for a while, and later so does scoring."""
    return max(LOADING_BYTES, SCORING_BYTES * SCORED_ROWS * program.model.vocabulary)


def scratch_bytes(program: Program, capacity: Capacity) -> int:
    shape, size = shape_of(program), passing_bytes(program) + context_bytes(program, capacity)
    for sizes in (step_bytes(program, shape, capacity), pass_bytes(program, shape, capacity)):
        size += sum(sizes.values()) - sizes["span_parts"]
    pages = (capacity.start or capacity).room(program, shape.page).pages
    size += sum(pages[each.group] * each.page_bytes for each in companions(shape))
    if program.model.suppressed_tokens:  # then every sequence has a table
        size += capacity.sequences * full_table_bytes(program.model)
    return size


def budget_of(program: Program, formats: Formats, card: Card) -> Budget:
    sizes, weights = token_bytes(shape_of(program)), layout.weight_bytes(program, formats)
    return Budget(
        card.free_bytes(),
        sizes,
        lambda each: weights + scratch_bytes(program, each),
        _state_bytes(shape_of(program)),
    )


def check_fit(
    program: Program, formats: Formats, capacity: Capacity, launch: Launch, card: Card
) -> None:
    """Needs only the config, so that it can refuse before any weights are downloaded."""
    shape = shape_of(program)
    if card.cuda_version < LONG_PARAMETERS:
        raise RuntimeError(
            "the engine's kernel needs NVIDIA's driver 530 or later, for CUDA 12.1, and this one "
            "supports CUDA {}.{}".format(*card.cuda_version)
        )
    if (launch.blocks or 1) > card.multiprocessors:
        raise ValueError(
            f"blocks={launch.blocks} cannot be resident together: "
            f"{card.name} has {card.multiprocessors} multiprocessors"
        )
    first = capacity.start or capacity
    cache = sum(first.layer_bytes(program, token_bytes(shape))) + first.states * _state_bytes(shape)
    weights = layout.weight_bytes(program, formats)
    scratch = scratch_bytes(program, replace(capacity, context=first.context))
    if weights + cache + scratch > (free := card.free_bytes()):
        raise torch.OutOfMemoryError(
            f"the weights ({weights / 1e9:.1f} GB), kv_tokens={first.kv_tokens} "
            f"({cache / 1e9:.1f} GB) and scratch memory ({scratch / 1e9:.1f} GB) do not fit "
            f"the {free / 1e9:.1f} GB that are free on {card.name}"
        )


def _writers(program: Program, buffer: Buffer) -> list[Product]:
    return [phase for phase in program.products() if phase.writes is buffer]


def _state_bytes(shape: Shape) -> int:
    return shape.state_bytes * len(shape.model.recurrent_layers)


def _recurrent_outputs(shape: Shape) -> int:
    return mixer.values if (mixer := shape.model.recurrence) else 0


def _span_bytes(shape: Shape) -> int:
    return 4 * max(heads.queries * (heads.width + 4) for heads in shape.variants)


def _common_bytes(program: Program, shape: Shape) -> dict[str, int]:
    """Sizes a row's part of the buffers that a step and a pass both have."""
    return {
        "residual": 4 * shape.hidden_width,
        "taps": 2 * layout.taps_width(program),
        **{normed_name(p.norm_number): 2 * shape.hidden_width for p in program.products()},
        "aside": 4 * max(map(layout.written_columns, _writers(program, Buffer.ASIDE)), default=0),
        "layer_embeddings": 4 * shape.model.layers * shape.layer_embedding_width,
        **{f"attended {n}": 2 * heads.attended_width for n, heads in enumerate(shape.variants)},
    }
