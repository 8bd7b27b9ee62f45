"""The structures of arguments.cuh, and the constants that specialise the kernel to a model."""

import ctypes
import enum
import functools
import math
import operator
from ctypes import c_float, c_int, c_uint16, c_uint64, c_void_p

from ....runtime.card import Card
from ....runtime.compiler import Source
from ... import program as programs
from ...options import ROWS
from ...program import Kind, Program
from .. import sequences
from ..config import TILE, WARPS, Heads, Shape, shape_of, source
from ..structures import fields
from ..weights import layout
from ..weights.matrix import UNIT_BYTES, Format, MatrixArgument, layout_constants

THREADS = 32 * (WARPS + 4)
# Enough to fill the memory bus. More would lengthen the hand-overs, which queue behind them.
IN_FLIGHT = {Format.BF16: 2, Format.PACKED: 3, Format.FP8: 3, Format.NF4: 4}


class Mark(enum.IntEnum):
    """When a block leaves a time stamp in a phase."""

    WAITING = 0
    WORKING = 1
    DONE = 2


class Flag(enum.IntFlag):
    SPARSE = enum.auto()  # a product with the chosen experts
    UNNORMED = enum.auto()  # a product that neither follows a norm nor adds to the residual
    BORROWS = enum.auto()
    SECOND_VARIANT = enum.auto()


class Phase(ctypes.Structure):
    _fields_ = (
        ("matrix", MatrixArgument),
        *fields(c_void_p, "rows vector gain"),
        *fields(c_uint16, "kind flags index workers"),
        ("scale", c_float),
    )


def new_arguments(phases: int) -> ctypes.Structure:
    class Arguments(ctypes.Structure):
        _fields_ = (
            *fields(c_void_p, "control arrivals step end_tokens residual normed energy"),
            *fields(c_void_p, "products gated own span_parts span_tickets logits tallies"),
            *fields(c_void_p, "journal stop stamps"),
            ("patience", c_uint64),
            *fields(c_float, "epsilon clip cap"),
            *fields(c_int, "journal_width end_token_count chunk first last"),
            ("program", Phase * phases),
        )

    return Arguments()


def flags_of(phase: programs.Phase, shape: Shape) -> Flag:
    flags = Flag(0)
    if phase.stacked:
        flags |= Flag.SPARSE
    if phase.to_branch or phase.kind in (Kind.LAYER_PROJECT, Kind.LAYER_GATE):
        flags |= Flag.UNNORMED
    if phase.attention and phase.attention.borrows is not None:
        flags |= Flag.BORROWS
    return flags | Flag.SECOND_VARIANT * shape.variant_of(phase.attention)


def scale_of(phase: programs.Phase) -> float:
    if phase.kind is Kind.ATTENTION and phase.attention:
        return phase.attention.scale * math.log2(math.e)
    return phase.scale


def team_of(heads: Heads, shared_bytes: int) -> int:
    """The most query heads that an item of attention can take. No bit depends on it."""
    room = min(62_000, shared_bytes - 55_000) - 4 * ROWS * heads.width
    most = min(8, room // ((4 * WARPS + 2) * (heads.width + 8)))
    return max((n for n in range(1, most + 1) if heads.group % n == 0), default=1)


def kernel_source(program: Program, plain: Format, card: Card) -> Source:
    model, shape, formats = program.model, shape_of(program), layout.formats_in(program, plain)
    kinds = [phase.kind for phase in program.phases]
    sparse = next((p for p in program.phases if p.experts and p.kind is Kind.GATE_UP), None)
    experts = sparse and sparse.experts
    slot_units = max(UNIT_BYTES[Format.BF16], 2 * UNIT_BYTES[Format.FP8] * (Format.FP8 in formats))
    return source("decode/engine.cu").where(
        **shape.attention_constants(),
        **layout_constants(formats),
        **sequences.CONSTANTS,
        **{kind.name: kind for kind in Kind},
        **dict(Flag.__members__),
        **{f"MARK_{mark.name}": mark for mark in Mark},
        MARKS=len(Mark),
        KINDS=sum(1 << kind for kind in set(kinds)),
        FLAGS=functools.reduce(operator.or_, (flags_of(p, shape) for p in program.phases)),
        PHASES=len(kinds),
        HEAD_PHASE=kinds.index(Kind.HEAD),
        ARGUMENTS_BYTES=ctypes.sizeof(new_arguments(len(kinds))),
        HIDDEN=model.hidden,
        HIDDEN_WIDTH=shape.hidden_width,
        ENERGY_WIDTH=shape.energy_width,
        VOCABULARY=model.vocabulary,
        LAYERS=model.layers,
        OWN_SIZE=model.layer_embedding,
        OWN_WIDTH=shape.own_width,
        GELU=model.activation == "gelu",
        CAPS=model.logit_cap is not None,
        EXPERTS=experts.count if experts else 0,
        CHOSEN=experts.chosen if experts else 0,
        SUMS_CHOSEN=bool(experts and experts.normalised),
        EXPERT_TILES=layout.expert_rows(sparse) // TILE if sparse else 1,
        VARIANTS=len(shape.variants),
        TEAM_0=team_of(shape.variants[0], card.shared_bytes),
        TEAM_1=team_of(shape.variants[-1], card.shared_bytes),
        PORTABLE=card.is_portable,
        THREADS=THREADS,
        FETCHING_WARPS=3 if card.is_portable else 1,  # one warp's small copies reach only 2 TB/s
        AHEAD=2 if card.is_portable else 0,
        SHARED_BYTES=card.shared_bytes,
        SLOT_BYTES=WARPS * slot_units,
        IN_FLIGHT=3 if card.is_portable else IN_FLIGHT[max(formats)],
    )
