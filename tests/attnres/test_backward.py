"""`mix` and its gradients against float64 autograd."""

import pytest
import torch
from torch.nn.functional import rms_norm

from rooftop.attnres import mix, plan

from ..emulator import SLOW_KERNELS
from ..marks import slow
from .judge import (
    BF16,
    F16,
    F32,
    assert_within_a_step,
    check_gradients,
    everywhere,
    exact_mix,
    floor_of_sources,
    gradients,
    inputs,
    on_devices,
    on_kernels,
    padded,
    rms,
    same_bits,
    shifted,
    stack_of,
    weights_of,
)

HIDDEN = 1000


@everywhere
@pytest.mark.parametrize(
    ("hidden", "sources", "dtype", "weight_dtype"),
    [
        slow(7168, 9, BF16, BF16),
        (77, 33, F16, F16),
        slow(512, 3, BF16, F32),
        slow(16384, 65, F32, F32),
    ],
    ids=str,
)
def test_sizes_and_dtypes(device, hidden, sources, dtype, weight_dtype):
    """In some of these a block takes several tokens."""
    tokens = (
        2**24 // (hidden * sources) + 7 if device == "cuda" else {77: 100, 16384: 5}.get(hidden, 9)
    )
    x = inputs(tokens, hidden, sources - 1, dtype, device, weight_dtype)
    check_gradients(stack_of(x), weights_of(x), x.delta, eps=0.25, output_norm_eps=0.5)
    check_gradients(stack_of(x), weights_of(x)[:2], x.delta)


@on_kernels
def test_a_card_whose_shared_memory_cannot_hold_the_sums(device, monkeypatch):
    x = inputs(70 if device == "cpu" else 3000, HIDDEN, 3, device=device)
    backward = plan.backward
    monkeypatch.setattr(
        plan, "backward", lambda problem, normed, _: backward(problem, normed, 4096)
    )
    check_gradients(stack_of(x), weights_of(x), x.delta)


@pytest.mark.parametrize("where", ["reference", *SLOW_KERNELS])
def test_one_source_gives_the_query_no_gradient(device):
    x = inputs(5, 101, 0, F32, device)
    assert same_bits(mix([x.prefix], *weights_of(x)[:2]), x.prefix)
    for weights in weights_of(x), weights_of(x)[:2]:
        _, d_query, d_norm_weight, *_ = check_gradients(stack_of(x), weights, x.delta)
        assert not d_query.any()
        assert not d_norm_weight.any()


@everywhere
def test_zero_sources_and_a_zero_query(device):
    x = inputs(3, HIDDEN, 3, device=device)
    x.prefix[0], x.blocks[0], x.blocks[1, 1] = 0, 0, 0
    check_gradients(stack_of(x), weights_of(x), x.delta)
    x.qk_weight[:] = 0
    assert check_gradients(stack_of(x), weights_of(x), x.delta)[1].any()


@pytest.mark.parametrize("where", ["reference", *SLOW_KERNELS])
def test_a_zero_source_is_as_accurate_as_under_float32_autograd(device):
    """It also shows that the judge's allowance for this case is needed, and not much too wide."""

    def autograd_mix(stack, query, norm_weight, gain):
        scores = (rms_norm(stack, [HIDDEN], norm_weight, 1e-5) * query).sum(-1, keepdim=True)
        return rms_norm((scores.softmax(0) * stack).sum(0), [HIDDEN], gain, 1e-5)

    x = inputs(200, HIDDEN, 3, F32, device)
    x.blocks[:, 1] = 0
    tensors = stack_of(x), *weights_of(x)
    exact = gradients(exact_mix, [t.double() for t in tensors], x.delta.double())[0]
    floor = floor_of_sources(exact, tensors, x.delta)
    ours, theirs = (
        ((gradients(function, tensors, x.delta)[0] - exact).abs() / floor)[1].flatten()
        for function in (mix, autograd_mix)
    )
    assert ours.max() <= 1
    assert theirs.max() > 0.1
    assert rms(ours) < 2 * rms(theirs)


@everywhere
def test_a_source_with_all_the_weight_takes_all_the_gradient(device):
    x = inputs(3, HIDDEN, 3, device=device)
    x.qk_weight[0], x.prefix[:, 0], x.blocks[:, :, 0] = 45, 32, -32  # scores near 1000 and -1000
    d_stack, *d_weights = gradients(mix, [stack_of(x), *weights_of(x)[:2]], x.delta)
    assert torch.equal(d_stack[3], x.delta)
    assert not any(gradient.any() for gradient in (d_stack[:3], *d_weights))


LAYOUTS = {
    "views of one leaf": list,
    "a tuple": tuple,
    "token-major": lambda s: s.transpose(0, 1).contiguous().transpose(0, 1),
    "strided columns": lambda s: s.mT.contiguous().mT,
    "leading axes that do not merge": lambda s: s.transpose(1, 2).contiguous().transpose(1, 2),
    "a source with strided columns": lambda s: [s[0].mT.contiguous().mT, *s[1:]],
    "unaligned": lambda s: [*s[:3], padded(s[3], 7)[0]],
}


@everywhere
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_gradients_of_a_stack(device, where, layout):
    x = inputs(6, HIDDEN, 3, device=device)
    tensors, d_out = [stack_of(x).view(4, 2, 3, -1), *weights_of(x)], x.delta.view(2, 3, -1)
    expected = check_gradients(tensors[0], tensors[1:], d_out)
    found = gradients(lambda s, *weights: mix(LAYOUTS[layout](s), *weights), tensors, d_out)
    for ours, theirs in zip(found, expected, strict=True):
        assert_within_a_step(ours, theirs.double())
        assert where == "reference" or same_bits(ours, theirs)


@everywhere
def test_a_repeated_source_and_a_broadcast_gradient(device):
    x = inputs(3, HIDDEN, 2, device=device)

    def loss(function):
        return lambda a, *w: function(torch.stack([*x.blocks.unbind(1), a, a]), *w).sum()

    def ours(a, *weights):
        return mix([*x.blocks.unbind(1), a, a], *weights).sum()

    tensors = x.prefix, *weights_of(x)
    exact = gradients(loss(exact_mix), [t.double() for t in tensors], None)
    assert_within_a_step(gradients(ours, tensors, None)[0], exact[0], 1e-5 * exact[0].abs().max())


@on_devices
def test_no_tokens_give_zero_gradients(device):
    x = inputs(0, HIDDEN, 3, device=device)
    d_stack, *d_weights = gradients(mix, [stack_of(x), *weights_of(x)], x.delta)
    assert d_stack.shape == (4, 0, HIDDEN)
    assert torch.equal(torch.stack(d_weights), x.prefix.new_zeros(3, HIDDEN))


def test_only_the_inputs_are_saved():
    x = inputs(3, 16, 3)
    sources, saved = [s.clone().requires_grad_() for s in stack_of(x)], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        mix(sources, *weights_of(x))
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in (*sources, *weights_of(x))}


def test_a_second_derivative_is_refused():
    x = inputs(3, 16, 3, F32)
    stack = stack_of(x).requires_grad_()
    (first,) = torch.autograd.grad(mix(stack, *weights_of(x)), stack, x.delta, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (first.sum() + stack.sum()).backward()


@everywhere
def test_strided_weights_give_the_same_bits(device):
    x = inputs(3, HIDDEN, 3, device=device)
    strided = [weight.repeat_interleave(2)[::2] for weight in weights_of(x)]
    found, expected = (check_gradients(stack_of(x), w, x.delta) for w in (strided, weights_of(x)))
    assert all(map(same_bits, found, expected))
    assert same_bits(mix(stack_of(x), *strided), mix(stack_of(x), *weights_of(x)))


@everywhere
def test_a_known_layout_at_an_odd_address(device):
    x = inputs(3, HIDDEN, 3, device=device)
    expected = check_gradients(stack_of(x), weights_of(x), x.delta)
    for stack, d_out in (shifted(stack_of(x)), x.delta), (stack_of(x), shifted(x.delta)):
        assert all(map(same_bits, check_gradients(stack, weights_of(x), d_out), expected))
