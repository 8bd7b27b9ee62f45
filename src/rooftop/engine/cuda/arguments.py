"""The structures of arguments.cuh, and the constants that specialise the kernel to a model."""

import ctypes
import dataclasses
import enum
from ctypes import c_float, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ...runtime.compiler import Source
from ..options import ROWS
from ..program import FILTER_ROUNDS, Kind
from ..sampling import NOT_FINITE
from .shape import DIGITS, STRIP, THREADS, TILE, WARPS, Shape

STEP_BYTES = 1024
TALLY_BYTES = 8 * (3 + 2 * FILTER_ROUNDS * DIGITS)


class Mark(enum.IntEnum):
    """When a block leaves a time stamp in a phase."""

    WAITING = 0
    WORKING = 1
    DONE = 2


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Phase(ctypes.Structure):
    _fields_ = (
        *_fields(c_int, "kind index columns tiles workers"),
        *_fields(c_void_p, "matrix input bias gain"),
    )


class Sequence(ctypes.Structure):
    _fields_ = (
        ("seed", c_uint64),
        *_fields(c_void_p, "logits tokens pages"),
        *_fields(c_int, "newest position length limit sampled row"),
        ("inverse_temperature", c_float),
        ("top_k", c_int),
        *_fields(c_float, "top_p log_min_p"),
        *_fields(c_int, "ignore_eos wants_logprobs"),
    )


class Control(ctypes.Structure):
    _fields_ = (("sequences", Sequence * ROWS), ("steps_left", c_int), ("fault", c_uint32))


def new_arguments(phases: int) -> ctypes.Structure:
    class Arguments(ctypes.Structure):
        _fields_ = (
            *_fields(c_void_p, "control arrivals step end_tokens rotary residual normed energy"),
            *_fields(c_void_p, "qkv attended gated span_parts span_tickets logits tallies"),
            *_fields(c_void_p, "journal stop stamps"),
            ("patience", c_uint64),
            *_fields(c_float, "epsilon score_scale"),
            *_fields(c_int, "journal_width end_token_count chunk first last"),
            ("program", Phase * phases),
        )

    return Arguments()


def kernel_source(shape: Shape, phases: int, shared_bytes: int) -> Source:
    constants = {
        **{name.upper(): value for name, value in dataclasses.asdict(shape).items()},
        **{kind.name: kind for kind in Kind},
        **{f"MARK_{mark.name}": mark for mark in Mark},
        "MARKS": len(Mark),
        "PHASES": phases,
        "ROWS": ROWS,
        "WARPS": WARPS,
        "THREADS": THREADS,
        "TILE": TILE,
        "STRIP": STRIP,
        "ROUNDS": FILTER_ROUNDS,
        "DIGITS": DIGITS,
        "NOT_FINITE": NOT_FINITE,
        "SHARED_BYTES": shared_bytes,
        "ARGUMENTS_BYTES": ctypes.sizeof(new_arguments(phases)),
        "CONTROL_BYTES": ctypes.sizeof(Control),
        "STEP_BYTES": STEP_BYTES,
        "TALLY_BYTES": TALLY_BYTES,
    }
    return Source(Path(__file__).with_name("engine.cu")).where(**constants)
