"""LAPACK's conventions and PyTorch's results, for any shape and strides."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rooftop import linalg

from ..marks import slow
from .judge import EVERYWHERE, QUICK, assert_near, normal

properties = settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "spaced": lambda x: x.repeat_interleave(2, -1).repeat_interleave(3, -2)[..., 1::3, 1::2],
    "offset": lambda x: torch.cat([x.new_zeros(1), x.mT.flatten()])[1:].view(x.mT.shape).mT,
    "batch last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
}
batches = st.sampled_from([(), (1,), (3,), (2, 3), (0,), (2, 1, 2)])
sides = st.sampled_from([0, 1, 2, 7, 8, 9, 31, 33, 63, 64, 65, 100, 129, 260])
layouts = st.sampled_from(list(LAYOUTS)).map(LAYOUTS.get)


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize(
    ("column", "beta", "v", "tau"),
    [
        ((3, 4), -5, 0.5, 1.6),
        ((-3, 4), 5, -0.5, 1.6),
        ((0, 4), -4, 1, 1),
        ((-3, 0), -3, 0, 0),
        ((0, 0), 0, 0, 0),
        ((1, 1e-30), -1, 5e-31, 2),
        ((3e30, 4e30), -5e30, 0.5, 1.6),
        ((3e-30, 4e-30), -5e-30, 0.5, 1.6),
        ((3 * 2.0**-140, 4 * 2.0**-140), -5 * 2.0**-140, 0.5, 1.6),
        ((2e38, 2e38), -2e38 * 2**0.5, 2**0.5 - 1, 1 + 0.5**0.5),  # where LAPACK overflows
    ],
)
def test_one_reflector(column, beta, v, tau, device):
    result = linalg.geqrf(torch.tensor(column, dtype=torch.float32, device=device)[:, None])
    found = [*result.a.flatten().tolist(), result.tau.item()]
    assert found == pytest.approx([beta, v, tau], rel=3e-7, abs=0)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_an_upper_triangular_matrix_comes_back_unchanged(device):
    a = normal(2, 100, 90, device=device).triu()
    a[1] = 0
    stored, tau = linalg.geqrf(a)
    assert torch.equal(stored, a)
    assert not tau.any()


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("shape", [(5, 3), (100, 90), slow((1100, 66))], ids=str)
def test_what_is_not_finite_stays_in_its_matrix_and_shows(shape, bad, device):
    a = normal(2, *shape, device=device)
    clean = linalg.qr(a)
    a[0, 2, 1] = bad
    for ours, expected in zip(linalg.qr(a), clean, strict=True):
        assert torch.equal(ours[1], expected[1])
        assert not ours[0].isfinite().all()


def dominant(batch, m, n, device):
    """No pivot is near zero, so its sign is the same in any precision."""
    return normal(*batch, m, n, device=device) + 60 * torch.eye(m, n, device=device)


@pytest.mark.parametrize("where", QUICK)
@properties
@given(batches, sides, sides, layouts)
def test_factors(device, batch, m, n, layout):
    a = layout(dominant(batch, m, n, device))
    before, exact = a.clone(), a.cpu().double()
    for ours, theirs in zip(linalg.geqrf(a), torch.geqrf(exact), strict=True):
        assert_near(ours, theirs)
    for mode in ("reduced", "complete", "r"):
        ours, theirs = linalg.qr(a, mode), torch.linalg.qr(exact, mode)
        assert_near(ours.Q, theirs.Q)
        assert_near(ours.R, theirs.R)
        assert ours.R.mT.is_contiguous()
    assert torch.equal(a, before)


def check_products(device, batch, m, n, width, layout, left, transpose):
    stored, tau = torch.geqrf(normal(*batch, m, n, device="cpu"))
    other = normal(*batch, *((m, width) if left else (width, m)), device="cpu", seed=1)
    ours = layout(stored.to(device)), tau.to(device), layout(other.to(device))
    exact = stored.double(), tau.double(), other.double()
    assert_near(linalg.ormqr(*ours, left, transpose), torch.ormqr(*exact, left, transpose))
    if m >= n:
        q = linalg.householder_product(ours[0], ours[1][..., :width])
        assert_near(q, torch.linalg.householder_product(exact[0], exact[1][..., :width]))


@pytest.mark.parametrize("where", QUICK)
@properties
@given(batches, sides, sides, sides, layouts, st.booleans(), st.booleans())
def test_products(device, batch, m, n, width, layout, left, transpose):
    check_products(device, batch, m, n, width, layout, left, transpose)


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize(
    ("layout", "left", "transpose"),
    [
        ("rows", True, True),
        ("columns", True, False),
        ("spaced", False, True),
        ("offset", False, False),
        ("batch last", True, True),
    ],
)
def test_every_layout(layout, left, transpose, device):
    for m, n in (5, 3), (100, 90):
        a = dominant((2, 2), m, n, device)
        for ours, theirs in zip(linalg.qr(LAYOUTS[layout](a)), torch.linalg.qr(a), strict=True):
            assert_near(ours, theirs)
        check_products(device, (2,), m, n, 70, LAYOUTS[layout], left, transpose)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_only_the_reflectors_are_read(device):
    stored, tau = linalg.geqrf(normal(1, 100, 90, device=device))
    tau = 0.5 * tau[:, :70]
    expected = torch.linalg.householder_product(stored.double(), tau.double())
    stored = stored.tril(-1) + torch.full_like(stored, math.nan).triu()
    stored[..., 70:] = math.nan
    assert_near(linalg.householder_product(stored, tau), expected)


@pytest.mark.parametrize("where", QUICK)
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((9, 4), (9,)),
        ((3, 9, 4), (3, 9)),
        ((3, 9, 4), (9,)),
        ((3, 200, 70), (3, 200, 40)),
        ((2, 1, 9, 4), (1, 3, 9, 2)),
        ((5, 5), (5, 2)),
        ((0, 9, 4), (0, 9, 2)),
        ((9, 4), (9, 0)),
    ],
    ids=str,
)
def test_least_squares(a_shape, b_shape, device):
    a, b = normal(*a_shape, device=device), normal(*b_shape, device=device, seed=1)
    column = b[..., None] if b.ndim == 1 or b.shape == a.shape[:-1] else b
    exact = a.double().pinverse() @ column.double()
    result = linalg.lstsq(a, b, driver="gels")
    assert_near(result.solution, exact if column is b else exact[..., 0], 1e-4)
    squares = (a.double() @ exact - column).square().sum(-2)
    assert_near(result.residuals, squares if a.shape[-2] > a.shape[-1] else torch.empty(0), 1e-4)
    assert result.rank.shape == result.singular_values.shape == (0,)


@pytest.mark.parametrize("where", QUICK)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_computed_in_float32(dtype, device):
    a, b = normal(2, 80, 70, device=device).to(dtype), normal(2, 80, 3, device=device).to(dtype)
    stored, tau = linalg.geqrf(a)
    calls = {
        linalg.geqrf: [a],
        linalg.qr: [a],
        lambda *x: linalg.lstsq(*x, driver="gels")[:2]: [a, b],
        lambda *x: linalg.lstsq(*x)[:2]: [a, b],
        lambda *x: [linalg.householder_product(*x)]: [stored, tau],
        lambda *x: [linalg.ormqr(*x)]: [stored, tau, b],
    }
    for function, inputs in calls.items():
        wide = function(*(x.float() for x in inputs))
        for ours, expected in zip(function(*inputs), wide, strict=True):
            assert ours.dtype == dtype
            assert torch.equal(ours, expected.to(dtype))
