import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rooftop import probes

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_generate(saved_llama, monkeypatch, capsys):
    out = run_example("generate.py", monkeypatch, capsys, saved_llama)
    assert all(f"\nseed {seed}: " in out for seed in range(3))


def test_soap_refresh(monkeypatch, capsys):
    out = run_example("soap_refresh.py", monkeypatch, capsys)
    theirs, ours = map(float, re.findall(r"([\d.]+)% on the diagonal", out))
    assert 99 < theirs == pytest.approx(ours, abs=0.02)


def test_train_moe(monkeypatch, capsys):
    out = run_example("train_moe.py", monkeypatch, capsys, 20)
    curves = re.findall(r"eager ([\d.]+) +rooftop ([\d.]+)", out)
    stock, ours = ([float(pair[i]) for pair in curves] for i in range(2))
    assert ours[-1] < 0.75 * ours[0]
    assert ours == pytest.approx(stock, rel=0.03)


def test_train_attnres(monkeypatch, capsys):
    out = run_example("train_attnres.py", monkeypatch, capsys, 20)
    curves = re.findall(r"sum ([\d.]+) +attnres ([\d.]+)", out)
    plain, ours = ([float(pair[i]) for pair in curves] for i in range(2))
    assert ours[-1] < 0.75 * ours[0]
    assert ours == pytest.approx(plain, rel=0.1)


@pytest.mark.network
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_train_grpo(smollm, monkeypatch, capsys):
    """The trainer's own error in bf16 sets how far the sampler's log-probs may be from its own."""
    from transformers import AutoModelForCausalLM
    from trl import GRPOTrainer

    exact, steps = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32), []

    @torch.no_grad()
    def logprobs_by(model, inputs, temperature):
        ids, mask = (
            torch.cat([inputs[f"prompt_{kind}"], inputs[f"completion_{kind}"]], 1)
            for kind in ("ids", "mask")
        )
        new = inputs["completion_ids"]
        logits = model.to(ids.device)(ids, mask).logits[:, -new.shape[1] - 1 : -1].float()
        return (logits / temperature).log_softmax(2).gather(2, new[..., None])[..., 0]

    def compute_loss(trainer, model, inputs, *rest, compute=GRPOTrainer.compute_loss, **more):
        trained, stale = (logprobs_by(m, inputs, trainer.temperature) for m in (model, exact))
        exact.load_state_dict({name: t.bfloat16() for name, t in model.state_dict().items()})
        others = inputs["sampling_per_token_logps"], logprobs_by(exact, inputs, trainer.temperature)
        is_real = inputs["completion_mask"].bool()
        steps.append([(each - trained)[is_real].abs().mean().item() for each in (*others, stale)])
        return compute(trainer, model, inputs, *rest, **more)

    monkeypatch.setattr(GRPOTrainer, "compute_loss", compute_loss)
    run_example("train_grpo.py", monkeypatch, capsys, 2, 3e-4, smollm)
    assert len(steps) == 2
    assert all(to_sampler < 3 * own_error for to_sampler, own_error, _ in steps)
    assert steps[1][2] > 10 * steps[1][0]  # the weights before the update would be far off


@pytest.mark.gpu
def test_time_a_kernel(monkeypatch, capsys):
    out = run_example("time_a_kernel.py", monkeypatch, capsys)
    assert re.findall(r"% of the (\w+) roof", out) == ["memory", "memory", "compute"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_stamps(runs, tmp_path):
    major, minor = torch.cuda.get_device_capability() if runs else (9, 0)
    command = (
        "nvcc",
        f"-arch=sm_{major}{minor}",
        "-I",
        probes.include_folder(),
        EXAMPLES / "stamps.cu",
    )
    subprocess.run([*command, "-o", tmp_path / "stamps"], check=True)
    assert os.access(tmp_path / "stamps", os.X_OK)
    if runs:
        out = subprocess.check_output([tmp_path / "stamps"], text=True)
        sums = list(map(int, re.findall(r"sum (\d+) ns", out)))
        assert len(sums) == 4
        assert 0 < sums[0] < sums[3] < 10**9
