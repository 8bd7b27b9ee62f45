"""The stateless form under checkpoints, FSDP2 and a pipeline. A plain stream is the judge."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.checkpoint import checkpoint

from rooftop.attnres import AttnRes

from ..processes import on_ranks
from .judge import BF16, on_devices, same_bits

HIDDEN, LAYERS, BLOCK_SIZE = 64, 3, 2
LAST = 2 * LAYERS
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


class Model(nn.Module):
    """Holds the sublayers of its `reads`, as a pipeline stage does."""

    def __init__(self, reads=range(LAST + 1), reentrant=None):
        super().__init__()
        self.reads, self.reentrant = reads, reentrant
        self.residuals = AttnRes(HIDDEN, LAYERS, BLOCK_SIZE, reads=reads)
        own = [str(i) for i in reads if i < LAST]
        self.norms = nn.ParameterDict({i: torch.empty(HIDDEN) for i in own})
        self.sublayers = nn.ModuleDict({i: nn.Linear(HIDDEN, HIDDEN) for i in own})
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.3, generator=torch.manual_seed(sum(name.encode())))

    def sublayer(self, i, *state):
        x = self.residuals(state, i, self.norms[str(i)])
        return self.residuals.add(state, i, self.sublayers[str(i)](x).tanh())

    def forward(self, *state):
        run = self.sublayer
        if self.reentrant is not None:
            run = partial(checkpoint, run, use_reentrant=self.reentrant)
        for i in self.reads:
            state = self.residuals(state, i) if i == LAST else run(i, *state)
        return state

    def by_stream(self, x):
        stream = self.residuals(x)
        for i, sublayer in self.sublayers.items():
            stream.add(sublayer(stream.read(self.norms[i])).tanh())
        return stream.read()


def embeddings(device="cpu"):
    return torch.randn(4, 5, HIDDEN, generator=torch.manual_seed(0)).to(device).requires_grad_()


def loss(y, target=None):
    return y.sin().sum()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@on_devices
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_it_gives_what_a_stream_gives_under_any_checkpoint(device, reentrant):
    model, found = Model(reentrant=reentrant).to(device), []
    for run in model, model.by_stream:
        y = run(x := embeddings(device))
        loss(y).backward()
        found.append(gradients(model) | {"x": x.grad, "y": y})
        model.zero_grad()
    assert same_bits(found[0]["y"], found[1]["y"])
    assert_close(*found)


@on_devices
def test_all_forms_agree_under_autocast(device):
    model, x = Model().to(device), embeddings(device).to(BF16)
    model.norms.to(BF16)  # beside float32 queries
    with torch.autocast(device, BF16):
        expected = model(x)
        assert expected.dtype == BF16
        with torch.no_grad():
            assert same_bits(model.by_stream(x), expected)


@on_devices
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_hold_a_whole_stream_but_not_one_read(device, reentrant):
    model, x = Model().to(device), embeddings(device)
    loss(checkpoint(model.by_stream, x, use_reentrant=reentrant)).backward()
    assert_close(x.grad, *torch.autograd.grad(loss(model(x)), x))
    stream = model.residuals(x)
    stream.add(y := checkpoint(lambda _: stream.read().sin(), x, use_reentrant=reentrant))
    with pytest.raises(RuntimeError, match="use the stateless form"):
        loss(y).backward()


def check_fsdp(rank, ranks, mesh):
    whole, x = Model(), embeddings().detach()
    (loss(whole.by_stream(x)) / ranks).backward()
    for reentrant, alone in (None, True), (False, True), (True, False), (False, False):
        model = Model(reentrant=reentrant)
        for module in [model.residuals] * alone + [*model.sublayers.values(), model]:
            fully_shard(module, mesh=mesh)
        for _ in range(2):
            model.zero_grad()
            loss(model(x.chunk(ranks)[rank].clone().requires_grad_())).backward()
            assert_close(
                {n: g.full_tensor() for n, g in gradients(model).items()}, gradients(whole)
            )

    # In these two FSDP2 would leave the gradients unreduced, without a word.
    model = Model(reentrant=True)
    fully_shard(model.residuals, mesh=mesh)
    fully_shard(model, mesh=mesh)
    with pytest.raises(RuntimeError, match="several reentrant checkpoints"):
        loss(model(embeddings())).backward()
    with pytest.raises(RuntimeError, match="use the stateless form"):
        fully_shard(AttnRes(HIDDEN, 1, 1), mesh=mesh)(x)


def check_pipeline(rank, ranks):
    """The cut falls inside a block, so two blocks and a prefix cross it."""
    whole, stage, x = Model(), Model([range(5), range(5, LAST + 1)][rank]), embeddings().detach()
    loss(whole.by_stream(x)).backward()
    wrapped = PipelineStage(stage, rank, ranks, torch.device("cpu"))
    schedule = ScheduleGPipe(wrapped, 2, loss, scale_grads=False)
    if rank == 0:
        schedule.step(x)
    else:
        assert_close(schedule.step(target=x), whole(x))
    assert_close(gradients(stage), {name: gradients(whole)[name] for name in stage.state_dict()})


def run_rank(rank, ranks):
    check_fsdp(rank, ranks, init_device_mesh("cpu", (ranks,)))
    check_pipeline(rank, ranks)


def test_fsdp2_and_a_pipeline_give_the_gradients_of_one_process(tmp_path):
    on_ranks(run_rank, 2, tmp_path)


def test_stages_divide_the_keys_of_the_whole_module():
    parts = [AttnRes(4, 2, 1, reads=r).state_dict() for r in (range(2), range(2, 5))]
    assert sorted([*parts[0], *parts[1]]) == sorted(AttnRes(4, 2, 1).state_dict())
    assert list(parts[0]) == ["queries.0", "queries.1", "norm_weights.0", "norm_weights.1"]


ROW = torch.ones(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m((ROW,)), "index must be given"),
        (lambda m: m(ROW, None, ROW), "index must be given"),
        (lambda m: m(ROW, 0), "state must be a tuple"),
        (lambda m: m((ROW,), 1), "state must hold 1 blocks and the prefix at index 1, not 1"),
        (lambda m: m((ROW[:3],), 0), r"state\[-1\] must end in 4"),
        (lambda m: m((ROW,), -1), "index must be from 0 to 4"),
        (lambda m: m((ROW,) * 3, 3), "index must be one of this module's reads"),
        (lambda m: m.add((ROW,) * 3, 4, ROW), "index must be from 0 to 3"),
        (lambda m: m.add((ROW,), 0, ROW[None]), r"output must be \[4\]"),
        (lambda m: AttnRes(4, 2, 1, reads=range(6)), r"reads must be a range within range\(0, 5"),
    ],
)
def test_misuse(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(AttnRes(4, 2, 1, reads=range(3)))
