"""The structures of arguments.cuh, and the constants that specialise the kernel to a model."""

import ctypes
import enum
from ctypes import c_float, c_int, c_uint64, c_void_p
from pathlib import Path

from ...runtime.compiler import Source
from ..program import Kind, Program
from . import sequences
from .matrix import Format, MatrixArgument, layout_constants
from .shape import THREADS, shape_of
from .structures import fields


class Mark(enum.IntEnum):
    """When a block leaves a time stamp in a phase."""

    WAITING = 0
    WORKING = 1
    DONE = 2


class Phase(ctypes.Structure):
    _fields_ = (
        ("matrix", MatrixArgument),
        *fields(c_void_p, "input bias gain"),
        *fields(c_int, "kind index workers"),
    )


def new_arguments(phases: int) -> ctypes.Structure:
    class Arguments(ctypes.Structure):
        _fields_ = (
            *fields(c_void_p, "control arrivals step end_tokens rotary residual normed energy"),
            *fields(c_void_p, "qkv attended gated span_parts span_tickets logits tallies"),
            *fields(c_void_p, "journal stop stamps"),
            ("patience", c_uint64),
            *fields(c_float, "epsilon score_scale"),
            *fields(c_int, "journal_width end_token_count chunk first last"),
            ("program", Phase * phases),
        )

    return Arguments()


def kernel_source(program: Program, format: Format, shared_bytes: int) -> Source:
    shape, kinds = shape_of(program.model), [phase.kind for phase in program.phases]
    return Source(Path(__file__).with_name("engine.cu")).where(
        **shape.constants(),
        **layout_constants(format),
        **sequences.CONSTANTS,
        **{kind.name: kind for kind in Kind},
        **{f"MARK_{mark.name}": mark for mark in Mark},
        MARKS=len(Mark),
        PHASES=len(kinds),
        HEAD_PHASE=kinds.index(Kind.HEAD),
        THREADS=THREADS,
        # Three fill the memory bus. Two shorten the hand-overs, which is what bounds a small model.
        IN_FLIGHT=(3 if shape.hidden > 2048 else 2) + (format is Format.PACKED),
        SHARED_BYTES=shared_bytes,
        ARGUMENTS_BYTES=ctypes.sizeof(new_arguments(len(kinds))),
    )
