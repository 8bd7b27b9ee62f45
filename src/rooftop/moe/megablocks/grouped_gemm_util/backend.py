"""`grouped_gemm.backend`."""

from torch import Tensor

from ... import native
from ...checks import FLOATS, INTEGERS, check_tensor

__all__ = ["gmm"]


def gmm(
    a: Tensor,
    b: Tensor,
    batch_sizes: Tensor,
    trans_a: bool = False,
    trans_b: bool = False,
    c: Tensor | None = None,
) -> Tensor:
    """Calls `native.gmm`. Without `c` it allocates one, with zero rows after the last group."""
    if c is None:
        check_tensor("a", a, ("rows", "depth"), FLOATS, error=RuntimeError)
        check_tensor("batch_sizes", batch_sizes, ("groups",), INTEGERS, error=RuntimeError)
        if trans_a:
            check_tensor("b", b, ("rows", "width"), FLOATS, error=RuntimeError)
            c = a.new_empty(len(batch_sizes), a.shape[1], b.shape[1])
        else:
            check_tensor("b", b, ("groups", "rows", "columns"), FLOATS, error=RuntimeError)
            c = a.new_zeros(len(a), b.shape[1 if trans_b else 2])
    return native.gmm(a, b, c, batch_sizes, trans_a, trans_b)
