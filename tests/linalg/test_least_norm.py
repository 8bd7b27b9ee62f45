"""lstsq's default driver, against LAPACK's gelsy by way of SciPy."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck, gradgradcheck

from rooftop import linalg
from rooftop.linalg import least_norm, plan

from ..emulator import GPU, KERNELS
from .judge import EVERYWHERE, assert_near, normal


def with_spectrum(m, n, values, seed=0, dtype=torch.float32):
    generator, wide = torch.Generator().manual_seed(seed), torch.promote_types(dtype, torch.float64)
    u, v = (torch.randn(size, len(values), dtype=wide, generator=generator) for size in (m, n))
    return (torch.linalg.qr(u).Q * torch.as_tensor(values) @ torch.linalg.qr(v).Q.mH).to(dtype)


def of_rank(m, n, rank, **options):
    return with_spectrum(m, n, torch.linspace(1, 0.1, rank), **options)


def assert_as_lapack(a, b, device, rcond=None, tolerance=1e-4):
    """Compares each matrix of a batch by itself, and returns the ranks."""
    result = linalg.lstsq(a.to(device), b.to(device), rcond)
    rcond = torch.finfo(a.dtype).eps * max(a.shape[-2:]) if rcond is None else rcond
    for matrix, right, x, rank in zip(a, b, result.solution, result.rank, strict=True):
        arrays = matrix.numpy(), right.numpy()
        expected, _, expected_rank, _ = scipy.linalg.lstsq(*arrays, rcond, lapack_driver="gelsy")
        assert rank == expected_rank
        assert_near(x, torch.from_numpy(np.ascontiguousarray(expected)), tolerance)
    assert result.residuals.shape == result.singular_values.shape == (0,)
    return result.rank.tolist()


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize(
    ("m", "n", "solutions"),
    [
        (8, 3, 1),
        (1, 1, 1),
        (1, 9, 2),
        (9, 1, 2),
        (20, 20, 3),
        (7, 45, 30),
        (90, 66, 1),
        (33, 70, 2),
    ],
)
def test_every_shape_and_rank_in_one_batch(m, n, solutions, device):
    k = min(m, n)
    ranks = [k, 0, 1, k // 2, k - 1, k]
    a = torch.stack([of_rank(m, n, rank, seed=seed) for seed, rank in enumerate(ranks)])
    assert assert_as_lapack(a, normal(len(a), m, solutions, device="cpu"), device) == ranks


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize(("m", "n", "solutions"), [(250, 245, 1), (5, 9000, 2), (6, 5, 1100)])
def test_work_beyond_shared_memory(m, n, solutions, where, device):
    k = min(m, n)
    ranks = [k, k - 2 if where == "gpu" else 3, 4]
    a = torch.stack([of_rank(m, n, rank) for rank in ranks])
    is_large = not plan.substitute(k, solutions, 4, 232448)
    assert is_large or plan.settle(k, n, 2, 4, 232448).scratch_entries
    assert assert_as_lapack(a, normal(3, m, solutions, device="cpu"), device) == ranks


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("n", "solutions"), [(1, 1), (64, 17), (132, 66), (259, 65)])
def test_a_large_triangle_is_solved_and_its_squares_are_summed(
    n, solutions, dtype, device, monkeypatch
):
    """What lies under the diagonal must not be read, and the scale must not matter."""
    monkeypatch.setattr(plan, "substitute", lambda *_: None)
    proven_rank, sums = least_norm.proven_rank, []
    monkeypatch.setattr(
        least_norm, "proven_rank", lambda r, *rest: sums.extend(rest[:2]) or proven_rank(r, *rest)
    )
    scales = torch.tensor([1, 1e-25, 1e25], dtype=dtype)[:, None, None]
    a = scales * torch.stack([of_rank(n, n, n, seed=seed, dtype=dtype) for seed in range(3)])
    b, tolerance = scales * normal(3, n, solutions, device="cpu"), 800 * torch.finfo(dtype).eps
    assert assert_as_lapack(a, b, device, tolerance=tolerance) == [n] * 3
    values = torch.linalg.svdvals(a.double()) / a[..., :1].double().norm(dim=1)
    for found, power in zip(sums, (2, -2), strict=True):
        assert_near(found.cpu(), (values**power).sum(-1), tolerance)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_products_of_low_rank_and_zero_or_repeated_columns(device):
    a = normal(30, 8, 2, device="cpu") @ normal(30, 2, 3, device="cpu", seed=1)
    a[::3, :, 0], a[1::3, :, 2] = 0, a[1::3, :, 1]
    assert assert_as_lapack(a, normal(30, 8, 1, device="cpu", seed=2), device) == [2] * 30


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("shape", [(30, 14), (14, 30)], ids=str)
def test_rcond_cuts_a_smooth_spectrum_where_lapack_does(shape, device):
    a = torch.stack([with_spectrum(*shape, 0.6 ** torch.arange(14), seed) for seed in range(6)])
    b = normal(6, shape[0], 2, device="cpu")
    ranks = [assert_as_lapack(a, b, device, rcond, 1e-3)[0] for rcond in (2, 0.2, 0.03, 4e-3, 0)]
    assert ranks == sorted({1, *ranks, 14})


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("scale", [3e-38, 1e-30, 1e-20, 1e20, 1e30])
def test_any_scale(scale, device):
    a = torch.stack([of_rank(12, 9, rank) for rank in (9, 4)]) * scale
    for each in a, a.mT:
        b = normal(2, each.shape[1], 1, device="cpu") * scale
        assert assert_as_lapack(each, b, device) == [9, 4]


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("rcond", [0, -1])
def test_a_zero_column_is_dropped_whatever_rcond(rcond, device):
    a = torch.tensor([[2.0, 0, 0], [0, 0, 0], [0, 0, 1e-12]], device=device)
    x, _, rank, _ = linalg.lstsq(a, torch.ones(3, device=device), rcond)
    assert (x.tolist(), rank) == (pytest.approx([0.5, 0, 1e12]), 2)


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("shape", [(9, 5), (5, 9)], ids=str)
def test_what_is_not_finite_shows_and_stays_in_its_matrix(shape, device):
    a = of_rank(*shape, 3).repeat(4, 1, 1).to(device)
    b = normal(shape[0], 1, device=device).repeat(4, 1, 1)
    a[0, 2, 4], a[1, 0, 0], b[2, 1] = math.nan, math.inf, math.nan
    x, _, rank, _ = linalg.lstsq(a, b)
    assert x[:3].isnan().all()
    assert rank.tolist() == [0, 0, 3, 3]
    assert_near(x[3], linalg.lstsq(a[3], b[3]).solution)


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("shape", [(9, 4), (4, 9)], ids=str)
def test_broadcasts_strides_and_empty_sizes(shape, device):
    m, n = shape
    a = torch.stack([of_rank(n, m, 4), of_rank(n, m, 2)]).to(device).mT[:, None]
    b = normal(3, m, 4, device=device)[None, ..., ::2]
    copies = a.clone(), b.clone()
    x, _, rank, _ = linalg.lstsq(a, b)
    assert_near(x, a.double().pinverse(1e-5) @ b.double(), 1e-4)
    assert rank.tolist() == [[4] * 3, [2] * 3]
    assert_near(linalg.lstsq(a[1, 0], b).solution, x[1:])
    assert_near(linalg.lstsq(a[1, 0], b[0, 0, :, 0]).solution, x[1, 0, :, 0])
    assert all(map(torch.equal, (a, b), copies))
    for empty in (a[:0], b), (a[..., :0], b), (a[..., :0, :], b[..., :0, :]), (a, b[..., :0]):
        x, _, rank, _ = linalg.lstsq(*empty)
        assert x.shape == (len(empty[0]), 3, empty[0].shape[-1], empty[1].shape[-1])
        assert rank.shape == x.shape[:2]
        assert not x.any()


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_clear_full_rank_needs_no_pivoting(device, monkeypatch):
    """So the default costs little more than "gels"."""
    solve = least_norm.solve
    monkeypatch.setattr(
        least_norm, "solve", lambda steps, *rest: solve(steps._replace(settle=lambda *_: 0), *rest)
    )
    for m, n in (64, 64), (300, 128), (20, 50), (250, 260):
        k = min(m, n)
        a = torch.stack([of_rank(m, n, k), of_rank(m, n, k - 1)]).to(device)
        assert linalg.lstsq(a, a[..., :1]).rank.tolist() == [k, least_norm.IN_DOUBT]


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=GPU.marks)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128])
@pytest.mark.parametrize("shape", [(15, 10), (10, 15)], ids=str)
def test_other_dtypes(shape, dtype, place):
    spectra = torch.ones(10), torch.ones(4), 0.5 ** torch.arange(10), 0.4 ** torch.arange(10)
    a = torch.stack([with_spectrum(*shape, values, dtype=dtype) for values in spectra])
    b = torch.randn(4, shape[0], 2, dtype=dtype, generator=torch.Generator().manual_seed(1))
    for rcond in None, 0.02:
        ranks = assert_as_lapack(a, b, place, rcond, 1e4 * torch.finfo(dtype).eps)
        assert ranks[:2] == [10, 4]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(("m", "n", "rank"), [(5, 3, 3), (3, 5, 3), (5, 4, 2)])
def test_derivatives_at_a_constant_rank(m, n, rank, dtype):
    generator, shapes = torch.Generator().manual_seed(0), [(m, rank), (rank, n), (2, m, 2)]
    inputs = [torch.randn(s, dtype=dtype, generator=generator).requires_grad_() for s in shapes]

    def function(left, right, b):
        return linalg.lstsq(left @ right, b, 1e-10).solution

    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_off_the_cpu_no_step_reads_a_value(monkeypatch):
    a = torch.stack([of_rank(6, 4, rank) for rank in (4, 2, 0)])
    b = normal(3, 6, 1, device="cpu")
    expected = linalg.lstsq(a, b)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = linalg.lstsq(a, b)
    assert not {"aten::item", "aten::nonzero"} & {event.name for event in profile.events()}
    torch.testing.assert_close(found, expected)


@pytest.mark.gpu
def test_tf32_does_not_pass_for_rank():
    a = of_rank(1024, 200, 150).cuda()
    assert linalg.lstsq(a, a[:, 0], precision="tf32").rank == 150
