"""The operators under `torch.ops.rooftop`, which `torch.compile` and `vmap` can see through.

They take checked arguments and have no derivatives. On a GPU they run the kernels; on a CPU they
run the reference, so that everything above them can be tested there.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ..runtime.card import OLDEST, Card, shared_card
from ..runtime.operators import LIBRARY, Function, define
from . import kernels, least_norm, plan, reference
from .arguments import is_ours
from .replay import batch_stride, layout_of

Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # sizes and strides


# What the dispatcher sees of an ordinary tensor on a GPU, under no mode or transform.
PLAIN_KEYS = (
    torch.DispatchKeySet(torch.DispatchKey.AutogradCUDA)
    .add(torch.DispatchKey.AutocastCUDA)
    .add(torch.DispatchKey.ADInplaceOrView)
    .add(torch.DispatchKey.BackendSelect)
    .add(torch.DispatchKey.CUDA)
    .raw_repr()
)


def column_major(like: Tensor, rows: int, columns: int) -> Tensor:
    """Allocates column-major matrices.

    They are not a transposed view, which autograd would forbid users to change in place.
    """
    return like.new_empty_strided(*_column_major(like.shape[:-2], rows, columns))


def _column_major(batch: Sequence[int], rows: int, columns: int) -> Geometry:
    strides, size = [1, rows], rows * columns
    for count in reversed(batch):
        strides, size = [size, *strides], size * count
    return (*batch, rows, columns), tuple(strides)


def full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, enabled=False)


def _empty_geqrf(a: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
    *batch, m, n = a.shape
    return column_major(a, m, n), a.new_empty((*batch, torch.sym_min(m, n)))


def _empty_qr(a: Tensor, columns: int, rows: int, tf32: bool) -> tuple[Tensor, Tensor]:
    *_, m, n = a.shape
    return column_major(a, m, columns), column_major(a, rows, n)


def _empty_orgqr(a: Tensor, tau: Tensor, columns: int, tf32: bool) -> Tensor:
    return column_major(a, a.shape[-2], columns)


def _empty_ormqr(a: Tensor, tau: Tensor, c: Tensor, transpose: bool, tf32: bool) -> Tensor:
    return column_major(c, *c.shape[-2:])


def _empty_gelsy(a: Tensor, b: Tensor, rcond: float | None) -> tuple[Tensor, Tensor]:
    return column_major(b, a.shape[-1], b.shape[-1]), b.new_empty(b.shape[:-2], dtype=torch.int64)


def _reference_gelsy(a: Tensor, b: Tensor, rcond: float | None) -> tuple[Tensor, Tensor]:
    x, rank = least_norm.solve(least_norm.IN_PYTORCH, a, b, rcond)
    return column_major(x, *x.shape[-2:]).copy_(x), rank.contiguous()


def _reference_geqrf(a: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
    factored, tau = reference.geqrf(a)
    return column_major(a, *a.shape[-2:]).copy_(factored), tau


def _reference_qr(a: Tensor, columns: int, rows: int, tf32: bool) -> tuple[Tensor, Tensor]:
    factored, tau = reference.geqrf(a)
    r = column_major(a, rows, a.shape[-1]).copy_(factored[..., :rows, :].triu())
    return _reference_orgqr(factored, tau, columns, tf32), r


def _reference_orgqr(a: Tensor, tau: Tensor, columns: int, tf32: bool) -> Tensor:
    return _reference_ormqr(a, tau, reference.identity(a, columns), False, tf32)


def _reference_ormqr(a: Tensor, tau: Tensor, c: Tensor, transpose: bool, tf32: bool) -> Tensor:
    return column_major(c, *c.shape[-2:]).copy_(reference.ormqr(a, tau, c, transpose))


@kernels.remembered
def _geqrf_results(shape: torch.Size) -> tuple[Geometry, tuple[int, ...]]:
    """The host bounds a small call, so even this is worked out only once."""
    *batch, m, n = shape
    return _column_major(batch, m, n), (*batch, min(m, n))


def geqrf_on(card: Card, a: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
    of_factored, of_tau = _geqrf_results(a.shape)
    factored, tau = a.new_empty_strided(*of_factored), a.new_empty(*of_tau)
    if a.numel():
        a = a if _flattens(a) else factored.copy_(a)
        kernels.geqrf(card, layout_of(a), tf32).run(a, factored, tau)
    return factored, tau


def qr_on(card: Card, a: Tensor, columns: int, rows: int, tf32: bool) -> tuple[Tensor, Tensor]:
    q, r = _empty_qr(a, columns, rows, tf32)
    if not a.numel():
        return q.copy_(reference.identity(q, columns)), r
    if not _flattens(a):  # then a result of its shape, if there is one, holds the copy
        fitting = [result for result in (q, r) if result.shape == a.shape]
        a = fitting[0].copy_(a) if fitting else a.contiguous()
    kernels.qr(card, layout_of(a), columns, rows, tf32).run(a, q, r)
    return q, r


def orgqr_on(card: Card, a: Tensor, tau: Tensor, columns: int, tf32: bool) -> Tensor:
    return _multiplied(card, a, tau, None, _empty_orgqr(a, tau, columns, tf32), False, tf32)


def ormqr_on(card: Card, a: Tensor, tau: Tensor, c: Tensor, transpose: bool, tf32: bool) -> Tensor:
    return _multiplied(card, a, tau, c, _empty_ormqr(a, tau, c, transpose, tf32), transpose, tf32)


def gelsy_on(card: Card, a: Tensor, b: Tensor, rcond: float | None) -> tuple[Tensor, Tensor]:
    if not (a.numel() and b.numel()):
        return _reference_gelsy(a, b, rcond)
    steps = least_norm.Steps(
        partial(geqrf_on, card, tf32=False),  # whose rounding would pass for rank
        partial(ormqr_on, card, tf32=False),
        partial(_substitute_on, card),
        partial(_settle_on, card),
    )
    return least_norm.solve(steps, a, b, rcond)


def _substitute_on(card: Card, r: Tensor, c: Tensor, rcond: float) -> tuple[Tensor, Tensor]:
    if not (block := plan.substitute(*c.shape[-2:], c.itemsize, card.shared_bytes)):
        return _invert_on(card, r, c, rcond)
    x, rank = _empty_gelsy(r, c, rcond)
    r, c = map(_flat, (r, c))
    script = kernels.substitute(card, layout_of(r), layout_of(c), least_norm.MARGIN * rcond, block)
    script.run(r, c, x, rank)
    return x, rank


def _invert_on(card: Card, r: Tensor, c: Tensor, rcond: float) -> tuple[Tensor, Tensor]:
    n, c = r.shape[-1], _flat(c)
    if r.stride(-2) != 1 or not _flattens(r):
        r = column_major(r, n, n).copy_(r)
    x, squares = column_major(c, *c.shape[-2:]), column_major(c, plan.inverting_warps(n), 2)
    kernels.invert(card, layout_of(r), layout_of(c)).run(r, c, x, squares)
    with full_precision(r):
        of_r, of_inverse = squares.sum(-2).unbind(-1)
        return x, least_norm.proven_rank(r, of_r, of_inverse, rcond).contiguous()


def _settle_on(
    card: Card, a: Tensor, b: Tensor, x: Tensor, rank: Tensor, rcond: float, only_upper: bool
) -> None:
    a, b = map(_flat, (a, b))
    layouts = layout_of(a), layout_of(b), layout_of(x)
    kernels.settle(card, *layouts, rcond, only_upper).run(a, b, x, rank)


def _flat(matrices: Tensor) -> Tensor:
    return matrices if _flattens(matrices) else matrices.contiguous()


def _multiplied(
    card: Card, a: Tensor, tau: Tensor, c: Tensor | None, out: Tensor, transpose: bool, tf32: bool
) -> Tensor:
    if not (out.numel() and tau.numel()):
        return out.copy_(reference.identity(out, out.shape[-1]) if c is None else c)
    if a.stride(-2) != 1 or not _flattens(a):
        a = column_major(a, a.shape[-2], tau.shape[-1]).copy_(a[..., : tau.shape[-1]])
    tau = tau if _flattens(tau, 1) else tau.contiguous()
    given = [] if c is None else [c if _flattens(c) else out.copy_(c)]
    layouts = layout_of(a), layout_of(tau), layout_of(given[0]) if given else None
    kernels.multiply(card, *layouts, out.shape[-1], transpose, tf32).run(a, tau, out, *given)
    return out


def _flattens(tensor: Tensor, dimensions: int = 2) -> bool:
    if tensor.ndim <= dimensions + 1:
        return True
    return batch_stride(tensor.shape[:-dimensions], tensor.stride()[:-dimensions]) is not None


def _in_pytorch(function: Function) -> Function:
    def call(a: Tensor, *rest: Any) -> Any:
        with full_precision(a):
            return function(a, *rest)

    return call


def _on_gpu(function: Function) -> Function:
    def call(a: Tensor, *rest: Any) -> Any:
        card = shared_card(index := a.get_device())
        if card.capability < OLDEST:
            raise RuntimeError(f"rooftop.linalg needs an Ampere or newer GPU, not {card.name}")
        if index == torch._C._cuda_getDevice():
            return function(card, a, *rest)
        with torch.cuda.device(index):
            return function(card, a, *rest)

    return call


def _by_dtype(in_pytorch: Function, on_kernels: Function) -> Function:
    return lambda a, *rest: (on_kernels if is_ours(a) else in_pytorch)(a, *rest)


def _define(schema: str, empty: Function, on_cpu: Function, on_gpu: Function) -> Any:
    op = define(schema, on_cpu, empty, on_gpu)

    def mapped(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, int]:
        def batched(x: Tensor, dim: int | None) -> Tensor:
            return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

        pairs = zip(arguments, dims, strict=True)
        return op(*(batched(x, dim) if isinstance(x, Tensor) else x for x, dim in pairs)), 0

    torch.library.register_vmap(op, mapped, lib=LIBRARY)
    return op


def _short_cut(op: Any, on_gpu: Function) -> Function:
    """Spares an operator of one tensor the dispatcher, where that has nothing to do but call it."""

    def call(a: Tensor, *rest: Any) -> Any:
        # `__torch_function__`, of a subclass or a mode, has no dispatch key.
        if torch.compiler.is_compiling() or has_torch_function_unary(a):
            return op(a, *rest)
        keys = torch._C._dispatch_keys(a) | torch._C._dispatch_tls_local_include_set()
        return (on_gpu if keys.raw_repr() == PLAIN_KEYS else op)(a, *rest)

    return call


gelsy = _define(
    "gelsy(Tensor a, Tensor b, float? rcond) -> (Tensor, Tensor)",
    _empty_gelsy,
    _in_pytorch(_reference_gelsy),
    _by_dtype(_in_pytorch(_reference_gelsy), _on_gpu(gelsy_on)),
)
geqrf = _define(
    "geqrf(Tensor a, bool tf32) -> (Tensor, Tensor)",
    _empty_geqrf,
    _in_pytorch(_reference_geqrf),
    _on_gpu(geqrf_on),
)
orgqr = _define(
    "orgqr(Tensor a, Tensor tau, SymInt columns, bool tf32) -> Tensor",
    _empty_orgqr,
    _in_pytorch(_reference_orgqr),
    _on_gpu(orgqr_on),
)
ormqr = _define(
    "ormqr(Tensor a, Tensor tau, Tensor c, bool transpose, bool tf32) -> Tensor",
    _empty_ormqr,
    _in_pytorch(_reference_ormqr),
    _on_gpu(ormqr_on),
)
qr = _define(
    "qr(Tensor a, SymInt columns, SymInt rows, bool tf32) -> (Tensor, Tensor)",
    _empty_qr,
    _in_pytorch(_reference_qr),
    _on_gpu(qr_on),
)
geqrf, qr = _short_cut(geqrf, _on_gpu(geqrf_on)), _short_cut(qr, _on_gpu(qr_on))
