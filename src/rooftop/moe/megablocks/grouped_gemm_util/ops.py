"""`grouped_gemm.ops`."""

from torch import Tensor

from ... import steps, unfused
from ...checks import FLOATS, INTEGERS, MOST_ROWS, autocast, check_tensor
from . import backend

__all__ = ["backend", "gmm"]


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """Returns `a_g @ b[g]`, or `a_g @ b[g].T`, with gradients.

    Rows after the last group are zero.
    """
    a, b = autocast(a), autocast(b)
    check_tensor("a", a, ("rows", "depth"), FLOATS)
    if a.shape[0] > MOST_ROWS:
        raise ValueError(f"a must have {MOST_ROWS} rows at most, not {a.shape[0]}")
    check_tensor("batch_sizes", batch_sizes, ("groups",), INTEGERS)
    matrix = ("width", a.shape[1]) if trans_b else (a.shape[1], "width")
    check_tensor("b", b, (len(batch_sizes), *matrix), [a.dtype], a.device)
    offsets = steps.offsets_of_sizes(batch_sizes, a.detach())
    return unfused.grouped_linear(a, b if trans_b else b.mT, None, offsets)
