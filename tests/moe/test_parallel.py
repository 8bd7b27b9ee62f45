"""Real processes over gloo. Each rank holds its part against the whole layer, computed alone."""

import dataclasses
import types
from functools import partial

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from rooftop.moe import experts
from rooftop.moe.megablocks import Arguments, MoE, dMoE
from rooftop.moe.megablocks.layers import MegaBlocksMoeMLP, mpu

from ..processes import on_ranks
from .judge import assert_strays_are_loud, doubled, random_case

PARAMETERS = ("gate_up", "down", "gate_up_bias", "down_bias")
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def gradients(y, leaves):
    return dict(zip(leaves, torch.autograd.grad(y.sin().sum(), [*leaves.values()]), strict=True))


def check_experts(rank, ranks, activation, tokens, crowded):
    torch.manual_seed(0)
    case = random_case("cpu", torch.float32, T=sum(tokens), E=8, K=3, biased=True)
    ids = case.pop("ids") % (2 if crowded else 8)
    ids[::4, 1] = 8

    def own(name, tensor):
        return tensor.chunk(ranks)[rank] if name in PARAMETERS else tensor.split(tokens)[rank]

    local = {name: own(name, tensor).clone().requires_grad_() for name, tensor in case.items()}
    group = distributed.group.WORLD
    y = experts(**local, ids=own("ids", ids), activation=activation, group=group)
    whole = {name: tensor.requires_grad_() for name, tensor in case.items()}
    expected = experts(**whole, ids=ids, activation=activation)
    assert_close(y, own("y", expected))
    assert_close(gradients(y, local), {n: own(n, g) for n, g in gradients(expected, whole).items()})


def check_dtensors(rank, ranks):
    torch.manual_seed(0)
    case, mesh = (
        random_case("cpu", torch.float32, E=8, biased=True),
        init_device_mesh("cpu", (ranks,)),
    )
    group, held, ids = mesh.get_group(), 8 // ranks, case["ids"]
    whole = {name: case[name].clone().requires_grad_() for name in PARAMETERS}
    expected = experts(**case | whole)
    wanted = gradients(expected, whole)

    def placed(placement):
        return {n: distribute_tensor(case[n], mesh, [placement]).requires_grad_() for n in whole}

    # Every rank brings the same tokens, so across the group each counts once for each rank.
    for placement, options, times in (Replicate(), {}, 1), (Shard(0), {"group": group}, ranks):
        leaves = placed(placement)
        y = experts(**case | leaves, **options)
        assert_close(y, expected)
        assert_close({n: g.full_tensor() / times for n, g in gradients(y, leaves).items()}, wanted)

    sharded = case | placed(Shard(0))
    y = experts(**sharded | {"ids": (ids % held).where(ids // held == rank, held)}).detach()
    distributed.all_reduce(y)
    assert_close(y, expected)
    assert_strays_are_loud(lambda i: experts(**sharded | {"ids": i}, group=group), ids, 8, True)
    for change, message in [
        (placed(Shard(0)), f"ids must be from 0 to {held - 1}"),  # they count across ranks
        (placed(Shard(1)), "down must hold whole experts"),
        (placed(Replicate()) | {"group": group}, "down must be divided evenly among the"),
        ({"x": distribute_tensor(case["x"], mesh)}, "x must be this rank's own tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            experts(**case | change)

    block, linear = MegaBlocksMoeMLP(), torch.nn.Linear(48, 8)
    block.router, outputs = types.SimpleNamespace(weight=linear.weight, bias=linear.bias), []
    for p, block.expert_parallel_group in (case, None), (sharded, group):
        block.experts = types.SimpleNamespace(
            gate_up_proj=p["gate_up"].mT,
            down_proj=p["down"].mT,
            gate_up_proj_bias=p["gate_up_bias"],
            down_proj_bias=p["down_bias"],
        )
        outputs.append(block(case["x"]))
    assert_close(*outputs)


def check_fsdp_over_expert_parallelism(rank, ranks):
    """As in torchtitan, FSDP2 gathers each rank's own experts, and hands over a DTensor."""

    class Layer(torch.nn.Module):
        def forward(self, **tokens):
            return experts(**tokens, **self._parameters, group=mesh["experts"].get_group())

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("data", "experts"))
    case = random_case("cpu", torch.float32, T=5 * ranks, E=8, biased=True)
    whole = {name: case.pop(name).requires_grad_() for name in PARAMETERS}
    layer = Layer()
    for name, tensor in whole.items():
        shard = distribute_tensor(tensor.detach(), mesh["experts"], [Shard(0)])
        layer.register_parameter(name, torch.nn.Parameter(shard))
    fully_shard(layer, mesh=mesh["data"])
    layer(**{name: t.chunk(ranks)[rank] for name, t in case.items()}).sin().sum().backward()
    found = {name: p.grad.full_tensor() * (ranks // 2) for name, p in layer.named_parameters()}
    assert_close(found, gradients(experts(**case, **whole), whole))


def check_drop_in(rank, ranks, cls, count, capacity_factor=0.0):
    """With fewer experts than ranks, each expert's width is divided."""
    top_k, slices = min(2, count), max(ranks // count, 1)
    args = Arguments(
        hidden_size=12,
        ffn_hidden_size=16,
        moe_num_experts=count,
        moe_top_k=top_k,
        moe_capacity_factor=capacity_factor * top_k * slices,  # what the ranks count once more
        mlp_type="glu",
        bias=False,
        fp16=False,
        device="cpu",
        init_method=torch.nn.init.normal_,
    )
    shared = {"moe_expert_model_parallelism": True, "moe_capacity_factor": capacity_factor}
    layers = []
    for each in (args, dataclasses.replace(args, **shared)):
        torch.manual_seed(0)
        layers.append(cls(each))
    x = torch.randn(ranks, 10, 12, requires_grad=True)
    expected, y = layers[0](x), layers[1](x[rank, None])
    assert_close(y[0], expected[rank])
    split = layers[1].experts.args
    assert mpu.get_expert_parallel_rank(split) == rank
    assert mpu.get_expert_parallel_world_size(split) == ranks
    assert mpu.expert_sharding_degree(split) * slices == ranks
    assert mpu.features_per_rank(split) * slices == 16
    for unknown in (-1, count):
        ids = torch.full((10, top_k), unknown)
        assert not layers[1].experts(x[rank], None, torch.ones(10, top_k), ids).any()
    run = partial(layers[1].experts, x[rank], None, torch.ones(10, top_k))
    assert_strays_are_loud(run, torch.zeros(10, top_k, dtype=torch.int64), count, True)
    for name in "permute_and_compute", "parallel_forward_once":
        vars(layers[1].experts)[name] = doubled(getattr(layers[1].experts, name))
        assert_close(layers[1](x[rank, None]), 2 * y)
        del vars(layers[1].experts)[name]
    with layers[1].experts.mlp.register_forward_hook(lambda module, inputs, output: 2 * output):
        assert_close(layers[1](x[rank, None]), 2 * y)

    whole, local = (dict(layer.named_parameters(), x=x) for layer in layers)
    wanted, found = gradients(expected, whole), gradients(y, local)
    for name in whole:
        if name.startswith("experts."):
            is_transposed = cls is MoE and name.endswith("w1")
            full, part = (g[name].mT if is_transposed else g[name] for g in (wanted, found))
            block = full.reshape(count, 16, 12).chunk(ranks // slices)[rank % (ranks // slices)]
            own = block.chunk(slices, 1)[rank // (ranks // slices)]
            assert_close(part.reshape(own.shape), own / ranks)
            assert local[name].expert_model_parallel is True
        else:
            distributed.all_reduce(found[name])
            assert_close(found[name], wanted[name])


def run_rank(rank, ranks):
    check_experts(rank, ranks, "silu", [7, 3, 12, 5][:ranks], crowded=False)
    for activation in ("silu", torch.tanh):  # one rank has no tokens, and the others get none
        check_experts(rank, ranks, activation, [9, 0, 4, 1][:ranks], crowded=True)
    for count in (8, 2, 1):
        check_drop_in(rank, ranks, dMoE, count)
        check_drop_in(rank, ranks, MoE, count, capacity_factor=0.25)
    with pytest.raises(ValueError, match=f"cannot be divided evenly among {ranks} ranks"):
        dMoE(Arguments(moe_num_experts=3, moe_expert_model_parallelism=True, device="cpu"))
    check_dtensors(rank, ranks)
    check_fsdp_over_expert_parallelism(rank, ranks)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_the_outputs_and_gradients_of_one_process(ranks, tmp_path):
    on_ranks(run_rank, ranks, tmp_path)


@pytest.mark.gpu
def test_one_rank_over_nccl(tmp_path):
    distributed.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        case = random_case("cuda", torch.bfloat16)
        y = experts(**case, group=distributed.group.WORLD)
        assert torch.equal(y, experts(**case))
        mesh = init_device_mesh("cuda", (1,))
        case |= {n: distribute_tensor(case[n], mesh, [Shard(0)]) for n in ("gate_up", "down")}
        run = partial(experts, group=mesh.get_group())
        assert torch.equal(y, run(**case))
        assert_strays_are_loud(lambda ids: run(**case | {"ids": ids}), case["ids"], 5, False)
    finally:
        distributed.destroy_process_group()
