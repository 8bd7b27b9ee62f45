"""The public functions. Their arguments have the names that PyTorch gives them.

precision: "fp32" has the accuracy of float32 LAPACK. "tf32" rounds the operands of the large
matrix products to 11 bits. It has no effect on float64, or on what PyTorch computes.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from ..runtime.checks import one_of
from . import derivatives
from .arguments import check, check_shape, deliver, is_ours, is_tf32, widened

Precision = Literal["fp32", "tf32"]
Pair = tuple[Tensor, Tensor]
Named = Any  # PyTorch's named tuples, most of which have no declared type

return_types: Any = torch.return_types


def geqrf(input: Tensor, *, precision: Precision = "fp32", out: Pair | None = None) -> Named:
    """Returns `(a, tau)` as `torch.geqrf` does: R with the reflectors below, and their factors."""
    check("input", input, 2)
    a, tf32 = widened(input), is_tf32(precision)
    results = derivatives.geqrf(a, False, tf32) if is_ours(a) else torch.geqrf(a)
    return return_types.geqrf(deliver(results, input, out))


def qr(
    A: Tensor,
    mode: Literal["reduced", "complete", "r"] = "reduced",
    *,
    precision: Precision = "fp32",
    out: Pair | None = None,
) -> Named:
    """Returns `(Q, R)` as `torch.linalg.qr` does. With mode "r", Q is empty."""
    check("A", A, 2)
    one_of("mode", mode, ("reduced", "complete", "r"))
    a, tf32, (m, n) = widened(A), is_tf32(precision), A.shape[-2:]
    if not is_ours(a):
        results = torch.linalg.qr(a, mode)
    elif mode == "r":
        results = a.new_empty(0), derivatives.geqrf(a, True, tf32)
    else:
        results = derivatives.qr(a, m if mode == "complete" else min(m, n), tf32)
    return return_types.linalg_qr(deliver(results, A, out))


def householder_product(
    input: Tensor, tau: Tensor, *, precision: Precision = "fp32", out: Tensor | None = None
) -> Tensor:
    """Forms Q's leading columns from `geqrf`'s results, like `torch.linalg.householder_product`."""
    check("input", input, 2)
    check("tau", tau, 1, like=input)
    *batch, m, n = input.shape
    if m < n:
        raise ValueError(f"input must not be wide, and is {m} x {n}: pass input[..., :{m}]")
    check_shape("tau", tau, (*batch, min(tau.shape[-1], n)))
    a, tf32 = widened(input), is_tf32(precision)
    if is_ours(a):
        q = derivatives.product(a, widened(tau), None, False, tf32)
    else:
        q = torch.linalg.householder_product(a, widened(tau))
    return deliver([q], input, None if out is None else [out])[0]


def ormqr(
    input: Tensor,
    tau: Tensor,
    other: Tensor,
    left: bool = True,
    transpose: bool = False,
    *,
    precision: Precision = "fp32",
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies `other` by the square Q of `geqrf`'s results, as `torch.ormqr` does.

    Q is never formed.
    """
    check("input", input, 2)
    check("tau", tau, 1, like=input)
    check("other", other, 2, like=input)
    one_of("left", left, (True, False))
    one_of("transpose", transpose, (True, False))
    *batch, m, n = input.shape
    check_shape("tau", tau, (*batch, min(m, n)))
    check_shape(
        "other", other, (*batch, m, other.shape[-1]) if left else (*batch, other.shape[-2], m)
    )
    a, factors, c, tf32 = widened(input), widened(tau), widened(other), is_tf32(precision)
    if not is_ours(a):
        product = torch.ormqr(a, factors, c, left, transpose)
    elif left:
        product = derivatives.product(a, factors, c, transpose, tf32)
    else:
        product = derivatives.product(a, factors, c.mT, not transpose, tf32).mT
    return deliver([product], input, None if out is None else [out])[0]


def lstsq(
    A: Tensor,
    B: Tensor,
    rcond: float | None = None,
    *,
    driver: Literal["gelsy", "gels"] | None = None,
    precision: Precision = "fp32",
) -> Named:
    """Solves as `torch.linalg.lstsq` does on a CPU, on any device.

    rcond: a matrix's rank is the most columns whose condition number is within 1 / rcond.
        Default: the dtype's epsilon times the longer side.
    driver: "gelsy", the default, gives the solution of least norm and `rank`, for any shape and
        rank. "gels" gives `residuals`, and needs an A that has full rank and is not wide.
    """
    check("A", A, 2)
    check("B", B, 1, like=A)
    one_of("driver", driver, (None, "gelsy", "gels"))
    if not isinstance(rcond, int | float | None) or isinstance(rcond, bool):
        raise TypeError(f"rcond must be a number, not {rcond!r:.40}")
    if rcond != rcond:
        raise ValueError("rcond must be a number, not nan")
    m, n = A.shape[-2:]
    if m < n and driver == "gels":
        raise ValueError(
            f"A must have at least as many rows as columns for driver='gels', and is {m} x {n}"
        )
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    a, b, tf32 = widened(A), widened(B[..., None] if is_vector else B), is_tf32(precision)
    batches = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]), strict=False)
    if b.shape[-2] != m or any(x != y and x != 1 and y != 1 for x, y in batches):
        raise ValueError(
            f"B of shape {tuple(B.shape)} does not fit A of shape {tuple(A.shape)}: "
            f"it needs {m} rows, and batch dimensions that broadcast"
        )
    if (batch := a.shape[:-2]) != b.shape[:-2]:
        batch = torch.broadcast_shapes(batch, b.shape[:-2])
        b = b.expand(*batch, *b.shape[-2:])
    rank, residuals = A.new_empty(0, dtype=torch.int64), a.new_empty(0).abs()
    if driver != "gels":
        x, rank = derivatives.least_norm(a[(None,) * (b.ndim - a.ndim)], b, rcond)
    elif is_ours(a):
        x, squares = derivatives.least_squares(a, b, tf32)
        residuals = squares if m > n else residuals
    else:
        x, residuals, *_ = torch.linalg.lstsq(a.expand(*batch, m, n), b, driver="gels")
    results = deliver([x[..., 0] if is_vector else x, residuals], A, None)
    return return_types.linalg_lstsq([*results, rank, A.new_empty(0).abs()])
