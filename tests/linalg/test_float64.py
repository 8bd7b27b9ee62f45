"""The kernels in float64, where the accuracy rule has that type's own epsilon."""

import math

import pytest
import torch

from rooftop import linalg
from rooftop.bench.matrices import FAMILIES, errors, matrices

from ..emulator import KERNELS
from ..marks import slow
from .judge import assert_accurate, assert_near, assert_within_allowance, errors_of, normal
from .test_conventions import LAYOUTS
from .test_least_norm import assert_as_lapack, of_rank

DOUBLE = torch.float64


def each_family(m, n, device):
    return torch.cat([matrices(name, (1, m, n), 12, 0, device, DOUBLE) for name in FAMILIES])


@pytest.mark.parametrize("where", KERNELS)
def test_one_of_each_family_in_one_batch(device):
    assert_accurate(each_family(100, 90, device))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [*((n, n) for n in (32, 177, 352, 1024)), (16, 8), (4096, 128), (45, 301), (70_001, 40)],
    ids=str,
)
def test_every_family(shape):
    assert_accurate(each_family(*shape, "cuda"))


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize(
    "shape",
    [slow((1, 131, 70)), slow((1, 70, 151)), (1, 600, 20), slow((1, 3500, 20))],
    ids=["odd", "wide", "a cluster", "streamed on a small card"],
)
def test_each_kind_of_panel(shape, device):
    assert_accurate(matrices("rankdef", shape, 4, 0, device, DOUBLE))


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize(
    ("column", "beta", "v", "tau"),
    [
        ((3, 4), -5, 0.5, 1.6),
        ((-3, 0), -3, 0, 0),
        ((3, 1e-200), -3, 1e-200 / 6, 2),
        ((3e300, 4e300), -5e300, 0.5, 1.6),
        ((3e-300, 4e-300), -5e-300, 0.5, 1.6),
        ((3 * 2.0**-1070, 4 * 2.0**-1070), -5 * 2.0**-1070, 0.5, 1.6),
        ((1e308, 1e308), -1e308 * 2**0.5, 2**0.5 - 1, 1 + 0.5**0.5),
    ],
)
def test_one_reflector(column, beta, v, tau, device):
    result = linalg.geqrf(torch.tensor(column, dtype=DOUBLE, device=device)[:, None])
    found = [*result.a.flatten().tolist(), result.tau.item()]
    assert found == pytest.approx([beta, v, tau], rel=6e-16, abs=0)


@pytest.mark.parametrize("where", KERNELS)
def test_columns_of_every_scale_side_by_side(device):
    powers = torch.randperm(90, generator=torch.Generator().manual_seed(0)) * 22 - 980
    a, scales = normal(1, 100, 90, device=device, dtype=DOUBLE), 2 ** powers.to(device, DOUBLE)
    q, r = linalg.qr(a * scales)
    assert_within_allowance(errors(a, q, r / scales), errors_of(a, *torch.geqrf(a)))


@pytest.mark.parametrize("where", KERNELS)
def test_small_rows_keep_their_own_digits(device):
    """Past row 50 or so, the squares of what is left of a column underflow."""
    scales = torch.logspace(0, -290, 100, dtype=DOUBLE)[:, None]
    a = (normal(100, 90, device="cpu", dtype=DOUBLE) + 20 * torch.eye(100, 90)) * scales
    assert_near(
        linalg.qr(a.to(device)).R.cpu() / scales[:90], torch.linalg.qr(a).R / scales[:90], 1e-12
    )


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("layout", ["rows", "columns", "offset"])
def test_products_and_least_squares(layout, device):
    a, b = (normal(2, 100, 90, device="cpu", seed=seed, dtype=DOUBLE) for seed in (0, 1))
    stored, tau = torch.geqrf(a)
    calls = [
        (linalg.householder_product, torch.linalg.householder_product, (stored, tau)),
        (linalg.ormqr, torch.ormqr, (stored, tau, b)),
        (lambda *x: linalg.lstsq(*x, driver="gels")[0], lambda a, b: a.pinverse() @ b, (a, b)),
    ]
    for ours, theirs, inputs in calls:
        found = ours(*(LAYOUTS[layout](x.to(device)) for x in inputs))
        assert_near(found, theirs(*inputs), 1e-13)


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("shape", [(12, 9), (9, 12), slow((180, 175))], ids=str)
def test_the_least_norm_at_any_rank_and_scale(shape, device):
    ranks, b = [min(shape), 4, 0], normal(3, shape[0], 2, device="cpu", dtype=DOUBLE)
    a = torch.stack([of_rank(*shape, rank, dtype=DOUBLE) for rank in ranks])
    for scale in 1, 1e-280, 1e280:
        assert assert_as_lapack(a * scale, b * scale, device, tolerance=1e-12) == ranks
    a[0, 1, 1], a[1, 2, 2] = math.nan, math.inf
    x, _, rank, _ = linalg.lstsq(a.to(device), b.to(device))
    assert x[:2].isnan().all()
    assert not rank.any()


@pytest.mark.parametrize("where", KERNELS)
def test_tf32_changes_nothing(device):
    a = normal(600, 20, device=device, dtype=DOUBLE)
    stored, tau = linalg.geqrf(a)
    products = (linalg.ormqr(stored, tau, a, precision=p) for p in ("fp32", "tf32"))
    assert torch.equal(*products)
