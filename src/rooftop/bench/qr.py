"""Batched QR beside PyTorch's, by wall time over calls in a row, so that launching counts too."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import linalg, probes
from ..linalg import reference
from .cases import Case
from .matrices import errors, matrices

Shape = tuple[int, int, int]

GROUPS = ("geqrf", "qr", "cliffs", "sweep", "lstsq", "float64")
SQUARES = ((20, 32), (40, 176), (40, 352), (640, 512), (60, 1024), (8, 2048), (2, 4096))
SEVEN: list[Shape] = [(batch, n, n) for batch, n in SQUARES]
OTHERS: list[Shape] = [(16384, 16, 8), (4096, 64, 64), (32, 4096, 128)]
SWEEP: list[Shape] = [
    *((1, n, n) for n in (3, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)),
    *((1, 1024, 512), (1, 40_000, 5), (1, 16384, 256), (1, 100_000, 128), (1, 1_000_000, 16)),
    *((1, 16, 100_000), (1, 256, 8192), (4, 100, 100), (8, 300, 700), (256, 128, 128)),
    *((8192, 3, 3), (100_000, 8, 8), (10_000, 256, 32), (10_000, 8, 100), (5000, 70, 70)),
]
SYSTEMS: list[Shape] = [*OTHERS, (40, 176, 176), (60, 1024, 256), (1, 2048, 2048)]
PEERS = {"geqrf": torch.geqrf, "qr": torch.linalg.qr}
INPUT_BYTES, MOST_INPUTS = 256 << 20, 50
RUN_SECONDS = 0.005
SLOW_SECONDS = 0.02  # a baseline that takes longer is timed once


def run(group: str, device: torch.device, baselines: bool) -> Iterator[Case]:
    case = partial(_case, group, device)
    if group == "cliffs":
        for batch, n in SQUARES[1:]:
            even = {f"n = {n}": case("geqrf", (batch, n, n)).seconds}
            for side in (n - 1, n + 1):
                yield replace(case("geqrf", (batch, side, side)), baselines=even)
            if n == 512:
                for family in ("mixed", "rankdef", "clustered"):
                    yield replace(case("geqrf", (batch, n, n), family=family), baselines=even)
    elif group == "sweep":
        for shape in SWEEP:
            # For larger batches PyTorch forms Q one matrix at a time, which takes seconds.
            for function in ("geqrf", "qr") if shape[0] <= 8 else ("geqrf",):
                yield case(function, shape, baselines)
    elif group == "lstsq":
        for shape in SYSTEMS:
            yield from (_lstsq(group, device, shape, rank) for rank in (shape[2], shape[2] // 2))
    elif group == "float64":
        for function in PEERS:
            seven = [case(function, shape, baselines, dtype=torch.float64) for shape in SEVEN]
            yield from seven
            yield _geometric_mean(seven, f"the seven, {function}")
        solved = [_lstsq(group, device, shape, shape[2], baselines) for shape in SEVEN]
        yield from solved
        yield _geometric_mean(solved, "the seven, lstsq")
        yield from (_lstsq(group, device, shape, shape[2], baselines) for shape in OTHERS[1:])
    else:
        seven, quick = list[Case](), list[Case]()
        for shape in SEVEN:
            seven.append(case(group, shape, baselines))
            yield seven[-1]
        yield _geometric_mean(seven, "the seven")
        for shape, exact in zip(SEVEN, seven, strict=True):
            quick.append(replace(case(group, shape, precision="tf32"), baselines=exact.baselines))
            yield quick[-1]
        yield _geometric_mean(quick, "the seven, tf32")
        yield from (case(group, shape, baselines) for shape in OTHERS)


def _case(
    group: str,
    device: torch.device,
    function: str,
    shape: Shape,
    baseline: bool = False,
    family: str = "dense",
    precision: str = "fp32",
    dtype: torch.dtype = torch.float32,
) -> Case:
    batch, m, n = shape
    count = min(max(INPUT_BYTES // (dtype.itemsize * math.prod(shape)), 1), MOST_INPUTS)
    inputs = [matrices(family, shape, 2, 42 * i, device, dtype) for i in range(count)]
    ours = partial(getattr(linalg, function), precision=precision)
    seconds, spread, results = _time(ours, inputs)
    for a, result in zip(inputs, results, strict=False):
        check(function, a, result, precision)

    k, passes = min(m, n), 2 if function == "qr" else 1
    flops = passes * batch * 2 * k * k * (max(m, n) - k / 3) * (3 if precision == "fp32" else 1)
    roof = probes.measure(["memory", "tensor"])
    size = inputs[0].nbytes + sum(x.nbytes for x in results[0])
    floor = max(size / (roof.copy_bandwidth or math.nan), flops / (roof.flops("tf32") or math.nan))
    notes = [x for x in (function, family, precision) if x not in (group, "dense", "fp32")]
    return Case(
        group=group,
        name=", ".join([f"{batch} x {m} x {n}", *notes]),
        seconds=seconds,
        spread=spread,
        baselines={"PyTorch": _time(PEERS[function], inputs, is_peer=True)[0]} if baseline else {},
        share_of_roof=floor / seconds if dtype == torch.float32 else None,  # no probe has its roof
    )


def _lstsq(
    group: str, device: torch.device, shape: Shape, rank: int, beside_pytorch: bool = False
) -> Case:
    """Times the default driver on normal matrices whose later columns repeat."""
    (batch, m, n), generator = shape, torch.Generator(device).manual_seed(0)
    dtype = torch.float64 if group == "float64" else torch.float32
    normal = partial(torch.randn, generator=generator, device=device, dtype=dtype)
    a, b = normal(batch, m, rank).repeat(1, 1, n // rank), normal(batch, m, 1)
    inputs = [a] * min(max(INPUT_BYTES // a.nbytes, 1), MOST_INPUTS)
    seconds, spread, (result, *_) = _time(partial(linalg.lstsq, B=b), inputs)
    check_lstsq(a, b, result.solution, result.rank, rank)
    baselines = {}
    if beside_pytorch:
        baselines["PyTorch"] = _time(lambda a: torch.linalg.lstsq(a, b), inputs, is_peer=True)[0]
    if rank == n:
        baselines["gels"] = _time(partial(linalg.lstsq, B=b, driver="gels"), inputs)[0]
    return Case(
        group=group,
        name=f"{batch} x {m} x {n}, " + (f"rank {rank}" if group == "lstsq" else "lstsq"),
        seconds=seconds,
        spread=spread,
        baselines=baselines,
        share_of_roof=None,
        note=f"{int((result.rank < rank).sum())} have a lower rank at the default rcond",
    )


def check_lstsq(a: Tensor, b: Tensor, x: Tensor, ranks: Tensor, rank: int) -> None:
    """A least residual is orthogonal to A, and the least norm gives repeated columns equal shares.

    By chance a square matrix may be too badly conditioned to keep all its rank.
    """
    a, b, x, norm = a.double(), b.double(), x.double(), torch.linalg.matrix_norm
    slope = norm(a.mT @ (a @ x - b)) / (norm(a) * (norm(a) * norm(x) + norm(b)))
    shares = norm(x[:, :rank] - x[:, -rank:]) / norm(x)
    is_right = (slope < 1e-5) & (shares < 1e-3) & (ranks == rank)
    if not (is_right | ((rank - 4 < ranks) & (ranks < rank) & (rank == a.shape[1]))).all():
        raise RuntimeError(f"the timed lstsq of {tuple(a.shape)} is wrong")


def _time(
    function: Callable[[Tensor], Any], inputs: list[Tensor], is_peer: bool = False
) -> tuple[float, float, list[Any]]:
    """Seconds a call, their spread, and the last run's results. A run starts with a cold L2."""
    once = probes.time(partial(function, inputs[0]), wall=True, cold=False, samples=1).median
    if once > SLOW_SECONDS and is_peer:
        return once, 0.0, []
    results: list[Any] = []

    def calls() -> None:
        results.clear()
        results.extend(map(function, chosen))

    chosen = inputs[: math.ceil(RUN_SECONDS / once)]
    timing = probes.time(calls, wall=True, samples=7)
    return timing.median / len(chosen), timing.spread, results


def check(function: str, a: Tensor, result: tuple[Tensor, Tensor], precision: str) -> None:
    (q, r), k = result, min(a.shape[-2:])
    if function == "geqrf":
        stored, tau = (x.double() for x in result)
        q = reference.ormqr(stored, tau, reference.identity(stored, k), False)
        r = stored[..., :k, :].triu()
    found = errors(a, q, r)
    if precision == "tf32":
        residual, allowed = found.factor.max(), 20.0
    else:
        residual, allowed = found.columns.max(), max(0.3, 50 / max(a.shape[-2:]))
    if not (residual <= allowed and found.orthogonality.max() <= 10):
        raise RuntimeError(
            f"the timed {function} of {tuple(a.shape)} is wrong: its residual is {residual:.2g} "
            f"and its loss of orthogonality {found.orthogonality.max():.2g} times n eps"
        )


def _geometric_mean(cases: list[Case], name: str) -> Case:
    mean = statistics.geometric_mean
    return Case(
        group=cases[0].group,
        name=f"geometric mean of {name}",
        seconds=mean(case.seconds for case in cases),
        spread=max(case.spread for case in cases),
        baselines={peer: mean(c.baselines[peer] for c in cases) for peer in cases[0].baselines},
        share_of_roof=None,
    )
