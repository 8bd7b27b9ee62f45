"""The owner of an engine's weights, cache and scratch memory, and whether they will fit."""

import ctypes

import torch
from torch import Tensor

from ...runtime.card import Card
from ...runtime.integers import ceil_div
from ..capacity import Capacity
from ..executor import SCORED_ROWS
from ..options import PASS_ROWS, Launch
from ..program import Buffer, Product, Program
from ..weights.formats import Formats
from .config import (
    MAX_EXPERTS,
    MOST_SPLIT_OUTPUTS,
    STEP_ROWS,
    STRIP,
    WARPS,
    Heads,
    Shape,
    round_up,
    shape_of,
)
from .decode.structs import step_struct
from .sampler.adjust import full_table_bytes
from .sampler.structs import RowTotals
from .weights import layout
from .weights.operands import Operands

LOADING_BYTES = 256 << 20
SCORING_BYTES = 8  # for a logit, with its ranking
MOST_TOKENS = 128  # in a tile of a pass's products
LONG_PARAMETERS = (12, 1)  # the first driver that passes a kernel more than 4 KB


class Memory:
    """Nothing that it holds contains an address until `bind`, so all of it can move."""

    def __init__(
        self, program: Program, formats: Formats, capacity: Capacity, device: torch.device
    ) -> None:
        shape, self.device = shape_of(program), device
        self.operands = Operands(program, shape, formats, capacity.context, device)
        self._cache_bytes = cache_bytes(shape, capacity)
        self._lenders = [layer.mixer.borrows for layer in program.model.stack]
        self.cache = torch.empty(sum(self._cache_bytes) // 2, dtype=torch.bfloat16, device=device)
        self.page_tables = self._zeros(table_shape(shape, capacity), torch.int32)
        self.end_tokens = torch.tensor(
            sorted(program.model.end_tokens), dtype=torch.int32, device=device
        )
        # Their padding must be zero.
        self.step_buffers, self.pass_buffers = (
            {name: self._zeros((size,)) for name, size in sizes(program, shape, capacity).items()}
            for sizes in (step_bytes, pass_bytes)
        )
        self._adjustments: dict[int, Tensor] = {}

    def bind(self) -> None:
        for matrix in self.operands.matrices.values():
            matrix.bind()

    def pages_of(self, layer: int) -> int:
        """Returns the address of the KV pages that a layer reads."""
        lender = self._lenders[layer]
        return self.cache.data_ptr() + sum(self._cache_bytes[: layer if lender is None else lender])

    def adjustment_table(self, slot: int, size: int) -> Tensor | None:
        """Replaces a slot's table. Most sequences need none, so they are made on demand."""
        self._adjustments.pop(slot, None)
        if size:
            self._adjustments[slot] = self.cache.new_empty(size, dtype=torch.uint8)
        return self._adjustments.get(slot)

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)


def cache_bytes(shape: Shape, capacity: Capacity) -> list[int]:
    """Returns the size of each layer's KV pages."""
    positions = capacity.pages(shape.page) * shape.page
    mixers = (layer.mixer for layer in shape.model.stack)
    return [4 * positions * m.kv_heads * Heads.of(m).width * (m.borrows is None) for m in mixers]


def table_shape(shape: Shape, capacity: Capacity) -> tuple[int, int, int]:
    """Page tables are [slot][page][cache group]."""
    return capacity.sequences, ceil_div(capacity.longest, shape.page), len(shape.variants)


def step_bytes(program: Program, shape: Shape, capacity: Capacity) -> dict[str, int]:
    """Sizes each buffer of the persistent kernel. decode/structs.cuh says what they hold."""

    def gated(phase: Product) -> int:
        if not phase.experts:
            return layout.written_columns(phase)
        active = min(phase.experts.count, STEP_ROWS * phase.experts.chosen)
        return active * round_up(layout.written_columns(phase), WARPS * STRIP)

    per_row = (
        _common_bytes(shape)
        | {
            "sum_squares": 4 * shape.sum_squares_width,
            "products": 4 * max(map(layout.written_columns, _writers(program, Buffer.PRODUCTS))),
            "gated": 2 * max(map(gated, _writers(program, Buffer.GATED))),
            "span_parts": shape.spans(capacity.longest) * _span_bytes(shape),
            "logits": 4 * shape.model.vocabulary,
        }
        | _sequence_bytes(shape)
    )
    sizes = {name: STEP_ROWS * size for name, size in per_row.items()}
    return sizes | {"step": ctypes.sizeof(step_struct(shape))}


def pass_rows(capacity: Capacity) -> int:
    """Returns the most rows of a pass. With shared pages they can outnumber the pool's tokens."""
    most = capacity.sequences + min(PASS_ROWS, capacity.kv_tokens)
    return min(PASS_ROWS, round_up(most, MOST_TOKENS))


def pass_spans(shape: Shape, capacity: Capacity) -> int:
    """Returns the most spans that a pass's decoding rows can have between them."""
    of_all = shape.spans(capacity.attended_tokens) + capacity.sequences
    return min(capacity.sequences * shape.spans(capacity.longest), of_all)


def grouped_rows(phase: Product, rows: int) -> int:
    """Counts a product's rows: each expert's start at a multiple of 8, and a tile reads on."""
    if not (experts := phase.experts):
        return rows
    return rows * experts.chosen + 8 * experts.count + MOST_TOKENS


def logit_rows(sequences: int) -> int:
    """Rounds the rows of a pass's output layer up, so that few graphs serve all sizes."""
    return round_up(sequences, 64) if sequences > 64 else 1 << (sequences - 1).bit_length()


def pass_bytes(program: Program, shape: Shape, capacity: Capacity) -> dict[str, int]:
    """Sizes each buffer of a pass. Its logits take the place of its products."""
    rows, spans = pass_rows(capacity), pass_spans(shape, capacity)
    sparse = [phase for phase in program.products() if phase.sums_experts]

    def outputs(phases: list[Product]) -> int:
        return max(grouped_rows(phase, rows) * layout.written_columns(phase) for phase in phases)

    queries = max(heads.queries * heads.width for heads in shape.variants)
    per_row = _common_bytes(shape) | {"scales": 4, "last_rows": 4, "queries": 2 * queries}
    widest = max(map(layout.expert_rows, program.products()))
    logits = logit_rows(capacity.sequences) * shape.model.vocabulary
    sizes = {
        **{name: rows * size for name, size in per_row.items()},
        **{name: capacity.sequences * size for name, size in _sequence_bytes(shape).items()},
        "products": 4 * max(outputs(_writers(program, Buffer.PRODUCTS) + sparse), logits),
        "gated": 2 * outputs(_writers(program, Buffer.GATED)),
        "segments": 4 * WARPS * min(MOST_SPLIT_OUTPUTS, rows * widest),
        "span_parts": spans * _span_bytes(shape),
    }
    for variant in range(len(shape.variants)):
        sizes |= {f"spans {variant}": 8 * spans, f"span_count {variant}": 4}
    if sparse:
        grouped = grouped_rows(sparse[0], rows)
        per_place = {"grouped": 2 * shape.hidden_width, "grouped_scales": 4}
        per_place |= {"choices": 8, "weights": 4, "groups": 12}
        sizes |= {name: grouped * size for name, size in per_place.items()}
        sizes |= {"counts": 4 * MAX_EXPERTS, "group_count": 4}
    return sizes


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
    weights, cache = layout.weight_bytes(program, formats), sum(cache_bytes(shape, capacity))
    scoring = SCORING_BYTES * SCORED_ROWS * program.model.vocabulary  # once loading is over
    scratch = max(LOADING_BYTES, scoring) + 4 * torch.Size(table_shape(shape, capacity)).numel()
    for sizes in (step_bytes, pass_bytes):
        scratch += sum(sizes(program, shape, capacity).values())
    if program.model.suppressed_tokens:  # then every sequence has a table
        scratch += capacity.sequences * full_table_bytes(program.model)
    if weights + cache + scratch > (free := card.free_bytes()):
        raise torch.OutOfMemoryError(
            f"the weights ({weights / 1e9:.1f} GB), kv_tokens={capacity.kv_tokens} "
            f"({cache / 1e9:.1f} GB) and scratch memory ({scratch / 1e9:.1f} GB) do not fit "
            f"the {free / 1e9:.1f} GB that are free on {card.name}"
        )


def _writers(program: Program, buffer: Buffer) -> list[Product]:
    return [phase for phase in program.products() if phase.writes is buffer]


def _span_bytes(shape: Shape) -> int:
    return 4 * max(heads.queries * (heads.width + 4) for heads in shape.variants)


def _sequence_bytes(shape: Shape) -> dict[str, int]:
    tickets = max(heads.queries for heads in shape.variants)
    return {"span_tickets": 4 * tickets, "totals": ctypes.sizeof(RowTotals)}


def _common_bytes(shape: Shape) -> dict[str, int]:
    """Sizes a row's part of the buffers that a step and a pass both have."""
    return {
        "residual": 4 * shape.hidden_width,
        "normed": 2 * shape.hidden_width,
        "layer_embeddings": 4 * shape.model.layers * shape.layer_embedding_width,
        **{f"attended {n}": 2 * heads.attended_width for n, heads in enumerate(shape.variants)},
    }
