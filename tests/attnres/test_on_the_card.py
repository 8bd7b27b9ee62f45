"""Races, streams, graphs and large offsets."""

import pytest
import torch

from rooftop.attnres import mix

from .judge import (
    assert_within_a_step,
    call,
    exact_mix,
    gradients,
    inputs,
    same_bits,
    stack_of,
    weights_of,
)

SHAPES = [(7168, 8), (7168, 0), (1000, 3), (4096, 20)]


def everything(x):
    """Dependent calls in a row, without a wait between them."""
    y = type(x)(**vars(x) | {"prefix": x.prefix.clone()})
    for _ in range(3):
        y.delta = call(y)
    return y.delta, y.prefix, *gradients(mix, [stack_of(y), *weights_of(y)], y.delta)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 2000])
@pytest.mark.parametrize(("hidden", "blocks"), SHAPES)
def test_the_same_bits_on_every_run_under_load(hidden, blocks, tokens):
    x, load = inputs(tokens, hidden, blocks, device="cuda"), torch.randn(2048, 2048, device="cuda")
    first, side = everything(x), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    for _ in range(20):
        with torch.cuda.stream(side):
            load @ load
        again = everything(x)
        assert all(map(same_bits, again, first))
        for result in again:
            result.fill_(torch.nan)  # later results take this memory
    side.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "blocks"), SHAPES)
def test_a_graph_replays_on_new_data(hidden, blocks):
    """A capture also fails if a call waits for the GPU, or leaves the current stream."""
    x, graph = inputs(64, hidden, blocks, device="cuda"), torch.cuda.CUDAGraph()
    everything(x)
    with torch.cuda.graph(graph):
        results = everything(x)
    for seed in (1, 2):
        for name, fresh in vars(inputs(64, hidden, blocks, device="cuda", seed=seed)).items():
            getattr(x, name).copy_(fresh)
        graph.replay()
        assert all(map(same_bits, results, everything(x)))


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = inputs(37_500, 7168, 8, device="cuda")
    out, stack, end = call(x, 7, 7), stack_of(x), slice(-60, None)
    assert same_bits(x.blocks[:, 7], x.prefix)
    assert_within_a_step(out[end], exact_mix(stack[[*range(7), 8], end], *weights_of(x)))
    whole = gradients(mix, [stack, *weights_of(x)], x.delta)[0]
    assert same_bits(
        whole[:, end], gradients(mix, [stack[:, end], *weights_of(x)], x.delta[end])[0]
    )
