"""What would read out of bounds or wait for ever is refused before any launch."""

from types import SimpleNamespace

import pytest
import torch

from rooftop import probes
from rooftop.probes import latency, setup
from rooftop.probes.latency import ring

LACKING = [
    lambda: probes.wgmma_rate("bf16"),
    lambda: probes.mma_rate("fp8"),
    lambda: probes.bulk_bandwidth(),
]


@pytest.fixture(autouse=True)
def an_a100_that_cannot_launch(monkeypatch):
    card = SimpleNamespace(
        name="a test card",
        device="cpu",
        capability=(8, 0),
        is_portable=True,
        multiprocessors=108,
        shared_bytes=163 << 10,
        l2_bytes=40 << 20,
        free_bytes=lambda: 8 << 30,
        kernel=lambda *_: SimpleNamespace(
            resident_blocks=lambda threads, shared=0: min(32, 2048 // threads)
        ),
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(setup, "shared_card", lambda index: card)


@pytest.mark.parametrize(
    ("probe", "arguments", "named"),
    [
        (probes.bandwidth, {"kind": "scale"}, "kind must be one of 'read'"),
        (probes.bandwidth, {"width": 12}, "width must be one of 4, 8, 16"),
        (probes.bandwidth, {"size": 1000}, "size must be a multiple of 16"),
        (probes.bandwidth, {"size": 0}, "size must be at least 16"),
        (probes.bandwidth, {"kind": "triad", "size": 3 << 30}, "needs 3 times that"),
        (probes.bandwidth, {"threads": 2048}, "threads must be from 32 to 1024"),
        (probes.bandwidth, {"threads": 100}, "threads must be a multiple of 32"),
        (probes.bandwidth, {"blocks": 0}, "blocks must be"),
        (probes.footprint_bandwidth, {"size": 4096}, "size must be at least 16384"),
        (probes.footprint_bandwidth, {"size": 16384, "kind": "copy"}, "kind must be one of"),
        (probes.footprint_bandwidth, {"size": 16384, "kind": "triad"}, "at least 49152"),
        (probes.gather_bandwidth, {"size": 64, "indices": torch.tensor([2])}, "from 0 to 1, not 2"),
        (probes.gather_bandwidth, {"indices": torch.tensor([4, -1])}, "each of indices"),
        (probes.gather_bandwidth, {"indices": torch.ones(0).int()}, "not empty"),
        (probes.gather_bandwidth, {"shared": 1 << 20}, "shared must be"),
        (probes.fma_rate, {"shared": -1}, "shared must be"),
        (probes.global_latency, {"size": 512, "successors": torch.tensor([1, 0])}, "the 4 nodes"),
        (probes.shared_latency, {"size": 8, "successors": torch.tensor([1, 2])}, "each of succ"),
        (probes.shared_latency, {"size": 8, "successors": torch.tensor([1, 1])}, "one cycle"),
        (probes.shared_latency, {"size": 8, "successors": torch.tensor([0, 1])}, "one cycle"),
        (probes.mma_tile_error, {"b": torch.ones(16, 8)}, "b must be a tensor of 16 x 16"),
        (probes.atomic_rate, {"dtype": "fp16"}, "dtype must be"),
        (probes.gather_bandwidth, {"warps": 33}, "warps must be"),
        (probes.bulk_bandwidth, {"depth": 11}, r"depth \* \(width \+ 8\) must be"),
        (probes.bulk_bandwidth, {"width": 24}, "width must be a multiple of 16"),
        (probes.host_bandwidth, {"size": 5 << 30}, "size must be"),
        (probes.global_latency, {"size": 4096, "stride": 12}, "stride must be a multiple of 8"),
        (probes.global_latency, {"size": 64}, "size must be at least 128"),
        (probes.global_latency, {"size": 1 << 40}, "does not fit"),
        (probes.shared_latency, {"size": 1 << 20}, "size must be"),
        (probes.bank_conflicts, {"stride": 0}, "stride must be"),
        (probes.bank_conflicts, {"stride": 2000}, "stride must be from 1 to 1288"),
        (probes.shared_bandwidth, {"stride": 400}, "stride must be from 1 to 322"),
        (probes.fma_rate, {"chains": 0}, "chains must be"),
        (probes.fma_rate, {"kind": "fp16"}, "kind must be"),
        (probes.mma_rate, {"threads": 1024}, "threads must be"),
        (probes.wgmma_rate, {"threads": 160}, "threads must be a multiple of 128"),
        (probes.mma_from_memory, {"size": 100}, "size must be"),
        (probes.cublas_rate, {"size": 10**6}, "does not fit"),
        (probes.atomic_rate, {"kind": "shared", "slots": 1024, "stride": 64}, r"slots \* stride"),
        (probes.atomic_rate, {"slots": 0}, "slots must be"),
        (probes.grid_barrier, {"blocks": 3457}, "only 3456 can be resident"),
        (probes.grid_barrier, {"blocks": 217, "loaded": True}, "only 216 can be resident"),
        (probes.occupancy, {"shared": 1 << 20}, "shared must be"),
        (probes.block_stamps, {"microseconds": 10**9}, "microseconds must be"),
        (probes.measure, {"groups": ["memory", "cache"]}, "group must be .* not 'cache'"),
        (probes.measure, {"device": "cpu"}, "device must be a GPU"),
        (probes.time, {"fn": print, "bytes": -1}, "bytes must be"),
        (probes.time, {"fn": print, "precision": "fp4"}, "precision must be"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_refusal(probe, arguments, named):
    with pytest.raises(ValueError, match=named):
        probe(**arguments)


@pytest.mark.parametrize("probe", LACKING)
def test_what_the_card_lacks_is_unsupported_and_not_zero(probe):
    assert probe().value is None


def test_default_sizes_shrink_to_the_free_memory():
    assert (
        setup.memory_size(setup.current_card(), None, 4 << 30, 16, arrays=3)
        == (4 << 30) // 3 // 16 * 16
    )


@pytest.mark.parametrize("nodes", [1, 2, 97])
def test_a_ring_is_one_cycle(nodes):
    following = ring(torch.randperm(nodes, generator=torch.Generator().manual_seed(0))).tolist()
    visited = [0]
    while following[visited[-1]] != 0:
        visited.append(following[visited[-1]])
    assert sorted(visited) == list(range(nodes))


def test_the_callers_ring_is_the_one_that_is_chased():
    successors = (torch.arange(10) + 3) % 10
    assert torch.equal(ring(latency._order(setup.current_card(), 10, successors)), successors)
