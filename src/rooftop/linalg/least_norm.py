"""LAPACK's gelsy: the least-squares solution of least norm, for any shape and rank.

Most matrices have full rank by a wide margin, which a plain QR can prove, and it then gives the
solution. Only the others need pivoting. The steps here are the kernels' reference, in any dtype.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

Pair = tuple[Tensor, Tensor]

IN_DOUBT = -1  # in place of a rank
MARGIN = 2  # for the rounding of a bound on the condition number
AMPLE_ROOM = 1e-3  # with less as rcond times n squared, a loose bound serves all usual matrices


class Steps(NamedTuple):
    """Each step is either PyTorch or kernels."""

    geqrf: Callable[[Tensor], Pair]
    ormqr: Callable[[Tensor, Tensor, Tensor, bool], Tensor]
    substitute: Callable[[Tensor, Tensor, float], Pair]
    settle: Callable[[Tensor, Tensor, Tensor, Tensor, float, bool], None]


def solve(steps: Steps, a: Tensor, b: Tensor, rcond: float | None) -> Pair:
    """Returns the solutions and the ranks. b has all the batch dimensions; a may broadcast."""
    (*batch, m, columns), n = b.shape, a.shape[-1]
    if not (a.numel() and b.numel()):
        return b.new_zeros(*batch, n, columns), b.new_zeros(batch, dtype=torch.int64)
    rcond = torch.finfo(a.dtype).eps * max(m, n) if rcond is None else max(rcond, 0)
    factored, tau = steps.geqrf(a if m >= n else a.mH)
    if a.shape[:-2] != b.shape[:-2]:
        a, factored = (each.expand(*batch, -1, -1) for each in (a, factored))
        tau = tau.expand(*batch, -1)
    r = factored[..., : min(m, n), :]
    if m >= n:
        a, b = r, steps.ormqr(factored, tau, b, True)[..., :n, :]
        x, rank = steps.substitute(r, b, rcond)
    else:  # A is R'Q', and R' is upper triangular when read backwards
        y, rank = steps.substitute(r.mH.flip(-2, -1), b.flip(-2), rcond)
        x = steps.ormqr(factored, tau, pad(y.flip(-2), (0, 0, 0, n - m)), False)
    steps.settle(a, b, x, rank, rcond, m >= n)
    return x, rank


def substitute(r: Tensor, c: Tensor, rcond: float) -> Pair:
    """Solves with r's upper triangle. The rank is in doubt unless the condition is within bounds.

    gelsy's estimates never exceed the condition number, so it would find full rank too.
    """
    r, n, unit = r.triu(), r.shape[-1], r[..., :1, :1]
    eye = unit * torch.eye(n, dtype=r.dtype, device=r.device)
    solved = torch.linalg.solve_triangular(r, torch.cat([eye, c], -1), upper=True)
    of_r, of_inverse = (torch.linalg.matrix_norm(x) ** 2 for x in (r / unit, solved[..., :n]))
    return solved[..., n:], proven_rank(r, of_r, of_inverse, rcond)


def proven_rank(r: Tensor, of_r: Tensor, of_inverse: Tensor, rcond: float) -> Tensor:
    """Takes the squares of r's triangle and of its inverse, with its first entry as the unit."""
    n = r.shape[-1]
    if rcond * n * n > AMPLE_ROOM:
        r = r.triu() / r[..., :1, :1]
        of_r = torch.linalg.matrix_norm(r.mH @ r)  # nearer to the largest singular value's square
    return torch.where(MARGIN * rcond * (of_r * of_inverse).sqrt() <= 1, n, IN_DOUBT)


def settle(a: Tensor, b: Tensor, x: Tensor, rank: Tensor, rcond: float, only_upper: bool) -> None:
    """Replaces the solutions and the ranks that are in doubt. `a` is not tall."""
    a, doubts = a.triu() if only_upper else a, rank == IN_DOUBT
    if not a.is_cpu:  # picking them out would wait for the device
        pivoted_x, pivoted_rank = _pivoted(a, b, rcond)
        x.copy_(pivoted_x.where(doubts[..., None, None], x))
        rank.copy_(pivoted_rank.where(doubts, rank))
    elif doubts.any():
        x[doubts], rank[doubts] = _pivoted(a[doubts], b[doubts], rcond)


def _ormqr(a: Tensor, tau: Tensor, c: Tensor, transpose: bool) -> Tensor:
    return torch.ormqr(a, tau, c, transpose=transpose)


IN_PYTORCH = Steps(torch.geqrf, _ormqr, substitute, settle)


def _pivoted(a: Tensor, b: Tensor, rcond: float) -> Pair:
    """Keeps the rows of a pivoted QR while their triangle's condition is within 1 / rcond."""
    k, n = a.shape[-2:]
    largest = a.abs().amax((-2, -1), keepdim=True)
    scale = largest.where(largest > 0, 1)
    work = torch.cat([a / scale, b / scale], -1)
    order = torch.arange(n, device=a.device).expand(*a.shape[:-2], 1, n).clone()
    kept = torch.zeros_like(a[..., :1], dtype=torch.bool)  # of rows
    extremes = _Extremes(work[..., :0, :1])
    for j in range(k):
        pivot = j + torch.linalg.vector_norm(work[..., j:, j:n], dim=-2, keepdim=True).argmax(
            -1, True
        )
        _swap_columns(work, j, pivot)
        _swap_columns(order, j, pivot)
        _eliminate(work[..., j:, j:])
        least, most = extremes.extend(work[..., : j + 1, j, None])
        is_kept = (most * rcond <= least) & kept[..., j - 1, None, :] if j else True
        kept[..., j, None, :] = (least > 0) & is_kept
        if a.is_cpu and not kept[..., j, :].any():
            break

    # The least norm for the rows that are kept. Each of the others becomes the equation 0 = 0.
    work = work.triu().where(kept, 0)
    factored, tau = torch.geqrf(work[..., :n].mH)
    lower = factored[..., :k, :].mH + (~kept[..., 0]).diag_embed()
    y = torch.linalg.solve_triangular(lower, work[..., n:], upper=False)
    z = torch.ormqr(factored, tau, pad(y, (0, 0, 0, n - k)))
    x = torch.empty_like(z).scatter_(-2, order.mT.expand_as(z), z)
    return x.where(largest.isfinite(), math.nan), kept.sum((-2, -1)) * largest.isfinite()[..., 0, 0]


def _swap_columns(matrix: Tensor, j: int, other: Tensor) -> None:
    own, other = matrix[..., j, None].clone(), other.expand_as(matrix[..., :1])
    matrix[..., j, None] = matrix.gather(-1, other)
    matrix.scatter_(-1, other, own)


def _eliminate(matrix: Tensor) -> None:
    """Reflects all the columns, so that the first is zero below its head."""
    v, head = matrix[..., :1].clone(), matrix[..., :1, :1]
    v[..., :1, :] += head.sgn().where(head != 0, 1) * torch.linalg.matrix_norm(v, keepdim=True)
    norm = torch.linalg.matrix_norm(v, keepdim=True)
    v /= norm.where(norm > 0, 1)
    matrix -= 2 * v * (v.conj() * matrix).sum(-2, keepdim=True)


class _Extremes:
    """Estimates a growing triangle's least and largest singular values, as LAPACK's xLAIC1 does.

    Each is the norm of u'R for a unit vector u, which gains an entry with every column.
    """

    def __init__(self, empty: Tensor) -> None:
        self._vectors = torch.stack([empty, empty])

    def extend(self, column: Tensor) -> Tensor:
        above, gamma = column[..., :-1, :], column[..., -1:, :]
        if not above.shape[-2]:
            self._vectors = torch.ones_like(gamma).expand(2, *gamma.shape)
            self._values = gamma.abs().expand(2, *gamma.shape)
            return self._values
        # The new u mixes the old with the new axis, by an eigenvector of [[p, q], [q*, r]].
        alpha = (self._vectors.conj() * above).sum(-2, keepdim=True)
        p, q, r = self._values**2 + alpha.abs() ** 2, alpha * gamma.conj(), gamma.abs() ** 2
        larger = (p + r) / 2 + torch.hypot((p - r) / 2, q.abs())
        mix = torch.cat([(larger - r).where(p >= r, q), q.conj().where(p >= r, larger - p)], -2)
        norm = torch.linalg.matrix_norm(mix, keepdim=True)
        old, new = (mix / norm).split(1, -2)
        old, new = old.where(norm > 0, 1), new.where(norm > 0, 0)
        old, new = torch.stack([-new[0].conj(), old[1]]), torch.stack([old[0].conj(), new[1]])
        self._vectors = torch.cat([old * self._vectors, new], -2)
        least = self._values[0] * gamma.abs() / larger[0].sqrt()
        self._values = torch.stack([least, larger[1].sqrt()])
        return self._values
