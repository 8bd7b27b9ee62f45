"""The command around the benchmarks, with one that stands in for the engine's."""

import contextlib
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from rooftop.bench import engine
from rooftop.bench.cases import Case
from rooftop.bench.report import Report


def step(batch, seconds, group="Qwen3-0.6B-wide"):
    times = {"seconds": seconds, "spread": 0, "baselines": {}, "share_of_roof": None}
    return Case(group=group, name=f"batch {batch}", **times)


@pytest.fixture
def card(monkeypatch):
    command, card = sys.modules["rooftop.cli.bench"], SimpleNamespace(name="a card", device=None)
    monkeypatch.setattr(command, "chosen_card", lambda *_: card)
    monkeypatch.setattr(command, "describe_card", lambda card: {"name": card.name})
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)


@pytest.mark.usefixtures("card")
def test_each_case_is_saved_at_once_and_a_failure_spares_other_groups(
    rooftop, monkeypatch, tmp_path
):
    path, saved = tmp_path / "report.json", []

    def run(group, device, baselines, names, repeats):
        assert (baselines, names, repeats) == (True, ["batch 1"], 2)
        yield step(1, 0.002, group)
        saved.append(len(Report.load(path).cases))
        if group == "Qwen3-0.6B":
            raise RuntimeError("a wrong answer")

    monkeypatch.setattr(engine, "run", run)
    chosen = "--only", "Qwen3-0.6B", "--only", "OLMoE-1B-7B", "--case", "batch 1", "--repeats", 2
    status, out, err = rooftop("bench", "engine", *chosen, "--out", path, "--json")
    assert (status, saved) == (1, [1, 2])
    assert json.loads(out) == json.loads(path.read_text())
    assert "Qwen3-0.6B, batch 1: 2.00 ms\nQwen3-0.6B failed: a wrong answer\n" in err


def test_saved_reports_are_compared_and_drawn(rooftop, tmp_path):
    reports = [("Rooftop", 1, 0.001), ("Other 1.0", 1, 0.003), ("Rooftop", 16, 0.002)]
    options = []
    for number, (library, batch, seconds) in enumerate(reports):
        options += "--compare", tmp_path / f"{number}.json"
        Report(library=library, card={"name": "X"}, cases=[step(batch, seconds)]).save(options[-1])
    status, out, _ = rooftop("bench", *options, "--plot", tmp_path / "steps.svg")
    assert status == 0
    assert "batch 1 1.00 ms Other 1.0 3.00 ms 3.00x faster batch 16 2.00" in " ".join(out.split())
    assert all(word in (tmp_path / "steps.svg").read_text() for word in ("Other 1.0", "sequences"))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["engine", "--case", "batch 3"], "--case batch 3 is not one of 'batch 1'"),
        (["qr", "--repeats", 1], "are for `bench engine`"),
        (["--compare", "other.json", "--json"], "no other option but --plot"),
        (["--compare", "other.json"], "other.json is not a report of a benchmark: 'cases' is"),
    ],
)
def test_refusals(rooftop, monkeypatch, tmp_path, arguments, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("{}")
    status, _, err = rooftop("bench", *arguments)
    assert status == 1
    assert said in err
