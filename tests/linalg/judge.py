"""The accuracy rule, with LAPACK or cuSOLVER on the same input as the allowance."""

import pytest
import torch

from rooftop import linalg
from rooftop.bench.matrices import errors

from ..emulator import GPU, KERNELS

EVERYWHERE = ["reference", *KERNELS]
QUICK = ["reference", GPU]
DTYPES = [pytest.param(torch.float32, id="float32"), pytest.param(torch.float64, id="float64")]


def normal(*shape, device, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=dtype).to(device)


def errors_of(a, stored, tau):
    k = tau.shape[-1]
    return errors(
        a, torch.linalg.householder_product(stored[..., :k], tau), stored[..., :k, :].triu()
    )


def assert_within_allowance(ours, theirs):
    assert (ours.columns <= (10 * theirs.columns).clamp(min=0.1)).all(), (ours, theirs)
    assert (ours.orthogonality <= (10 * theirs.orthogonality).clamp(min=1)).all(), (ours, theirs)


def assert_accurate(a):
    """Both geqrf's reflectors, and the Q that our kernels form of them."""
    theirs = errors_of(a, *torch.geqrf(a))
    assert_within_allowance(errors_of(a, *linalg.geqrf(a)), theirs)
    assert_within_allowance(errors(a, *linalg.qr(a)), theirs)


def assert_near(ours, exact, tolerance=2e-5):
    """Beside the largest entry."""
    assert ours.shape == exact.shape
    if exact.numel():
        assert (ours.cpu() - exact.cpu()).abs().max() <= tolerance * exact.abs().max().item()
