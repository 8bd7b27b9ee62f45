import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rooftop.moe import plan, steps
from rooftop.moe.routing import SKIPPED, STRAY, Routing

from ..cards import H100
from .conftest import gpu_of
from .judge import poisoned


def check_routing(target, tokens, top_k, experts):
    ids = torch.randint(-1, experts + 1, (tokens, top_k))
    if target.name != "reference":  # which raises for strays
        ids = torch.randint(-2, experts + 2, (tokens, top_k))
        ids[-1:, 0] = 2**32  # is 0 if cut to 32 bits
    ids = ids.to(target.device)
    with poisoned():
        routing = Routing(*steps.route(ids, experts))
    keys = [e if 0 <= e < experts else experts for e in ids.flatten().tolist()]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    counts = [0] * (experts + 1)
    positions = [SKIPPED if e in (-1, experts) else STRAY for e in ids.flatten().tolist()]
    for row, slot in enumerate(order):
        counts[keys[slot]] += 1
        if keys[slot] < experts:
            positions[slot] = row
    assert routing.order.tolist() == order
    assert routing.tokens.tolist() == [slot // ids.shape[1] for slot in order]
    assert routing.positions.flatten().tolist() == positions
    assert routing.counts.tolist() == counts[:-1]
    assert routing.offsets.tolist() == [0, *routing.counts.cumsum(0).tolist()]


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(0, 2, 3), (1, 8, 64), (5, 1, 1), (90, 3, 7), (367, 3, 255)]
)
def test_routing(target, tokens, top_k, experts):
    check_routing(target, tokens, top_k, experts)


@pytest.mark.parametrize(
    ("tokens", "experts"),
    [(128, 64), (129, 64), (16384, 128), (70001, 1), (3000, 256), (3, 1024), (3000, 1024)],
)
def test_routing_at_its_limits(native_target, tokens, experts):
    check_routing(native_target, tokens, 8, experts)


def test_the_radix_sort_of_many_experts_marks_strays_too(target, monkeypatch):
    if target.name == "reference":
        pytest.skip("it has no radix sort")
    monkeypatch.setattr("rooftop.moe.kernels.sorting.SHORT", 0)
    check_routing(target, 20, 2, 1024)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=9), st.sampled_from([16, 64, 128]))
def test_the_grid_has_a_tile_for_every_row(sizes, height):
    needed = sum(-(-size // height) for size in sizes)
    assert needed <= plan.most_row_tiles(sum(sizes), len(sizes), height) <= needed + len(sizes)


@pytest.mark.parametrize("tokens", [1, 2, 8, 64])
@pytest.mark.parametrize(("experts", "top_k", "columns"), [(64, 8, 2048), (8, 2, 4096)])
def test_few_tokens_still_occupy_nearly_every_multiprocessor(tokens, experts, top_k, columns):
    tiles = plan.plan(plan.Shape("forward", tokens * top_k, experts, columns, True), gpu_of(H100))
    assert min(tokens * top_k, experts) * columns // tiles.n >= 0.9 * H100.multiprocessors
