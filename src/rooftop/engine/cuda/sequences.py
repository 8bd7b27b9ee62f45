"""The structures of sequences.cuh."""

import ctypes
from ctypes import c_float, c_int, c_uint32, c_uint64, c_void_p

from ..options import MAX_TOP_LOGPROBS, ROWS
from ..program import FILTER_ROUNDS
from ..reference.sampling import NOT_FINITE
from .config import DIGITS
from .structures import fields

STEP_BYTES = 1024
TALLY_BYTES = 8 * (3 + 2 * FILTER_ROUNDS * DIGITS)
UNWRITTEN = -1  # a journal entry with token -1, which the kernel never gives
USE_AS_OUTPUT = 2
PEAKS = 32


class Penalties(ctypes.Structure):
    _fields_ = fields(c_float, "repetition inverse_repetition presence frequency")


class Survey(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "bias uses adjusted rankings"),
        ("penalties", Penalties),
        ("top_count", c_int),
        ("favourite", c_uint64),
        ("peaks", c_uint64 * PEAKS),
        ("ranked", c_uint64 * MAX_TOP_LOGPROBS),
    )


class Sequence(ctypes.Structure):
    _fields_ = (
        ("seed", c_uint64),
        *fields(c_void_p, "logits tokens pages residual survey"),
        *fields(c_int, "newest position length limit sampled row"),
        ("inverse_temperature", c_float),
        ("top_k", c_int),
        *fields(c_float, "top_p log_min_p"),
        *fields(c_int, "ignore_eos wants_logprobs"),
    )


class Control(ctypes.Structure):
    _fields_ = (("sequences", Sequence * ROWS), ("steps_left", c_int), ("fault", c_uint32))


CONSTANTS = {
    "ROWS": ROWS,
    "ROUNDS": FILTER_ROUNDS,
    "DIGITS": DIGITS,
    "NOT_FINITE": NOT_FINITE,
    "MAX_TOP_LOGPROBS": MAX_TOP_LOGPROBS,
    "PEAKS": PEAKS,
    "USE_AS_OUTPUT": USE_AS_OUTPUT,
    "SURVEY_BYTES": ctypes.sizeof(Survey),
    "CONTROL_BYTES": ctypes.sizeof(Control),
    "STEP_BYTES": STEP_BYTES,
    "TALLY_BYTES": TALLY_BYTES,
}
