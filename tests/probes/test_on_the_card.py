"""The instruments against known answers. How fast a card is belongs in the report, not here."""

import time as clock
from functools import partial

import pytest
import torch

from rooftop import probes
from rooftop.probes import card, limits, suite, sync, tensor
from rooftop.probes.setup import current_card

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::rooftop.probes.TimingWarning")]


def spinner(microseconds):
    kernel = current_card().kernel(card.SOURCE, "spin")
    counts = torch.zeros(2, dtype=torch.int64, device="cuda")
    return lambda: kernel.launch(1, 1, 1000 * microseconds, counts)


def assert_all_that_the_card_has_was_measured(measurements):
    gpu, lacking = current_card(), set()
    if gpu.is_portable:
        lacking |= {f"wgmma {kind}" for kind in tensor.WGMMA_KINDS}
    if gpu.capability < (9, 0) or gpu.is_forced_portable:
        lacking.add("bulk read")
    if gpu.capability < (8, 9):
        lacking.add("mma fp8")
    for m in measurements:
        assert m.value is None if m.name in lacking else m.value > 0, m


@pytest.mark.parametrize("cold", [True, False])
@pytest.mark.parametrize("graph", [True, False])
def test_a_known_spin(cold, graph):
    timing = probes.time(spinner(50), cold=cold, graph=graph)
    print(f"cold={cold}, graph={graph}: {timing.median * 1e6:.2f} us")
    assert timing.median == pytest.approx(50e-6, abs=3e-6)
    assert (timing.bound, timing.share_of_roof, timing.warnings) == (None, None, ())


def test_several_callables_take_turns():
    order, short, long = [], spinner(20), spinner(200)
    works = {"a": lambda: (order.append("a"), short()), "b": lambda: (order.append("b"), long())}
    timings = probes.time(works, samples=4)
    assert "".join(order).endswith("ab" * 4)
    assert [t.median for t in timings.values()] == pytest.approx([20e-6, 200e-6], abs=3e-6)
    assert [len(t.samples) for t in probes.time([short, long], samples=2)] == [2, 2]


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("microseconds", [50, 1000])
def test_work_on_a_side_stream_is_exposed(microseconds, joined):
    side, spin, decoy = torch.cuda.Stream(), spinner(microseconds), spinner(1)

    def hidden():
        with torch.cuda.stream(side):
            spin()
        decoy()
        if joined:  # it does not wait for our stream, so it can run before the first event
            torch.cuda.current_stream().wait_stream(side)

    try:
        timing = probes.time(hidden)
    except probes.TimingWarning as warning:
        assert "side stream" in str(warning)  # noqa: PT017
    else:
        assert joined
        assert timing.median > 0.6e-6 * microseconds


def test_the_hosts_time_is_called_that():
    spin = spinner(20)
    for work, named in (
        (lambda: (spin(), torch.cuda.synchronize()), "waits for the GPU"),
        (lambda: clock.sleep(1e-3), "launches no GPU work"),
        (lambda: (clock.sleep(1e-3), spin()), "host's pace"),
    ):
        with pytest.warns(probes.TimingWarning, match=named):
            timing = probes.time(work)
        assert timing.median < 5e-3
    assert probes.time(lambda: clock.sleep(1e-3), wall=True).median >= 1e-3


def test_counts_give_the_bound_and_cannot_be_impossible():
    roof, spin = probes.measure(["memory", "tensor", "cores"]), spinner(100)
    size, flops = 50e-6 * roof.read_bandwidth, 25e-6 * roof.bf16_flops
    for options, bound, share in (
        ({"bytes": size, "flops": flops}, "memory", 0.5),
        ({"bytes": size / 5, "flops": flops}, "compute", 0.25),
        ({"flops": 75e-6 * roof.fp32_flops, "precision": "fp32"}, "compute", 0.75),
    ):
        timing = probes.time(spin, **options)
        assert (timing.bound, timing.share_of_roof) == (bound, pytest.approx(share, rel=0.04))
    gpu = current_card()
    impossible = [{"bytes": max(4 * size, 3 * size + gpu.l2_bytes)}]
    if limits.operation_rate(gpu, "bf16"):  # not known for every card
        impossible.append({"flops": 8 * flops})
    for options in impossible:
        with pytest.warns(probes.TimingWarning, match="impossible"):
            probes.time(spin, **options)


def test_cold_means_cold():
    data = torch.randn(current_card().l2_bytes // 16, device="cuda")
    cold, warm = (probes.time(data.sum, cold=cold).median for cold in (True, False))
    assert cold > warm


def test_the_whole_roof_is_physically_possible_and_is_cached(tmp_path, monkeypatch):
    state = torch.cuda.get_rng_state()
    roof = probes.measure()
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert_all_that_the_card_has_was_measured(roof.measurements())
    assert all((m.share_of_limit or 0) <= 1.01 for m in roof.measurements())
    assert roof.card["name"] == current_card().name
    assert roof.shared_latency < roof.l2_latency < roof.dram_latency
    conflicts = [round(m.value) for m in roof.series("bank conflicts")]
    assert conflicts == [min(stride & -stride, 32) for stride in range(1, 65)]
    assert all(m.value == m.limit for m in roof.series("occupancy"))
    roof.save(tmp_path / "roof.json")
    monkeypatch.setattr(suite, "_run", None)
    assert probes.measure() == probes.Roof.load(tmp_path / "roof.json") == roof


def test_sweeps_at_uneven_sizes():
    gpu = current_card()
    resident = gpu.kernel(sync.SOURCE, "barriers").resident_blocks(32 + sync.STREAMING_THREADS)
    results = [
        *(probes.bandwidth(k, size=4004, width=4, threads=96, blocks=2) for k in ("copy", "triad")),
        probes.footprint_bandwidth(3 * 16 * 96, threads=96, blocks=5),
        probes.gather_bandwidth(warps=3, width=128, size=128 * 37, blocks=2),
        probes.bulk_bandwidth(size=48 * 7, width=48, depth=5, blocks=2),
        probes.global_latency(24 * 5, stride=24),
        probes.shared_latency(12),
        probes.shared_bandwidth(width=8, stride=5, blocks=1, threads=32),
        probes.fma_rate("fp64", chains=3, blocks=1, threads=64),
        probes.mma_rate("tf32", chains=3, blocks=1, threads=32),
        probes.wgmma_rate("int8", blocks=3, threads=128),
        *(
            probes.atomic_rate(k, slots=5, stride=3, blocks=2, threads=64)
            for k in ("global", "shared")
        ),
        probes.grid_barrier(resident * gpu.multiprocessors, loaded=True),
    ]
    assert_all_that_the_card_has_was_measured(results)
    starts, ends = probes.block_stamps(blocks=7, microseconds=30)
    assert (ends - starts).tolist() == pytest.approx([30e-6] * 7, abs=2e-6)


def test_shared_memory_limits_the_resident_blocks():
    most = current_card().shared_bytes
    for probe in (
        partial(probes.fma_rate, chains=1, threads=32),
        partial(probes.gather_bandwidth, warps=1),
    ):
        one, many = probe(shared=most), probe(shared=most // 9)
        assert (one.parameters["resident"], many.parameters["resident"] >= 8) == (1, True)
        assert many.value > 2 * one.value


def test_the_callers_own_data():
    gpu, nodes = current_card(), torch.arange(37)
    results = [
        probes.global_latency(37 * 24, stride=24, successors=(nodes + 5) % 37),
        probes.shared_latency(37 * 4, successors=nodes.roll(1).int().cuda()),
        probes.gather_bandwidth(warps=3, width=64, size=64 * 37, indices=nodes.repeat(99_999)),
        *(probes.footprint_bandwidth(7 * 16 * 96, kind=k, threads=96) for k in ("write", "triad")),
        *(probes.atomic_rate(k, dtype="fp32", slots=5, stride=3) for k in ("global", "shared")),
    ]
    assert_all_that_the_card_has_was_measured(results)
    a = torch.arange(256.0, device=gpu.device).view(16, 16)
    assert probes.mma_tile_error(a=a, b=a.triu()).value == 0
    a, b = torch.zeros(2, 16, 16)
    a[0, :3], b[:3, 5] = torch.tensor([2.0**40, 1, -(2.0**40)]), 1
    assert probes.mma_tile_error(a=a, b=b).value == 1
