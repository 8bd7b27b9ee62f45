"""Streams, graphs, repeats and memory."""

import pytest
import torch

from rooftop import linalg
from rooftop.bench.matrices import errors

from .judge import DTYPES, assert_near, normal

pytestmark = pytest.mark.gpu
SHAPES = [(50, 16, 8), (40, 177, 177), (120, 1100, 130), (1, 2048, 2048), (1, 200_000, 20)]


def everything(a):
    stored, tau = linalg.geqrf(a)
    deficient = a[..., :300].index_fill(-1, torch.arange(1, 3, device="cuda"), 1)
    solved = *linalg.lstsq(a, a[..., :2], driver="gels"), *linalg.lstsq(deficient, a[..., :2])
    return stored, tau, *linalg.qr(a), linalg.ormqr(stored, tau, a), *solved


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_same_bits_on_every_run_under_load_and_in_spoilt_memory(shape, dtype):
    a, load = normal(*shape, device="cuda", dtype=dtype), torch.randn(2048, 2048, device="cuda")
    first, side = everything(a), torch.cuda.Stream()
    for _ in range(20):
        torch.cuda.empty_cache()
        for size in (1 << 10, 1 << 18, 1 << 26):
            torch.full([size], torch.nan, device="cuda")
        with torch.cuda.stream(side):
            load @ load
        assert all(map(torch.equal, everything(a), first))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_graph_replays_on_new_data(shape, dtype):
    """A capture also fails if a call waits for the GPU, or leaves the current stream."""
    a, graph = normal(*shape, device="cuda", dtype=dtype), torch.cuda.CUDAGraph()
    everything(a)
    with torch.cuda.graph(graph):
        results = everything(a)
    for seed in (1, 2):
        a.copy_(normal(*shape, device="cuda", seed=seed))
        graph.replay()
        assert all(map(torch.equal, results, everything(a)))


@pytest.mark.parametrize(
    "shape",
    [
        (640, 512, 512),
        (20_000, 65, 65),
        (1, 65, 1_000_000),
        (1, 4096, 4096),
        (640, 513, 513),
        (10**7, 4, 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [linalg.geqrf, linalg.qr])
def test_memory(function, shape):
    a = torch.randn(shape, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    results = function(a)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in results)
    assert extra <= a.nbytes + 64e6


@pytest.mark.large
@pytest.mark.parametrize("side", [8, 96])
def test_more_than_2_to_the_31_entries(side):
    a = torch.randn(2**31 // side**2 + 9, side, side, device="cuda")
    q, r = linalg.qr(a)
    for part in slice(0, 4), slice(-4, None):
        assert_near(q[part] @ r[part], a[part])
        assert errors(a[part], q[part], r[part]).orthogonality.max() < 5
