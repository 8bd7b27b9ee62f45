import types
from functools import partial

import pytest
import torch

from rooftop.moe import layer as layer_module
from rooftop.moe import megablocks
from rooftop.moe.megablocks import Arguments, MoE, dMoE, ops
from rooftop.moe.megablocks.layers import (
    arguments,
    common,
    dmlp_registry,
    glu,
    mlp,
    moe,
    mpu,
    router,
)

from .judge import assert_strays_are_loud, doubled, loop

H, F, E, K = 48, 80, 5, 2


def settings(**changes):
    initialise = partial(torch.nn.init.normal_, std=0.2)
    sizes = {"hidden_size": H, "ffn_hidden_size": F, "moe_num_experts": E, "moe_top_k": K}
    methods = {"init_method": initialise, "output_layer_init_method": initialise}
    return Arguments(**sizes | methods | {"fp16": False, "bias": False, "device": "cpu"} | changes)


@pytest.fixture(autouse=True)
def cleared():
    yield
    moe.clear_load_balancing_loss()
    router.clear_router_zloss()


def expected_from(state, x, capacity=None):
    """The layer, from its checkpoint alone."""
    x = x.flatten(0, -2)
    weights, ids = (x @ state["router.layer.weight"].T).softmax(1).topk(K)
    if capacity:
        chosen = ids.view(-1, 1) == torch.arange(E, device=x.device)
        ids = ids.where(chosen.cumsum(0)[chosen].view(ids.shape) <= capacity, -1)
    w1, v1, w2 = (state.get(f"experts.mlp.{name}") for name in ("w1", "v1", "w2"))
    up = w1.mT if w1.dim() == 3 else w1.view(E, F, H)
    up = up if v1 is None else torch.cat([up, v1.view(E, F, H)], 1)
    options = {"activation": "gelu_tanh", "gated": v1 is not None}
    return loop(x, up, w2.view(E, F, H).mT, ids, weights, **options)


@pytest.mark.parametrize(
    ("cls", "changes", "capacity"),
    [
        (dMoE, {}, None),
        (dMoE, {"mlp_type": "glu", "mlp_impl": "sparse"}, None),
        (MoE, {}, 8),
        (MoE, {"moe_capacity_factor": 0}, None),
        (MoE, {"moe_capacity_factor": 2**32}, None),
    ],
)
def test_layers_are_fused_and_right(native_target, monkeypatch, cls, changes, capacity):
    monkeypatch.delattr(layer_module, "unfused_experts")
    layer = cls(settings(**changes, device=native_target.device))
    x = torch.randn(7, 3, H, device=native_target.device, requires_grad=True)
    state = dict(layer.named_parameters())
    found = [
        [y, *torch.autograd.grad(y.sin().sum(), [x, *state.values()])]
        for y in (layer(x), expected_from(state, x, capacity).view(x.shape))
    ]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_state_dicts():
    def shapes(cls, **changes):
        return {k: list(v.shape) for k, v in cls(settings(**changes)).state_dict().items()}

    assert shapes(MoE, bias=True) == {
        "router.layer.weight": [E, H],
        "experts.bias": [H],
        "experts.mlp.w1": [E, H, F],
        "experts.mlp.w2": [E, F, H],
    }
    assert shapes(dMoE, mlp_type="glu", shared_expert=True, shared_expert_hidden_size=7) == {
        "router.layer.weight": [E, H],
        **{f"experts.mlp.{name}": [E * F, H] for name in ("w1", "w2", "v1")},
        **{f"shared_expert.{name}_proj.weight": [7, H] for name in ("up", "gate")},
        "shared_expert.down_proj.weight": [H, 7],
    }


def test_defaults_dtypes_and_initialisers():
    args = arguments.from_megatron(types.SimpleNamespace(ffn_hidden_size=8, bf16=True, other=1))
    assert (args.shared_expert_hidden_size, args.hidden_size) == (8, 1024)
    assert {p.dtype for p in dMoE(args).parameters()} == {torch.float16}
    seen = []
    layer = dMoE(settings(bf16=True, output_layer_init_method=lambda w: seen.append(w.fill_(3))))
    assert [(w.shape, w.dtype) for w in seen] == [((E, F, H), torch.bfloat16)]
    assert (layer.experts.mlp.w2 == 3).all()
    assert layer.experts.mlp.w1.expert_model_parallel is False


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mlp_type", "swiglu"),
        ("moe_top_k", 6),
        ("hidden_size", 0),
        ("ffn_hidden_size", -8),
        ("moe_capacity_factor", -1),
        ("moe_capacity_factor", None),
        ("moe_loss_weight", torch.nan),
        ("moe_jitter_eps", -0.1),
        ("activation_fn", "gelu"),
    ],
)
def test_a_bad_field_is_named_even_if_set_later(name, value):
    args = settings()
    setattr(args, name, value)
    with pytest.raises((ValueError, TypeError), match=f"{name} must be"):
        MoE(args)


@pytest.mark.parametrize("cls", [dMoE, MoE])
def test_no_tokens_give_losses_of_zero_and_a_wrong_width_is_named(cls):
    args = settings(moe_zloss_weight=1)
    assert cls(args)(torch.zeros(0, 2, H)).shape == (0, 2, H)
    assert moe.batched_load_balancing_loss(args) == router.batched_router_zloss(args) == 0
    with pytest.raises(ValueError, match="x must end in hidden_size=48"):
        cls(args)(torch.zeros(2, F))


@pytest.mark.parametrize("change", ["hook", "subclass", "wrapper"])
@pytest.mark.parametrize(("cls", "factor"), [(dMoE, None), (MoE, 1), (MoE, 0)])
def test_a_changed_mlp_is_called(cls, factor, change):
    layer = cls(settings(mlp_type="glu", moe_capacity_factor=factor))
    x, mlp = torch.randn(7, 3, H, requires_grad=True), layer.experts.mlp
    leaves, expected = [x, *layer.parameters()], 2 * layer(x)

    def doubled(*inputs, forward=mlp.forward):
        return 2 * forward(*inputs)

    if change == "hook":
        mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    elif change == "subclass":
        mlp.__class__ = type("Doubled", (type(mlp),), {"forward": staticmethod(doubled)})
    else:
        mlp.forward = doubled
    found = [[y, *torch.autograd.grad(y.sin().sum(), leaves)] for y in (layer(x), expected)]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


LAYERS = pytest.mark.parametrize(("cls", "factor"), [(dMoE, None), (MoE, 1), (MoE, 0)])


def with_gradients(layer, x):
    y = layer(x)
    return [y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])]


@pytest.mark.parametrize("where", ["subclass", "instance", "class"])
@pytest.mark.parametrize("name", ["forward_fn", "forward_once", "permute_and_compute"])
@LAYERS
def test_an_overridden_method_is_called(cls, factor, name, where, monkeypatch):
    layer, x = cls(settings(moe_capacity_factor=factor)), torch.randn(7, 3, H, requires_grad=True)
    with layer.experts.register_forward_hook(lambda module, inputs, output: 2 * output):
        expected = with_gradients(layer, x)
    base = type(layer.experts)
    if where == "subclass":
        layer.experts.__class__ = type("Doubled", (base,), {name: doubled(getattr(base, name))})
    else:
        owner = base if where == "class" else layer.experts
        monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    torch.testing.assert_close(with_gradients(layer, x), expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(*moe.get_load_balancing_loss())


class ByHand(megablocks.ParallelDroplessMLP):
    """As a user of MegaBlocks would write it."""

    def forward_once(self, x, expert_weights, top_experts):
        indices, bin_ids, bins, counts = self.indices_and_bins(top_experts.flatten())
        rows = self.mlp(ops.gather(x.view(-1, H), indices, bin_ids, bins, self.top_k), counts)
        y = ops.scatter(rows, indices, bin_ids, expert_weights.flatten(), bins, self.top_k)
        return y, counts + 100


def test_a_forward_once_of_the_operations_gives_the_layer_and_its_own_counts(native_target):
    layer = dMoE(settings(device=native_target.device))
    x = torch.randn(7, 3, H, device=native_target.device, requires_grad=True)
    expected = with_gradients(layer, x)
    layer.experts.__class__ = ByHand
    torch.testing.assert_close(with_gradients(layer, x), expected, rtol=1e-3, atol=1e-3)
    (stock, _), (own, _) = moe.get_load_balancing_loss()
    assert torch.equal(own, stock + 100)


def test_an_overridden_capacity_and_sort_are_called():
    layer, x = MoE(settings()), torch.randn(7, 3, H)
    layer.experts.expert_capacity = lambda tokens: tokens // 7
    torch.testing.assert_close(layer(x), expected_from(layer.state_dict(), x, 3).view(x.shape))
    _, weights, ids = layer.router(x)
    expected = layer.experts(x, None, weights, E - 1 - ids)
    layer.experts.indices_and_bins = lambda ids, sort=layer.experts.indices_and_bins: sort(4 - ids)
    torch.testing.assert_close(layer(x), expected)


def test_an_override_that_would_not_be_called_is_refused():
    cls = type("Lost", (megablocks.ParallelDroplessMLP,), {"grouped_forward_once": print})
    with pytest.raises(TypeError, match="grouped_forward_once would never be called"):
        cls(settings())


@pytest.mark.parametrize("change", [None, "mlp", "permute_and_compute", "forward_once"])
@LAYERS
def test_markers_add_nothing_and_strays_are_loud(native_target, cls, factor, change):
    device = native_target.device
    layer = cls(settings(moe_capacity_factor=factor, device=device))
    x = torch.randn(9, H, device=device)
    _, weights, ids = layer.router(x)
    ids[-1, 0], ids[-1, 1] = -1, E
    run = partial(layer.experts.eval(), x, None, weights)
    if change:  # rows that belong to no expert are then not zero
        layer.experts.mlp.register_forward_hook(lambda module, inputs, output: output + 1)
    if change == "permute_and_compute":
        layer.experts.permute_and_compute = doubled(layer.experts.permute_and_compute)
    elif change == "forward_once":  # which would hide a stray
        once = layer.experts.forward_once
        layer.experts.forward_once = lambda x, weights, ids: once(x, weights, ids.clamp(-1, E))
    assert not run(ids)[-1].any()
    assert_strays_are_loud(run, ids, E, native_target.name == "reference")


@pytest.mark.parametrize(
    ("mlp_type", "mlp_impl", "cls"),
    [
        ("mlp", "sparse", megablocks.SparseMLP),
        ("mlp", "grouped", mlp.GroupedMLP),
        ("glu", "sparse", megablocks.SparseGLU),
        ("glu", "grouped", glu.GroupedGLU),
    ],
)
def test_the_classes_that_llm_foundry_tells_apart(mlp_type, mlp_impl, cls, monkeypatch):
    args = settings(mlp_type=mlp_type, mlp_impl=mlp_impl)
    found = dMoE(args).experts.mlp
    assert type(found) is type(dmlp_registry.get(args)) is cls
    assert isinstance(found, mlp.SparseMLP)
    assert isinstance(found, glu.SparseGLU) == hasattr(found, "v1") == (mlp_type == "glu")
    assert not isinstance(MoE(args).experts.mlp, mlp.SparseMLP)
    with pytest.raises(TypeError, match="tokens_per_expert must be a tensor"):
        found(torch.zeros(4, H), types.SimpleNamespace())

    silent = type("Silent", (cls,), {"forward": lambda self, rows, counts: 0 * rows})
    monkeypatch.setitem(dmlp_registry._REGISTRY[mlp_type], mlp_impl, silent)
    assert not dMoE(args)(torch.randn(4, H)).any()


@pytest.mark.parametrize("cls", [dMoE, MoE])
def test_a_layer_compiles_as_one_graph(cls, monkeypatch):
    monkeypatch.delattr(layer_module, "unfused_experts")
    torch.compiler.reset()
    layer = cls(settings())
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for x in (torch.randn(7, 3, H), torch.randn(5, 3, H)):
        assert torch.equal(compiled(x), layer(x))
    assert len(moe.get_load_balancing_loss()) == 4


def test_the_helpers_of_common_and_mpu():
    layer, args = dMoE(settings()), settings(bf16=True)
    assert common.dtype(args) == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        assert common.cast_if_autocast_enabled(torch.ones(1)).dtype == torch.bfloat16
    marked = [name for name, p in layer.named_parameters() if mpu.is_moe_param(p)]
    assert marked == ["experts.mlp.w1", "experts.mlp.w2"]
    source, copy = layer.router.layer.weight, torch.ones(1)
    mpu.set_expert_model_parallel_attributes(source, True)
    mpu.copy_expert_model_parallel_attributes(copy, source)
    assert mpu.param_is_expert_model_parallel(copy)
    assert not mpu.param_is_expert_model_parallel(layer.experts.mlp.w1)
    assert (mpu.get_expert_parallel_rank(args), mpu.experts_per_rank(args)) == (0, E)


def test_the_bias_is_returned_or_added():
    layer, x = dMoE(settings(bias=True)), torch.randn(4, H)
    torch.nn.init.normal_(layer.experts.bias)
    y, bias = layer(x)
    torch.testing.assert_close(y, expected_from(layer.state_dict(), x))
    layer.experts.args.return_bias = False
    assert torch.equal(layer(x), y + bias)


@pytest.mark.parametrize(("mlp_type", "weighted"), [("mlp", False), ("glu", True)])
def test_the_shared_expert(mlp_type, weighted):
    args = settings(mlp_type=mlp_type, shared_expert=True, shared_expert_weighted_sum=weighted)
    layer, x, act = dMoE(args), torch.randn(4, H), args.activation_fn
    up = layer.shared_expert.up_proj(x)
    hidden = act(layer.shared_expert.gate_proj(x)) * up if mlp_type == "glu" else act(up)
    shared, y = layer.shared_expert.down_proj(hidden), expected_from(layer.state_dict(), x)
    torch.testing.assert_close(layer(x), (shared + K * y) / (K + 1) if weighted else shared + y)


def test_the_inner_calls_make_up_the_layer():
    layer, x = dMoE(settings(mlp_type="glu", activation_fn=torch.tanh)), torch.randn(9, H)
    _, weights, ids = layer.router(x)
    indices, bin_ids, bins, counts = layer.experts.indices_and_bins(ids.flatten().int())
    assert torch.equal(bin_ids, torch.arange(E).repeat_interleave(counts).int())
    rows = layer.experts.mlp(ops.gather(x, indices, bin_ids, bins, K), counts)
    y = ops.scatter(rows, indices, bin_ids, weights.flatten(), bins, K)
    torch.testing.assert_close(y, layer(x))

    layer = MoE(settings())
    rows = layer.experts.mlp(ops.binned_gather(x, indices, bins, 3, K))
    y = ops.binned_scatter(rows, indices, weights.flatten(), bins, K)
    torch.testing.assert_close(y, layer.experts(x, None, weights, ids))


def test_the_routers_options():
    x = torch.randn(9, H)
    _, weights, _ = router.LearnedRouter(settings(moe_top_k=1, moe_normalize_expert_weights=1))(x)
    assert (weights == 1).all()
    _, weights, _ = router.LearnedRouter(settings(moe_normalize_expert_weights=2))(x)
    torch.testing.assert_close(weights.square().sum(1), torch.ones(9))
    _, _, ids = router.LearnedRouter(settings(uniform_expert_assignment=True))(x)
    assert ids.flatten().tolist() == [slot % E for slot in range(18)]

    jittery, inputs = router.LearnedRouter(settings(moe_jitter_eps=0.1)), []
    jittery.layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0] / x))
    jittery(x)
    jittery.eval()(x)
    assert 0.09 < (inputs[0] - 1).abs().max() < 0.1001
    assert (inputs[1] == 1).all()


def test_the_balance_loss_over_16384_bfloat16_scores():
    args = settings(num_layers=2, moe_lbl_in_fp32=True)
    scores = (torch.randn(2, 16384, E) + torch.arange(E)).softmax(2).bfloat16()
    counts = torch.stack([s.topk(K).indices.flatten().bincount(minlength=E) for s in scores]).int()
    for pair in zip(counts, scores, strict=True):
        moe.save_load_balancing_loss(pair)
    exact = 0.1 * E / (2 * 16384 * K) * (counts * scores.double().mean(1)).sum().item()
    assert moe.batched_load_balancing_loss(args).item() == pytest.approx(exact, rel=1e-5)
    args.moe_lbl_in_fp32 = False
    assert moe.batched_load_balancing_loss(args) == torch.tensor(exact).bfloat16()


def test_the_balance_loss_is_saved_in_training_only():
    args = settings(uniform_expert_assignment=True)
    layer, x = MoE(args), torch.randn(10, 1, H)
    layer.eval()(x)
    with pytest.raises(ValueError, match="call for 1 saved forwards, but there are 0"):
        moe.batched_load_balancing_loss(args)
    layer.train()(x)
    ((counts, scores),) = moe.get_load_balancing_loss()
    assert (counts.tolist(), counts.dtype) == ([4] * E, torch.int32)
    loss = moe.batched_load_balancing_loss(args)
    assert loss.requires_grad
    assert loss.item() == pytest.approx(args.moe_loss_weight)
    assert layer.experts.load_balancing_loss(counts, scores).item() == pytest.approx(1)
    assert moe.batched_load_balancing_loss(settings(moe_loss_weight=0)) == 0.0


def test_the_z_loss_is_a_vector_and_saved_in_evaluation_too():
    args = settings(moe_zloss_weight=0.5)
    layer, x = dMoE(args), torch.randn(2, 9, H)
    layer(x[0])
    layer.eval()(x[1])
    expected = 0.5 * layer.router.layer(x).logsumexp(2).square().mean(1)
    torch.testing.assert_close(router.batched_router_zloss(args), expected)
    with pytest.warns(UserWarning, match="moe_zloss_weight is 0"):
        assert router.batched_router_zloss(settings()) == 0
