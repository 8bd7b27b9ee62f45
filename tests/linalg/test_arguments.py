from types import SimpleNamespace

import pytest
import torch

from rooftop import linalg
from rooftop.linalg.arguments import is_ours

from ..emulator import GPU
from .judge import QUICK, assert_near, normal

A, TAU = torch.ones(2, 5, 3), torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.geqrf([[1.0]]), TypeError, "input must be a tensor, not list"),
        (lambda: linalg.geqrf(A.long()), TypeError, "input must be .* not torch.int64"),
        (lambda: linalg.geqrf(A.to_sparse()), TypeError, "input must be a dense"),
        (lambda: linalg.geqrf(A, precision="fast"), ValueError, "precision must be one of"),
        (lambda: linalg.qr(TAU[0]), ValueError, r"A must have at least 2 dimensions.*\(3,\)"),
        (lambda: linalg.qr(A, "raw"), ValueError, "mode must be one of"),
        (lambda: linalg.qr(A, out=A), TypeError, "out must be a tuple of 2"),
        (lambda: linalg.qr(A, out=(A.double(), A)), TypeError, "out must have the matrix's dtype"),
        (lambda: linalg.householder_product(A.mT, TAU), ValueError, "input must not be wide"),
        (lambda: linalg.householder_product(A, A[..., 0]), ValueError, r"tau .* \(2, 3\)"),
        (lambda: linalg.householder_product(A, TAU[0]), ValueError, r"tau .* \(2, 3\)"),
        (lambda: linalg.householder_product(A, TAU.half()), TypeError, "tau must have the"),
        (lambda: linalg.householder_product(A, TAU.to("meta")), ValueError, "tau must be on"),
        (lambda: linalg.ormqr(A, TAU[:, :2], A), ValueError, r"tau .* \(2, 3\), not \(2, 2\)"),
        (lambda: linalg.ormqr(A, TAU, A, False), ValueError, r"other .* \(2, 5, 5\)"),
        (lambda: linalg.ormqr(A, TAU, A[0]), ValueError, r"other .* \(2, 5, 3\)"),
        (lambda: linalg.ormqr(A, TAU, A, "left"), ValueError, "left must be one of"),
        (
            lambda: linalg.lstsq(A.mT, TAU, driver="gels"),
            ValueError,
            "A must have at least as many rows",
        ),
        (lambda: linalg.lstsq(A, TAU), ValueError, "B of shape .* needs 5 rows"),
        (lambda: linalg.lstsq(A, torch.ones(3, 5, 1)), ValueError, "B of shape .* broadcast"),
        (lambda: linalg.lstsq(A, A, driver="gelsd"), ValueError, "driver must be one of"),
        (lambda: linalg.lstsq(A, A, "1e-3"), TypeError, "rcond must be a number, not '1e-3'"),
        (lambda: linalg.lstsq(A, A, torch.nan), ValueError, "rcond must be a number, not nan"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("place", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.complex64),
        pytest.param("cuda", torch.complex64, marks=GPU.marks),
    ],
)
def test_the_rest_is_pytorchs_own(place, dtype):
    a, b = torch.randn(2, 2, 6, 4, dtype=dtype, generator=torch.manual_seed(0)).to(place)
    stored, tau = torch.geqrf(a)
    pairs = [
        (linalg.geqrf(a), (stored, tau)),
        (linalg.qr(a, "complete"), torch.linalg.qr(a, "complete")),
        (linalg.householder_product(stored, tau), torch.linalg.householder_product(stored, tau)),
        (linalg.ormqr(stored, tau, b, True, True), torch.ormqr(stored, tau, b, True, True)),
        (linalg.lstsq(a, b, driver="gels"), torch.linalg.lstsq(a, b, driver="gels")),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("where", QUICK)
def test_out(device):
    a = normal(2, 6, 4, device=device)
    q, r = a.new_empty(0), a.new_empty(2, 4, 8)[..., ::2]
    result = linalg.qr(a, out=(q, r))
    assert result.Q is q
    assert result.R is r
    assert_near(q @ r, a)
    stored, tau = linalg.geqrf(a, out=(a, a.new_empty(0)))
    assert linalg.householder_product(stored, tau, out=stored) is a
    assert torch.equal(a, q)
    with pytest.raises(RuntimeError, match="out cannot be given"):
        linalg.qr(a.requires_grad_(), out=(q, r))


@pytest.mark.filterwarnings("error:An output")
@pytest.mark.parametrize("name", ["qr", "geqrf", "householder_product", "ormqr"])
def test_resizing_an_out_warns_as_pytorch_does_unless_it_is_empty(name):
    a = normal(2, 6, 4, device="cpu")
    arguments = {"householder_product": (a, a[:, 0]), "ormqr": (a, a[:, 0], a)}.get(name, (a,))

    def call(module, size):
        out = torch.empty(size) if len(arguments) > 1 else (torch.empty(0), torch.empty(size))
        return getattr(module, name)(*arguments, out=out)

    stock = torch.linalg if hasattr(torch.linalg, name) else torch
    for module in stock, linalg:
        expected = call(module, 0)
        with pytest.warns(UserWarning, match=r"^An output with one .* had shape \[5\]") as caught:
            torch.testing.assert_close(call(module, 5), expected)
        assert [each.filename for each in caught] == [__file__]


@pytest.mark.gpu
def test_a_size_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"at most 2\*\*30"):
        linalg.geqrf(torch.ones(1, 1, device="cuda").expand(2**30 + 1, 1))


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), False), ((8, 0), True)])
def test_float64_on_a_card_too_old_for_the_kernels_is_pytorchs(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert is_ours(SimpleNamespace(is_cuda=True, dtype=torch.float64, device=0)) is expected
