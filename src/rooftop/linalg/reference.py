"""Blocked Householder QR in plain PyTorch: what the kernels compute, for any real dtype."""

import torch
from torch import Tensor

from .plan import BLOCK


def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    """Factors a panel column by column, then applies all its reflectors to the rest at once."""
    m, n = a.shape[-2:]
    work, tau = a.clone(), a.new_zeros(*a.shape[:-2], min(m, n))
    for start in range(0, min(m, n), BLOCK):
        end = min(start + BLOCK, m, n)
        for j in range(start, end):
            work[..., j:, j], tau[..., j] = reflector(work[..., j:, j])
            _reflect(work[..., j:, j, None], tau[..., j, None], work[..., j:, j + 1 : end], True)
        _reflect(work[..., start:, start:end], tau[..., start:end], work[..., start:, end:], True)
    return work, tau


def ormqr(a: Tensor, tau: Tensor, c: Tensor, transpose: bool) -> Tensor:
    """Returns Qc or Q'c."""
    k, result = tau.shape[-1], c.clone()
    starts = range(0, k, BLOCK)
    for start in starts if transpose else reversed(starts):
        block = slice(start, min(start + BLOCK, k))
        _reflect(a[..., start:, block], tau[..., block], result[..., start:, :], transpose)
    return result


def reflector(column: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the column as it is stored, with beta above v's tail, and tau, as LAPACK's xLARFG."""
    largest = column.abs().amax(-1, keepdim=True)
    scale = torch.where(largest > 0, largest, 1)
    alpha, x = (column / scale).tensor_split([1], -1)
    norm = torch.linalg.vector_norm(column / scale, dim=-1, keepdim=True)
    beta = torch.where(alpha >= 0, -norm, norm)
    needed = (column[..., 1:] != 0).any(-1, keepdim=True)
    stored = torch.cat([beta * scale, x / (alpha - beta)], -1)
    return torch.where(needed, stored, column), torch.where(needed, 1 - alpha / beta, 0)[..., 0]


def identity(like: Tensor, columns: int) -> Tensor:
    eye = torch.eye(like.shape[-2], columns, dtype=like.dtype, device=like.device)
    return eye.expand(*like.shape[:-1], columns)


def vectors(stored: Tensor) -> Tensor:
    """Returns V, whose unit diagonal and upper zeros are not stored."""
    return stored.tril(-1) + identity(stored, stored.shape[-1])


def earlier(square: Tensor, transpose: bool) -> Tensor:
    """Row j keeps the entries of those reflectors that are applied before reflector j."""
    return square.tril(-1) if transpose else square.triu(1)


def substitute(couplings: Tensor, right: Tensor, upper: bool) -> Tensor:
    """Solves (I + couplings) x = right, for strictly triangular couplings."""
    x: Tensor = torch.linalg.solve_triangular(couplings, right, upper=upper, unitriangular=True)
    return x


def _reflect(stored: Tensor, tau: Tensor, c: Tensor, transpose: bool) -> None:
    """Applies the compact WY update c -= V T V'c, with T by substitution, so that tau may be 0."""
    v, tau = vectors(stored), tau[..., None]
    couplings = tau * earlier(v.mT @ v, transpose)
    c -= v @ substitute(couplings, tau * (v.mT @ c), upper=not transpose)
