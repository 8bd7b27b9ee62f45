"""The Triton kernels, behind functions with the signatures of those in `reference`."""

from .bins import cumsum, histogram, indices, offsets_of, replicate
from .gated import multiply_and_activate, multiply_and_differentiate
from .products import multiply, multiply_transposed
from .rows import combine, dot_rows, sum_groups
from .sorting import route, sort

__all__ = [
    "combine",
    "cumsum",
    "dot_rows",
    "histogram",
    "indices",
    "multiply",
    "multiply_and_activate",
    "multiply_and_differentiate",
    "multiply_transposed",
    "offsets_of",
    "replicate",
    "route",
    "sort",
    "sum_groups",
]
