"""The host's side of attention.cu, for prompts, and of spans.cu, for decoding rows."""

import enum
from collections.abc import Iterator

from torch import Tensor

from ....runtime.card import Card
from ....runtime.compiler import Constant
from ....runtime.graph import Call
from ....runtime.integers import ceil_div
from ....runtime.structs import read_struct
from ...program import Attend, Place
from ..config import ROOT, WARPS, Shape, round_up, score_scale, source
from .steps import PassPlan

MOST_STAGES = 4
WIDEST_SLICE = 128  # of the values, which the registers bound
WIDEST_HEAD = 256  # that leaves the registers to add its own terms, and to finish its own row
SPAN_SLOTS = 4, 2  # for pages; the first where that still lets all rows start at once

TILES, SPANS = source("prefill/attention.cu"), source("prefill/spans.cu")
PassRow = read_struct(ROOT / "prefill/tiles.cuh", "PassRow")
QueryTile = read_struct(TILES.path, "QueryTile")
TileArguments, SpanArguments = (read_struct(each.path, "Arguments") for each in (TILES, SPANS))


class Decoders(enum.IntEnum):
    """This says what a pass's decoding rows may be like."""

    NONE = 0
    SHORT = enum.auto()  # each has a single span
    LONG = enum.auto()


def _constants(shape: Shape, variant: int, card: Card) -> dict[str, Constant]:
    own = {"WARPS": WARPS, "FETCHING_WARPS": 1, "VARIANT": variant, "PORTABLE": card.is_portable}
    return shape.attention_constants() | own


class TilePlan:
    """This says how a block works on a tile of a prompt's queries."""

    def __init__(self, shape: Shape, variant: int, card: Card) -> None:
        heads = self.heads = shape.variants[variant]
        self.slices = ceil_div(heads.width, WIDEST_SLICE)
        width = round_up(ceil_div(heads.width, self.slices), 16)
        stage_bytes, room = 4 * shape.stretch(heads) * heads.width, card.shared_bytes - 128
        folded_bytes = 4 * width * (self.slices > 1)  # of a query
        self.queries = 128 if 128 * folded_bytes + 2 * stage_bytes <= room else 64
        self.threads = 2 * self.queries + 128 * (not card.is_portable)
        stages = min(MOST_STAGES, (room - self.queries * folded_bytes) // stage_bytes)
        self.shared_bytes = stages * stage_bytes + self.queries * folded_bytes + 128
        self.source = TILES.where(
            **_constants(shape, variant, card),
            QUERIES=self.queries,
            SLICE=width,
            WIDEST_HEAD=WIDEST_HEAD,
            STAGES=stages,
            SHARED_BYTES=self.shared_bytes,
        )

    def whole_tiles(self, rows: int) -> int:
        return ceil_div(rows * self.heads.group, self.queries)

    def tiles(self, chunks: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
        """Cuts each (start, end, first row) into `QueryTile`s. The longest go first."""
        group, listed = self.heads.group, []
        for start, end, row in chunks:
            for first in range(start * group, end * group, self.queries):
                listed.append((first, min(first + self.queries, end * group), row - start))
        return sorted(listed, reverse=True)


class SpanPlan:
    """This says how a block works on a span of a decoding row."""

    def __init__(self, shape: Shape, variant: int, card: Card) -> None:
        heads = shape.variants[variant]
        scratch = round_up(heads.team * (2 * heads.width + 16) + 8 * max(SPAN_SLOTS), 128)
        sizes = {slots: scratch + slots * 4 * shape.page * heads.width for slots in SPAN_SLOTS}
        self.shared_bytes = {n: size for n, size in sizes.items() if size <= card.shared_bytes}
        self.folds_all = heads.width > WIDEST_HEAD
        self.source = SPANS.where(
            **_constants(shape, variant, card),
            TEAM=heads.team,
            FEWEST_FOLDED=1 if self.folds_all else 2,
            MOST_SLOTS=max(SPAN_SLOTS),
            SCRATCH_BYTES=scratch,
        )


class Attention:
    """These are the launches of one variant of attention."""

    def __init__(
        self,
        shape: Shape,
        variant: int,
        buffers: dict[str, Tensor],
        capacity: int,
        card: Card,
        blocks: int,
    ) -> None:
        self._card, self._shape = card, shape
        self._tiles, self._spans = TilePlan(shape, variant, card), SpanPlan(shape, variant, card)
        self._attend_spans = card.kernel(self._spans.source, "attend_spans")
        self._blocks = {
            slots: blocks * self._attend_spans.resident_blocks(32, shared)
            for slots, shared in self._spans.shared_bytes.items()
        }
        self._for_tiles = TileArguments(capacity=capacity)
        decoders = buffers["plan"].data_ptr() + PassPlan.decoders.offset
        self._for_spans = SpanArguments(decoders=decoders, capacity=capacity)
        names = "tiles", "spans", "span_count", "first_spans", "attended"
        own = {name: buffers[f"{name} {variant}"] for name in names}
        self._sequences = len(own["first_spans"]) // 4
        self._for_tiles.point_to(buffers | own)
        self._for_spans.point_to(buffers | own)

    def list_spans(self) -> Call:
        kernel = self._card.kernel(self._spans.source, "list_spans")
        return Call(kernel, 1, 32 * WARPS, bytes(self._for_spans), 4 * WARPS)

    def calls(
        self,
        phase: Attend,
        pages: int,
        rotary: int | None,
        gains: int | None,
        rows: int,
        tiles: int,
        decoders: Decoders,
        **terms: int | None,
    ) -> Iterator[Call]:
        """With `terms`, which are fields of the arguments, it first finishes the projections."""
        plan, heads, kernel = self._tiles, self._tiles.heads, self._card.kernel
        mixer = phase.mixer
        layer, borrows = {"cache": pages, "scale": score_scale(mixer)}, mixer.borrows is not None
        arguments = self._for_tiles.bytes_with(
            **layer,
            rotary=rotary,
            gains=gains,
            epsilon=self._shape.epsilon(phase),
            clip=mixer.clip or 0,
            row_count=rows,
            borrows=borrows,
            **terms,
        )
        warps = rows * (ceil_div(heads.queries, 2) + (0 if borrows else heads.kv_heads))
        place = kernel(plan.source, "add_and_place_heads" if terms else "place_heads")
        yield Call(place, ceil_div(warps, WARPS), 32 * WARPS, arguments)
        if tiles:
            blocks, threads = tiles * heads.kv_heads * plan.slices, plan.threads
            yield Call(kernel(plan.source, "attend"), blocks, threads, arguments, plan.shared_bytes)
        if decoders:
            teams = rows * heads.queries // heads.team
            slots = next(
                (n for n, blocks in self._blocks.items() if teams <= blocks), SPAN_SLOTS[-1]
            )
            arguments = self._for_spans.bytes_with(**layer, sinks=gains, slots=slots)
            shared = self._spans.shared_bytes[slots]
            yield Call(self._attend_spans, self._blocks[slots], 32, arguments, shared)
        if decoders is Decoders.LONG or (decoders and self._spans.folds_all):
            blocks = ceil_div(min(rows, self._sequences) * heads.queries * heads.width, 128 * WARPS)
            yield Call(kernel(self._spans.source, "fold_rows"), blocks, 32 * WARPS, arguments)
        if mixer.is_gated and not isinstance(phase, Place):
            blocks = ceil_div(rows * heads.queries * heads.width, 128 * WARPS)
            arguments = self._for_tiles.bytes_with(row_count=rows)
            yield Call(kernel(plan.source, "gate_heads"), blocks, 32 * WARPS, arguments)
