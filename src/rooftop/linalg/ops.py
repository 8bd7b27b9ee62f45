"""The operators under `torch.ops.rooftop`, which `torch.compile` and `vmap` can see through.

They take checked arguments and have no derivatives. On a GPU they run the kernels; on a CPU they
run the reference, so that everything above them can be tested there.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.card import Card, shared_card
from . import kernels, reference

Function = Callable[..., Any]

_library = torch.library.Library("rooftop", "FRAGMENT")


def column_major(like: Tensor, rows: int, columns: int) -> Tensor:
    """Not as a transposed view, which autograd would forbid users to change in place."""
    *batch, _, _ = like.shape
    strides, size = [1, rows], rows * columns
    for count in reversed(batch):
        strides, size = [size, *strides], size * count
    return like.new_empty_strided((*batch, rows, columns), strides)


def full_precision(like: Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, enabled=False)


def _empty_upper(a: Tensor, rows: int) -> Tensor:
    return column_major(a, rows, a.shape[-1])


def _empty_geqrf(a: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
    *batch, m, n = a.shape
    return column_major(a, m, n), a.new_empty((*batch, torch.sym_min(m, n)))


def _empty_orgqr(a: Tensor, tau: Tensor, columns: int, tf32: bool) -> Tensor:
    return column_major(a, a.shape[-2], columns)


def _empty_ormqr(a: Tensor, tau: Tensor, c: Tensor, transpose: bool, tf32: bool) -> Tensor:
    return column_major(c, *c.shape[-2:])


def _reference_geqrf(a: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
    factored, tau = reference.geqrf(a)
    return column_major(a, *a.shape[-2:]).copy_(factored), tau


def _reference_orgqr(a: Tensor, tau: Tensor, columns: int, tf32: bool) -> Tensor:
    return _reference_ormqr(a, tau, reference.identity(a, columns), False, tf32)


def _reference_ormqr(a: Tensor, tau: Tensor, c: Tensor, transpose: bool, tf32: bool) -> Tensor:
    return column_major(c, *c.shape[-2:]).copy_(reference.ormqr(a, tau, c, transpose))


def _reference_upper(a: Tensor, rows: int) -> Tensor:
    return _empty_upper(a, rows).copy_(a[..., :rows, :].triu())


def upper_on(card: Card, a: Tensor, rows: int) -> Tensor:
    r = _empty_upper(a, rows)
    if r.numel():
        source = a if a.stride(-2) == 1 and _flattens(a) else r.copy_(a[..., :rows, :])
        kernels.pack(card, _flat(source), _flat(r), only_upper=True)
    return r


def geqrf_on(card: Card, a: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
    *batch, m, n = a.shape
    factored, tau = column_major(a, m, n), a.new_empty((*batch, min(m, n)))
    if a.numel():
        source = _flat(a if _flattens(a) else factored.copy_(a))
        kernels.factor(card, source, _flat(factored), _flat(tau, 1), tf32)
    return factored, tau


def orgqr_on(card: Card, a: Tensor, tau: Tensor, columns: int, tf32: bool) -> Tensor:
    return _multiplied(card, a, tau, None, _empty_orgqr(a, tau, columns, tf32), False, tf32)


def ormqr_on(card: Card, a: Tensor, tau: Tensor, c: Tensor, transpose: bool, tf32: bool) -> Tensor:
    return _multiplied(card, a, tau, c, _empty_ormqr(a, tau, c, transpose, tf32), transpose, tf32)


def _multiplied(
    card: Card, a: Tensor, tau: Tensor, c: Tensor | None, out: Tensor, transpose: bool, tf32: bool
) -> Tensor:
    if not (out.numel() and tau.numel()):
        return out.copy_(reference.identity(out, out.shape[-1]) if c is None else c)
    if a.stride(-2) != 1 or not _flattens(a):
        a = column_major(a, a.shape[-2], tau.shape[-1]).copy_(a[..., : tau.shape[-1]])
    if c is not None:
        c = _flat(c if _flattens(c) else out.copy_(c))
    kernels.multiply(card, _flat(a), _flat(tau, 1), c, _flat(out), transpose, tf32)
    return out


def _flattens(matrices: Tensor) -> bool:
    """Whether one stride steps through all the batch dimensions."""
    if matrices.ndim <= 3:
        return True
    sizes, strides = matrices.shape[:-2], matrices.stride()[:-2]
    return all(strides[i] == strides[-1] * math.prod(sizes[i + 1 :]) for i in range(len(sizes) - 1))


def _flat(tensor: Tensor, kept: int = 2) -> Tensor:
    return tensor if tensor.ndim == kept + 1 else tensor.reshape(-1, *tensor.shape[-kept:])


def _on_cpu(function: Function) -> Function:
    def call(a: Tensor, *rest: Any) -> Any:
        with full_precision(a):
            return function(a, *rest)

    return call


def _on_gpu(function: Function) -> Function:
    def call(a: Tensor, *rest: Any) -> Any:
        card = shared_card(index := a.get_device())
        if card.capability < (8, 0):
            raise RuntimeError(f"rooftop.linalg needs an Ampere or newer GPU, not {card.name}")
        if index == torch._C._cuda_getDevice():
            return function(card, a, *rest)
        with torch.cuda.device(index):
            return function(card, a, *rest)

    return call


def _define(schema: str, empty: Function, on_cpu: Function, on_gpu: Function) -> Any:
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.rooftop, name).default

    def mapped(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, int]:
        def batched(x: Tensor, dim: int | None) -> Tensor:
            return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

        pairs = zip(arguments, dims, strict=True)
        return op(*(batched(x, dim) if isinstance(x, Tensor) else x for x, dim in pairs)), 0

    _library.impl(name, on_cpu, "CPU")
    _library.impl(name, on_gpu, "CUDA")
    torch.library.register_fake(op, empty, lib=_library)
    torch.library.register_vmap(op, mapped, lib=_library)
    return op


geqrf = _define(
    "geqrf(Tensor a, bool tf32) -> (Tensor, Tensor)",
    _empty_geqrf,
    _on_cpu(_reference_geqrf),
    _on_gpu(geqrf_on),
)
orgqr = _define(
    "orgqr(Tensor a, Tensor tau, SymInt columns, bool tf32) -> Tensor",
    _empty_orgqr,
    _on_cpu(_reference_orgqr),
    _on_gpu(orgqr_on),
)
ormqr = _define(
    "ormqr(Tensor a, Tensor tau, Tensor c, bool transpose, bool tf32) -> Tensor",
    _empty_ormqr,
    _on_cpu(_reference_ormqr),
    _on_gpu(ormqr_on),
)
upper = _define(
    "upper(Tensor a, SymInt rows) -> Tensor", _empty_upper, _reference_upper, _on_gpu(upper_on)
)
