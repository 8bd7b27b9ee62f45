"""The host's side of prefill_rows.cu."""

import ctypes
from ctypes import c_float, c_int, c_void_p

from ..config import MAX_EXPERTS, WARPS, source
from ..structures import fields
from ..weights.matrix import Format, MatrixArgument, layout_constants

THREADS = 32 * WARPS
SOURCE = source("prefill/rows.cu").where(
    **layout_constants([Format.BF16, Format.PACKED]), MAX_EXPERTS=MAX_EXPERTS
)


class Arguments(ctypes.Structure):
    _fields_ = (
        ("table", MatrixArgument),
        *fields(c_void_p, "rows gain residual normed scales products own softmax"),
        *fields(c_void_p, "counts choices weights grouped grouped_scales groups group_count"),
        *fields(c_float, "epsilon scale"),
        *fields(c_int, "row_count capacity hidden hidden_width width layers own_size"),
        *fields(c_int, "experts chosen sums_chosen grouped_capacity group_rows"),
    )
