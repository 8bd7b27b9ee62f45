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
