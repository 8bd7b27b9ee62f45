import pytest
import torch

from rooftop import linalg
from rooftop.bench.matrices import FAMILIES, errors, matrices
from rooftop.linalg import kernels, plan

from ..emulator import EMULATED, KERNELS, SLOW_KERNELS
from ..marks import slow
from .judge import (
    DTYPES,
    EVERYWHERE,
    QUICK,
    assert_accurate,
    assert_near,
    assert_within_allowance,
    errors_of,
    normal,
)

CONDS = (0, 2, 4, 6, 8, 12)


def every_cond(family, m, n, device, conds=CONDS, each=1):
    return torch.cat([matrices(family, (each, m, n), cond, cond, device) for cond in conds])


@pytest.mark.parametrize("where", ["reference", *SLOW_KERNELS])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, device):
    assert_accurate(every_cond(family, 100, 90, device, conds=(0, 12), each=2))


@pytest.mark.parametrize("where", [EMULATED])
def test_one_of_each_family_in_one_batch(device):
    assert_accurate(torch.cat([every_cond(name, 100, 90, device, (12,)) for name in FAMILIES]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        *((n, n) for n in (32, 176, 352, 512, 1024, 2048, 4096)),
        *((33, 33), (177, 177), (511, 511), (1025, 1025)),
        *((16, 8), (256, 32), (1001, 130), (4096, 128), (45, 301), (300, 1000)),
    ],
    ids=str,
)
def test_every_family_and_cond(shape):
    conds = (0, 12) if shape[1] > 1025 else CONDS
    for family in FAMILIES:
        assert_accurate(every_cond(family, *shape, "cuda", conds, 2 if family == "mixed" else 1))


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize(
    "shape",
    [(1, 131, 70), slow((1, 70, 151)), slow((4, 600, 20)), (1, 1100, 66), (1, 3500, 16)],
    ids=["odd", "wide", "long tiles", "a cluster", "streamed on a small card"],
)
def test_each_kind_of_panel(shape, device):
    assert_accurate(matrices("rankdef", shape, 4, 0, device))


@pytest.mark.parametrize("where", [pytest.param("small", marks=EMULATED.marks)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_team_without_clusters(dtype, device):
    assert_accurate(matrices("rankdef", (2, 700, 40), 4, 0, device, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(1, 40_000, 5), (300, 1100, 9), (2, 70_001, 40), (1, 300_000, 20), (1, 3, 100_000)],
    ids=str,
)
def test_extreme_shapes(shape):
    assert_accurate(matrices("nearrank", shape, 4, 0, "cuda"))


@pytest.mark.parametrize("where", [EMULATED])
def test_a_batch_that_is_updated_in_pieces(device, monkeypatch):
    a = normal(3, 100, 90, device=device)
    whole = linalg.qr(a)
    monkeypatch.setattr(plan, "WORKSPACE_BYTES", 16 * plan.TILE_ENTRIES)
    monkeypatch.setattr(plan, "update", plan.update.__wrapped__)
    monkeypatch.setattr(kernels, "qr", kernels.qr.__wrapped__)
    assert plan.update(3, 100, 26, 4, True, False, 9).matrices == 2
    for piecewise, expected in zip(linalg.qr(a), whole, strict=True):
        assert_near(piecewise, expected)


@pytest.mark.parametrize("where", KERNELS)
def test_a_batch_that_runs_in_lanes(device, monkeypatch):
    a = normal(3, 100, 90, device=device)
    whole = *linalg.geqrf(a), *linalg.qr(a)
    monkeypatch.setattr(plan, "LANE_ENTRIES", 0)
    for name in "geqrf", "qr":
        monkeypatch.setattr(kernels, name, getattr(kernels, name).__wrapped__)
    assert plan.lanes(*a.shape) > 1
    for found, expected in zip((*linalg.geqrf(a), *linalg.qr(a)), whole, strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("shape", [(2, 131, 70), slow((1, 70, 151))], ids=str)
def test_padded_columns_give_the_same_bits(shape, device, monkeypatch):
    a = normal(*shape, device=device)
    unpadded = *linalg.geqrf(a), *linalg.qr(a)
    for name in "geqrf", "qr":
        monkeypatch.setattr(kernels, name, getattr(kernels, name).__wrapped__)
    monkeypatch.setattr(plan, "working_rows", lambda batch, rows, *_: rows + -rows % 4)
    assert all(map(torch.equal, (*linalg.geqrf(a), *linalg.qr(a)), unpadded))


@pytest.mark.parametrize("where", SLOW_KERNELS)
@pytest.mark.parametrize("shape", [(3, 30, 21), (2, 70, 9)], ids=str)
def test_columns_side_by_side_give_the_same_bits(shape, device, monkeypatch):
    stored, tau = linalg.geqrf(a := normal(*shape, device=device))
    singly = linalg.householder_product(stored, tau), linalg.ormqr(stored, tau, a)
    monkeypatch.setattr(plan, "ENOUGH_THREADS", 0)
    monkeypatch.setattr(plan, "direct", plan.direct.__wrapped__)
    monkeypatch.setattr(kernels, "multiply", kernels.multiply.__wrapped__)
    assert torch.equal(linalg.householder_product(stored, tau), singly[0])
    assert torch.equal(linalg.ormqr(stored, tau, a), singly[1])


@pytest.mark.parametrize("where", QUICK)
@pytest.mark.parametrize("decades", [3, 7, 12])
def test_set_singular_values(decades, device):
    u, v = (torch.linalg.qr(normal(2, 200, 200, device="cpu", seed=s).double()).Q for s in (1, 2))
    assert_accurate((u * torch.logspace(0, -decades, 200) @ v).float().to(device))


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("power", [-125, -105, -60, 60, 105, 120])
def test_scale_does_not_matter(power, device):
    a = normal(1, 100, 90, device=device)
    unscaled = errors_of(a, *torch.geqrf(a))
    a *= 2.0**power
    assert_within_allowance(errors(a, *linalg.qr(a)), unscaled)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_columns_of_every_scale_side_by_side(device):
    powers = torch.randperm(90, generator=torch.Generator().manual_seed(0)) * 2.5 - 110
    a = normal(1, 100, 90, device=device)
    unscaled = errors_of(a, *torch.geqrf(a))
    a *= 2 ** powers.to(device)
    assert_within_allowance(errors(a, *linalg.qr(a)), unscaled)


@pytest.mark.parametrize("where", KERNELS)
def test_small_rows_keep_their_own_digits(device):
    """Past row 50 or so, the squares of what is left of a column underflow."""
    a = normal(1, 100, 90, device=device) * torch.logspace(0, -30, 100, device=device)[:, None]
    ours, exact = linalg.qr(a).R.cpu(), torch.linalg.qr(a.cpu().double()).R
    assert ((ours - exact).norm(dim=-1) <= 1e-2 * exact.norm(dim=-1)).all()


TF32_CASES = [
    (20, 32, "dense", 1, 53124),
    (40, 176, "dense", 1, 3321),
    (40, 352, "dense", 1, 1200),
    (16, 512, "dense", 2, 32523),
    (16, 512, "dense", 4, 32524),
    (16, 512, "rankdef", 0, 32525),
    (16, 512, "clustered", 0, 32526),
    (16, 512, "band", 0, 32527),
    (16, 512, "rowscale", 0, 32528),
    (16, 512, "nearcollinear", 0, 32529),
    (16, 512, "mixed", 2, 32530),
    (4, 1024, "dense", 2, 4327),
    (4, 1024, "dense", 4, 4328),
    (4, 1024, "rankdef", 0, 4329),
    (4, 1024, "nearrank", 0, 4330),
    (4, 1024, "clustered", 0, 4331),
    (4, 1024, "mixed", 2, 4332),
    (2, 2048, "dense", 2, 224466),
    (2, 2048, "rankdef", 0, 224467),
    (2, 2048, "mixed", 2, 224468),
    (1, 4096, "dense", 1, 75342),
    (1, 4096, "upper", 0, 75343),
]


@pytest.mark.gpu
def test_tf32_passes_the_contests_gate():
    for batch, n, family, cond, seed in TF32_CASES:
        a = matrices(family, (batch, n, n), cond, seed, "cuda")
        found = errors_of(a, *linalg.geqrf(a, precision="tf32"))
        assert found.factor.max() <= 20, (n, family)
        assert found.orthogonality.max() <= 100, (n, family)


@pytest.mark.parametrize("where", KERNELS)
def test_tf32_is_less_exact_and_only_when_asked_for(device):
    a = normal(1, 512, 100, device=device)
    exact, quick = (errors_of(a, *linalg.geqrf(a, precision=p)) for p in ("fp32", "tf32"))
    assert exact.factor < 0.1 < quick.factor < 20
    assert errors(a, *linalg.qr(a, precision="tf32")).orthogonality < 1
