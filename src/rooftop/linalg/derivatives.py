"""The operators with their derivatives, in reverse and in forward mode.

Each rule is differentiable PyTorch, so second derivatives follow. Factors must have full rank,
and a solution of least norm a rank that small changes keep.

"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import ops
from .ops import full_precision
from .reference import earlier, identity, substitute, vectors


def _solve(r: Tensor, x: Tensor, transpose: bool = False) -> Any:
    """Solves a triangular system, and reads only r's upper triangle."""
    return torch.linalg.solve_triangular(r.mT if transpose else r, x, upper=not transpose)


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    if not torch.compiler.is_compiling():
        ctx.save_for_forward(*tensors)


class _Geqrf(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, only_r: bool, tf32: bool) -> Any:
        return ops.qr(a, 0, min(a.shape[-2:]), tf32)[1] if only_r else ops.geqrf(a, tf32)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            "geqrf and qr's mode='r' have no derivative, as in PyTorch: use mode='reduced'"
        )

    tangents = backward


class _Qr(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, columns: int, tf32: bool) -> Any:
        return ops.qr(a, columns, columns, tf32)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, *output)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dr: Tensor) -> Any:
        q, r, k = _reduced_factors(ctx)
        with full_precision(q):
            is_wide = r.shape[-1] > k  # then A's later columns are Q times R's
            if is_wide:
                dq = dq + q @ (r[..., k:] @ dr[..., k:].mT)
            m = r[..., :k] @ dr[..., :k].mT - dq.mT @ q
            da = _solve(r[..., :k], (dq + q @ (m.tril() + m.tril(-1).mT)).mT).mT
            return torch.cat([da, q @ dr[..., k:]], -1) if is_wide else da, None, None

    @staticmethod
    def tangents(ctx: Any, da: Tensor, *_: None) -> Any:
        q, r, k = _reduced_factors(ctx)
        with full_precision(q):
            scaled = _solve(r[..., :k], da[..., :k].mT, transpose=True).mT
            m = q.mT @ scaled
            turn = m.tril(-1) - m.tril(-1).mT  # Q'dQ
            return scaled + q @ (turn - m), (q.mT @ da - turn @ r).triu()


def _reduced_factors(ctx: Any) -> tuple[Tensor, Tensor, int]:
    q, r = ctx.saved_tensors
    if r.shape[-2] > r.shape[-1]:
        raise RuntimeError("qr of a tall matrix has no derivative with mode='complete'")
    return q, r, r.shape[-2]


class _Product(torch.autograd.Function):
    """Computes Qc or Q'c, or without c the leading columns of Q."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, tau: Tensor, c: Tensor | None, transpose: bool, tf32: bool) -> Any:
        if c is None:
            return ops.orgqr(a, tau, a.shape[-1], tf32)
        return ops.ormqr(a, tau, c, transpose, tf32)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, *inputs[:3])
        ctx.transpose = inputs[3]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        a, _, given = ctx.saved_tensors
        with full_precision(a):
            v, tau, c, gram, w, unscaled_w = _compact_form(ctx)
            z = -substitute((tau * gram).mT, v.mT @ dy, upper=ctx.transpose)
            dp = tau * z
            dgram = -earlier(dp @ w.mT, ctx.transpose)
            dv = c @ dp.mT - dy @ w.mT + v @ (dgram + dgram.mT)
            da = torch.nn.functional.pad(dv.tril(-1), (0, a.shape[-1] - v.shape[-1]))
            return da, (z * unscaled_w).sum(-1), None if given is None else dy + v @ dp, None, None

    @staticmethod
    def tangents(ctx: Any, da: Tensor, dtau: Tensor, dc: Tensor | None, *_: None) -> Any:
        with full_precision(da):
            v, tau, c, gram, w, unscaled_w = _compact_form(ctx)
            dv, dc = da[..., : v.shape[-1]].tril(-1), torch.zeros_like(c) if dc is None else dc
            dgram = earlier(dv.mT @ v + v.mT @ dv, ctx.transpose)
            change = dtau[..., None] * unscaled_w + tau * (dv.mT @ c + v.mT @ dc - dgram @ w)
            return dc - dv @ w - v @ substitute(tau * gram, change, upper=not ctx.transpose)


def _compact_form(ctx: Any) -> tuple[Tensor, ...]:
    """The product is C - VW, where W = tau (V'C - GW) and G is the earlier part of V'V."""
    a, tau, c = ctx.saved_tensors
    v, tau = vectors(a[..., : tau.shape[-1]]), tau[..., None]
    c = identity(a, a.shape[-1]) if c is None else c
    gram, p = earlier(v.mT @ v, ctx.transpose), v.mT @ c
    w = substitute(tau * gram, tau * p, upper=not ctx.transpose)
    return v, tau, c, gram, w, p - gram @ w


class _LeastSquares(torch.autograd.Function):
    """Computes the solution and the squared residuals.

    b has all the batch dimensions; a may broadcast.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
        batch, n = b.shape[:-2], a.shape[-1]
        factored, tau = ops.geqrf(a, tf32)
        factored, tau = factored.expand(*batch, *a.shape[-2:]), tau.expand(*batch, n)
        rotated = ops.ormqr(factored, tau, b, True, tf32)
        rest = rotated[..., n:, :]
        return _solve(factored[..., :n, :], rotated[..., :n, :]), (rest * rest).sum(-2)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, *inputs[:2], output[0])
        ctx.tf32 = inputs[2]

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dsquares: Tensor) -> Any:
        a, b, x = ctx.saved_tensors
        with full_precision(a):
            (q, r), residual = qr(a, a.shape[-1], ctx.tf32), b - a @ x
            y = _solve(r, dx, transpose=True)
            db = q @ y + 2 * residual * dsquares[..., None, :]
            return (residual @ _solve(r, y).mT - db @ x.mT).sum_to_size(a.shape), db, None

    @staticmethod
    def tangents(ctx: Any, da: Tensor, db: Tensor, _: None) -> Any:
        a, b, x = ctx.saved_tensors
        with full_precision(a):
            (q, r), residual, change = qr(a, a.shape[-1], ctx.tf32), b - a @ x, db - da @ x
            dx = _solve(r, q.mT @ change + _solve(r, da.mT @ residual, transpose=True))
            return dx, 2 * (residual * change).sum(-2)


class _LeastNorm(torch.autograd.Function):
    """Computes the pseudo-inverse of a times b, and the rank. The rules are Golub and Pereyra's.

    b has all the batch dimensions; a may broadcast.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, rcond: float | None) -> Any:
        return ops.gelsy(a, b, rcond)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, *inputs[:2], output[0])
        ctx.mark_non_differentiable(output[1])
        ctx.rcond = inputs[2]

    @staticmethod
    def backward(ctx: Any, dx: Tensor, _: Any) -> Any:
        a, b, x = ctx.saved_tensors
        with full_precision(a):
            db, y = _with_adjoint(a, dx, x, ctx.rcond)
            z, _ = least_norm(a, db, ctx.rcond)
            da = (b - a @ x) @ z.mH - db @ x.mH + y @ (dx - a.mH @ db).mH
            return da.sum_to_size(a.shape), db, None

    @staticmethod
    def tangents(ctx: Any, da: Tensor, db: Tensor, _: None) -> Any:
        a, b, x = ctx.saved_tensors
        with full_precision(a):
            z, y = _with_adjoint(a, da.mH @ (b - a @ x), x, ctx.rcond)
            w = da.mH @ y
            return least_norm(a, db - da @ x + z - a @ w, ctx.rcond)[0] + w, None


def _with_adjoint(a: Tensor, first: Tensor, second: Tensor, rcond: float | None) -> Any:
    """Applies the pseudo-inverse of a's adjoint to two matrices, with one factorisation."""
    both, _ = least_norm(a.mH, torch.cat([first, second], -1), rcond)
    return both[..., : first.shape[-1]], both[..., first.shape[-1] :]


def _callable(function: Any) -> Callable[..., Any]:
    """Wraps an autograd function, so that its `apply` and `jvp` are used only at need.

    `apply` outlasts a small factorisation, and the compiler refuses a class that has `jvp`.
    """
    two_way: Any = type(function.__name__, (function,), {"jvp": staticmethod(function.tangents)})

    def call(*arguments: Any) -> Any:
        recorded = False
        for x in arguments:
            recorded = recorded or (isinstance(x, Tensor) and x.requires_grad)
        recorded = recorded and torch.is_grad_enabled()
        if torch.compiler.is_compiling():
            return function.apply(*arguments) if recorded else function.forward(*arguments)
        if (
            recorded
            or forward_ad._current_level >= 0
            or torch._C._are_functorch_transforms_active()
        ):
            return two_way.apply(*arguments)
        return function.forward(*arguments)

    return call


geqrf, qr, product, least_squares = map(_callable, (_Geqrf, _Qr, _Product, _LeastSquares))
least_norm = _callable(_LeastNorm)
