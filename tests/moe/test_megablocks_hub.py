"""What the Hub build of MegaBlocks adds. transformers' gpt-oss is the judge of its layers."""

import types

import pytest
import torch
from torch.nn import functional
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from rooftop.moe import ClampedSwiGLU, megablocks
from rooftop.moe import layer as layer_module
from rooftop.moe.megablocks import layers

from .judge import loop

H, F, E, K = 48, 80, 5, 2


@pytest.mark.parametrize(("shape", "dim"), [([9], 0), ([1], -1), ([3, 9], -1), ([3, 9], 0)])
def test_running_totals(native_target, shape, dim):
    x = torch.randint(9, shape, dtype=torch.int32, device=native_target.device)
    totals, out = x.cumsum(dim, dtype=torch.int32), torch.empty_like(x)
    torch.testing.assert_close(megablocks.cumsum(x, dim), totals)
    torch.testing.assert_close(megablocks.cumsum(x, dim, exclusive=True), totals - x)
    assert megablocks.exclusive_cumsum(x, dim, out) is out
    assert torch.equal(out, totals - x)
    assert torch.equal(megablocks.inclusive_cumsum(x, dim, x), totals)


def test_bad_running_totals():
    x = torch.ones(4, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="dim must be from -1 to 0, not 1"):
        megablocks.cumsum(x, 1)
    with pytest.raises(RuntimeError, match=r"out must have the shape \[4\]"):
        megablocks.inclusive_cumsum(x, 0, x[None])
    with pytest.raises(RuntimeError, match=r"x must be torch\.int16 or"):
        megablocks.cumsum(x.float())


def test_the_other_operations_at_the_top_level():
    x, bins = torch.tensor([5, 2, 1, 6]), torch.tensor([2, 2, 5], dtype=torch.int32)
    assert [t.tolist() for t in megablocks.argsort(x, 2)] == [[5, 1, 2, 6], [0, 2, 1, 3]]
    assert megablocks.argsort(x << 32)[1].tolist() == [2, 1, 0, 3]
    assert megablocks.sort(x, 32, x.clone(), x.clone()).tolist() == [1, 2, 5, 6]
    assert megablocks.histogram(x, num_bins=3).tolist() == [0, 1, 1]
    assert megablocks.indices(bins.new_tensor([4, 4, 12]), 4, 3, 2).tolist() == [0, 1, 4, 5, 4, 5]
    wide = megablocks.replicate_forward(torch.tensor([[7.0, 8, 9]]), bins, torch.empty(1, 5))
    assert wide.tolist() == [[7, 7, 9, 9, 9]]
    assert megablocks.replicate_backward(wide, bins, torch.empty(1, 3)).tolist() == [[14, 0, 27]]
    a, b, sizes = torch.ones(3, 2), torch.ones(2, 2, 1), torch.tensor([1, 2])
    for module in megablocks.gg_ops, megablocks.gg_backend, megablocks.gg_ops.backend:
        assert module.gmm(a, b, sizes).tolist() == [[2]] * 3


def blocks(cls=layers.MegaBlocksMoeMLP, device="cpu"):
    """transformers' block, and ours on the same parameters."""
    sizes = {"hidden_size": H, "intermediate_size": F, "num_local_experts": E}
    config = gpt_oss.GptOssConfig(**sizes, num_experts_per_tok=K, experts_implementation="eager")
    stock, ours = gpt_oss.GptOssMLP(config), cls()
    for name, parameter in stock.named_parameters():
        torch.nn.init.normal_(parameter, std=4 if name.endswith("proj_bias") else 0.1)
    ours.router, ours.experts = stock.to(device).router, stock.experts
    return stock, ours


def with_gradients(block, x):
    y, weights = block(x)
    return [y, weights, *torch.autograd.grad(y.sin().sum(), [x, *block.parameters()])]


@pytest.mark.parametrize("tokens", [1, 11])
def test_a_gpt_oss_block_is_fused_and_drops_nothing(native_target, tokens, monkeypatch):
    monkeypatch.delattr(layer_module, "unfused_experts")
    stock, ours = blocks(device=native_target.device)
    x = torch.randn(2, tokens, H).to(native_target.device).requires_grad_()
    expected = with_gradients(stock, x)
    torch.testing.assert_close(with_gradients(ours, x), expected, rtol=1e-3, atol=2e-3)
    stock.forward = types.MethodType(layers.MegaBlocksMoeMLP.forward, stock)  # as `kernels` does
    assert torch.equal(stock(x)[0], ours(x)[0])


def test_a_block_compiles_as_one_graph():
    (_, ours), x = blocks(), torch.randn(2, 3, H)
    assert torch.equal(torch.compile(ours, fullgraph=True, backend="eager")(x)[0], ours(x)[0])


def test_a_capacity_drops_the_last_slots_of_each_expert():
    (stock, ours), x = blocks(), torch.randn(10, H)
    ours.experts.capacity_factor, ours.uniform_expert_assignment = 0.5, True
    ids, p = torch.arange(20).view(10, K) % E, stock.experts
    ids[5:] = -1
    tensors = p.gate_up_proj.mT, p.down_proj.mT, ids, stock.router(x)[1]
    options = {"activation": ClampedSwiGLU(), "interleaved": True}
    expected = loop(x, *tensors, p.gate_up_proj_bias, p.down_proj_bias, **options)
    torch.testing.assert_close(ours(x)[0], expected, rtol=1e-4, atol=1e-4)


def test_the_options_that_are_attributes_of_the_experts():
    (_, ours), x = blocks(), torch.randn(7, H, requires_grad=True)
    plain = with_gradients(ours, x)
    ours.experts.gradient_scale = 0.25
    scaled = [*plain[:-4], *(gradient / 4 for gradient in plain[-4:])]
    torch.testing.assert_close(with_gradients(ours, x), scaled)
    ours.experts.jitter_eps = 0.1
    assert not torch.equal(ours(x)[1], plain[1])
    assert torch.equal(ours.eval()(x)[1], plain[1])
    ours.experts.normalize_expert_weights = 2
    torch.testing.assert_close(ours(x)[1].square().sum(1), torch.ones(7))
    ours.experts.down_proj = torch.nn.Parameter(ours.experts.down_proj[:4])
    with pytest.raises(ValueError, match=r"chooses among 5 experts, .* holds 4"):
        ours(x)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_shared_expert(weighted):
    (stock, ours), x = blocks(layers.MegaBlocksMoeMLPWithSharedExpert), torch.randn(2, 3, H)
    y = stock(x)[0]
    torch.testing.assert_close(ours(x)[0], y, rtol=1e-4, atol=1e-4)
    made = layers.create_shared_expert_weights(H, 7, "cpu", x.dtype, torch.nn.init.normal_)
    (up, down, *_), biases = made, (torch.randn(7), torch.randn(H))
    if weighted:
        ours.set_shared_expert_weights(up, down, *biases, True, torch.tanh)
        expected = ((x @ up.T + biases[0]).tanh() @ down.T + biases[1] + K * y) / (K + 1)
    else:
        ours.set_shared_expert_weights(*made)
        expected = functional.gelu(x @ up.T) @ down.T + y
    torch.testing.assert_close(ours(x)[0], expected, rtol=1e-4, atol=1e-4)
    ours.shared_down_proj_weight = None
    with pytest.raises(ValueError, match="needs both"):
        ours(x)
