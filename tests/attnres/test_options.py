"""What `mix` shares with flash-linear-attention: scale, the softmax, and a model's own tensors."""

import pytest
import torch

from rooftop.attnres import mix

from ..marks import slow
from .judge import (
    BF16,
    F16,
    F32,
    assert_within_a_step,
    check_gradients,
    everywhere,
    exact_mix,
    exact_softmax,
    gradients,
    inputs,
    on_devices,
    same_bits,
    stack_of,
    weights_of,
)

HIDDEN = 1000


@everywhere
@pytest.mark.parametrize(("hidden", "blocks", "dtype"), [(HIDDEN, 3, BF16), (77, 32, F16)], ids=str)
def test_a_scale_and_its_gradients(device, hidden, blocks, dtype):
    x = inputs(5, hidden, blocks, dtype, device)
    stack, weights = stack_of(x), weights_of(x)
    for scale in 0.3, -1.7:
        exact = exact_mix(stack, *weights, scale=scale)
        assert_within_a_step(mix(stack, *weights, scale=scale), exact)
        check_gradients(stack, weights, x.delta, scale=scale)


@everywhere
@pytest.mark.parametrize(
    ("tokens", "hidden", "blocks", "dtype"),
    [(6, 77, 32, F16), (2, 7168, 8, BF16), slow(6, HIDDEN, 3, BF16), slow(6, 8, 0, F32)],
    ids=["several groups", "a cluster", "one group", "one source"],
)
def test_the_softmax_comes_oldest_first_and_changes_no_bit(device, tokens, hidden, blocks, dtype):
    x = inputs(tokens, hidden, blocks, dtype, device)
    stack, weights = stack_of(x).unflatten(1, (2, -1)), weights_of(x)
    exact = exact_softmax(stack, *weights[:2], scale=0.7)
    for sources in stack, list(stack):
        out, softmax = mix(sources, *weights, scale=0.7, return_weights=True)
        assert same_bits(out, mix(sources, *weights, scale=0.7))
        torch.testing.assert_close(softmax, exact.float(), rtol=2e-5, atol=0)


@on_devices
def test_the_softmax_is_detached_and_a_query_may_be_a_row(device):
    def with_softmax(stack, query, *weights):
        out, softmax = mix(stack, query, *weights, return_weights=True)
        assert not softmax.requires_grad
        return out

    x = inputs(3, HIDDEN, 3, device=device)
    stack, (query, *weights) = stack_of(x), weights_of(x)
    expected = list(gradients(mix, [stack, query, *weights], x.delta))
    expected[1] = expected[1][None]
    assert all(
        map(same_bits, gradients(with_softmax, [stack, query[None], *weights], x.delta), expected)
    )
    assert mix(stack[:, :0], query, *weights, return_weights=True)[1].shape == (4, 0)


@on_devices
@pytest.mark.parametrize(
    ("dtypes", "result"),
    [
        ((F32, BF16, F32, F32, F32), F32),
        ((BF16, F16, BF16, BF16, BF16), F32),
        ((BF16, BF16, F32, BF16, F16), BF16),
    ],
    ids=["float32 embeddings", "two halves", "mixed weights"],
)
def test_autocast_widens_what_disagrees_and_rounds_nothing(device, dtypes, result):
    def ours(first, second, *weights):
        with torch.autocast(device, BF16):
            return mix([first, second], *weights)

    def widened(first, second, *weights):
        return mix([first.to(result), second.to(result)], *(w.float() for w in weights))

    x = inputs(3, 64, 1, F32, device)
    tensors = [t.to(d) for t, d in zip([*stack_of(x), *weights_of(x)], dtypes, strict=True)]
    out, stack = ours(*tensors), torch.stack([t.double() for t in tensors[:2]])
    assert out.dtype == result
    assert_within_a_step(out, exact_mix(stack, *tensors[2:]))
    found, expected = (gradients(f, tensors, x.delta.to(result)) for f in (ours, widened))
    assert all(map(same_bits, found, expected))
    with pytest.raises(ValueError, match=r"must be torch\."):
        mix(tensors[:2], *tensors[2:])
    with pytest.raises(ValueError, match=r"^sources\[1\] .* not torch\.float64"):
        ours(tensors[0], tensors[1].double(), *tensors[2:])
