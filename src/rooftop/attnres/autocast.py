"""Mixed dtypes under autocast. Tensors are only ever widened, as a residual sum would widen them.

What is no tensor of a supported dtype passes unchanged, for the checks to name.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .plan import DTYPES


def is_enabled(rows: object) -> bool:
    return isinstance(rows, Tensor) and torch.is_autocast_enabled("cuda" if rows.is_cuda else "cpu")


def alike(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """Casts all the tensors to float32, unless they all have `dtype`."""
    if all(x.dtype == dtype for x in tensors if _is_supported(x)):
        return list(tensors)
    return [x.float() if _is_supported(x) else x for x in tensors]


def _is_supported(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in DTYPES
