import pytest
import torch

from rooftop import linalg
from rooftop.bench.matrices import errors, matrices
from rooftop.bench.qr import PEERS, check, check_lstsq


@pytest.mark.parametrize("function", PEERS)
def test_the_benchmarks_check_can_fail(function):
    a = matrices("mixed", (6, 120, 100), 2, 0, "cpu")
    check(function, a, PEERS[function](a), "fp32")
    rounded = PEERS[function](a.half().float())
    with pytest.raises(RuntimeError, match="is wrong"):
        check(function, a, rounded, "fp32")


def test_the_check_of_lstsq_can_fail():
    a, b = torch.randn(3, 20, 5, generator=torch.Generator().manual_seed(0)).split(4, -1)
    x, _, ranks, _ = linalg.lstsq(a := a.repeat(1, 1, 2), b)
    check_lstsq(a, b, x, ranks, 4)
    longer = torch.cat([2 * x[:, :4], 0 * x[:, 4:]], 1)
    for wrong in (1.01 * x, ranks), (longer, ranks), (x, ranks - 1):
        with pytest.raises(RuntimeError, match="is wrong"):
            check_lstsq(a, b, *wrong, 4)


def test_only_the_residual_by_column_sees_small_columns_dropped():
    a = matrices("clustered", (1, 512, 512), 0, 0, "cpu")
    q, r = torch.linalg.qr(a)
    r[..., 258:] = 0
    found = errors(a, q, r)
    assert found.factor < 1
    assert found.columns > 1000
