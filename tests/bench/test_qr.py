import pytest
import torch

from rooftop.bench.matrices import errors, matrices
from rooftop.bench.qr import PEERS, check


@pytest.mark.parametrize("function", PEERS)
def test_the_benchmarks_check_can_fail(function):
    a = matrices("mixed", (6, 120, 100), 2, 0, "cpu")
    check(function, a, PEERS[function](a), "fp32")
    rounded = PEERS[function](a.half().float())
    with pytest.raises(RuntimeError, match="is wrong"):
        check(function, a, rounded, "fp32")


def test_only_the_residual_by_column_sees_small_columns_dropped():
    a = matrices("clustered", (1, 512, 512), 0, 0, "cpu")
    q, r = torch.linalg.qr(a)
    r[..., 258:] = 0
    found = errors(a, q, r)
    assert found.factor < 1
    assert found.columns > 1000
