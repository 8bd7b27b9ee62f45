from types import SimpleNamespace

import pytest
import torch

from rooftop import probes
from rooftop.attnres import attn_res, mix
from rooftop.bench import attnres as bench


@pytest.mark.parametrize(("group", "count"), [("attnres", 5), ("attnres-sweep", 2)])
def test_every_case_runs_and_passes_its_check(group, count, monkeypatch):
    def time(work, **options):
        work()
        return SimpleNamespace(median=1.0, spread=0.0)

    monkeypatch.setattr(probes, "time", time)
    monkeypatch.setattr(probes, "bandwidth", lambda kind: SimpleNamespace(value=1.0))
    small = {"TOKENS": 600, "HIDDEN": 32, "SWEEP": [(32, 0), (32, 8)], "_compile_sweep": id}
    for name, value in small.items():
        monkeypatch.setattr(bench, name, value)
    assert len(list(bench.run(group, torch.device("cpu"), True))) == count


def test_one_wrong_element_fails_the_forwards_check():
    step = bench.random_step(3, 64, 2, "cpu")
    out = attn_res(*step, 2, -1, bench.EPS, bench.EPS)
    bench.check_forward(step, out)
    out[2, 63] *= 1.03
    with pytest.raises(RuntimeError, match="wrong in 1 elements"):
        bench.check_forward(step, out)


@pytest.mark.parametrize("spoilt", range(4))
def test_one_wrong_element_fails_the_backwards_check(spoilt):
    step = bench.random_step(3, 64, 3, "cpu")
    leaves = [x.requires_grad_() for x in (step.blocks, step.query, step.norm_weight, step.gain)]
    gradients = list(torch.autograd.grad(mix(*leaves), leaves, step.delta))
    bench.check_backward(leaves, step.delta, gradients)
    gradients[spoilt].view(-1)[-1] = torch.nan
    with pytest.raises(RuntimeError, match="wrong in 1 elements"):
        bench.check_backward(leaves, step.delta, gradients)
