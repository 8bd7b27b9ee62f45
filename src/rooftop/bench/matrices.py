"""The matrix families of GPU MODE's qr_v2 benchmark, for any shape, and the errors of a QR."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

EPS = 2.0**-23
HARD_FAMILIES = ("rankdef", "nearrank", "clustered", "band", "rowscale", "nearcollinear")
FAMILIES = ("dense", *HARD_FAMILIES, "upper", "diagonal", "mixed")


def matrices(
    family: str,
    shape: tuple[int, int, int],
    cond: float,
    seed: int,
    device: torch.device | str,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Returns row-major matrices, whose columns or rows are scaled over `cond` decades."""
    batch, m, n = shape
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=dtype)

    def ramp(start: float, end: float, count: int) -> Tensor:
        return torch.linspace(start, end, count, device=device)

    a, rank, half = normal(*shape), max(1, 3 * n // 4), n // 2
    diagonal = a.diagonal(dim1=1, dim2=2)
    match family:
        case "rankdef":
            a[..., rank:] = 0
        case "nearrank":
            a[..., rank:] = a[..., : n - rank] + 1e-5 * normal(batch, m, n - rank)
        case "clustered":
            scales = torch.where(torch.arange(n, device=device) < half, 1, 4 * EPS)
            if n >= 8:
                scales[half - 2 : half + 2] = math.sqrt(EPS)
            return a * scales
        case "band":
            width = max(2, min(32, n // 32))
            a.triu_(-width).tril_(width)
            diagonal += ramp(1, 0.5, min(m, n))
        case "rowscale":
            return a * 10 ** ramp(0, -max(cond, 4), m)[:, None]
        case "nearcollinear":
            a = normal(batch, m, 1) + 1e-4 * a
        case "upper":
            a.triu_()
            diagonal += ramp(1, 0.25, min(m, n))
        case "diagonal":
            a.sign_().triu_().tril_()
            cond = max(cond, 2)
        case "mixed":
            draws = torch.randint(12, [batch], generator=generator, device=device)
            if batch > 1:
                draws[0], draws[1] = 6, draws[1] % 6
            for number, other in enumerate(("dense",) * 6 + HARD_FAMILIES):
                chosen = draws == (number + 6) % 12
                part = int(chosen.sum()), m, n
                a[chosen] = matrices(other, part, cond, seed + number, device, dtype)
            return a
        case "dense":
            pass
        case _:
            raise ValueError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}")
    return a * 10 ** ramp(0, -cond, n)


class Errors(NamedTuple):
    """For each matrix, by sums of absolute values, in units of its eps times its longer side."""

    columns: Tensor  # the worst column of R - Q'A, beside that column of A
    factor: Tensor  # R - Q'A beside A
    orthogonality: Tensor  # Q'Q - I


def errors(a: Tensor, q: Tensor, r: Tensor) -> Errors:
    unit = torch.finfo(a.dtype).eps * max(a.shape[-2:])
    a, q, r = a.double(), q.double(), r.double()
    residuals, sizes = (r - q.mT @ a).abs().sum(-2), a.abs().sum(-2)
    if q.shape[-1] < q.shape[-2]:  # a reduced Q must also span A
        residuals = torch.maximum(residuals, (q @ r - a).abs().sum(-2))
    gram = q.mT @ q
    gram.diagonal(dim1=-2, dim2=-1).sub_(1)
    sizes = sizes.clamp(min=1e-300)
    return Errors(
        (residuals / sizes).amax(-1) / unit,
        residuals.amax(-1) / sizes.amax(-1) / unit,
        gram.abs().sum(-2).amax(-1) / unit,
    )
