"""Saved reports. h100.json is a real one in format 1, which every later release must read."""

import json
from pathlib import Path

import pytest

from rooftop.probes import Roof

REPORT = Path(__file__).with_name("h100.json")


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "150")


def changed(tmp_path, change):
    content = json.loads(REPORT.read_text())
    change(content)
    (path := tmp_path / "changed.json").write_text(json.dumps(content))
    return path


def test_a_report_gives_its_figures_and_is_saved_whole(tmp_path):
    roof = Roof.load(REPORT)
    assert roof.read_bandwidth == pytest.approx(3.24e12, rel=0.002)
    assert roof.bf16_flops == pytest.approx(930e12, rel=0.002)
    assert roof.fp32_flops == pytest.approx(66.2e12, rel=0.002)
    latencies = roof.shared_latency, roof.l2_latency, roof.dram_latency
    assert latencies == pytest.approx((23, 276.1, 684.5), abs=0.1)
    roof.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(REPORT.read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_as_windows_saves_it(encoding, tmp_path):
    (path := tmp_path / "saved.json").write_text(REPORT.read_text(), encoding, newline="\r\n")
    assert Roof.load(path) == Roof.load(REPORT)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda report: report.pop("format_version"), "not a probe report"),
        (lambda report: report.update(format_version=2), "has format_version 2"),
        (lambda report: report.pop("groups"), "'groups' is missing"),
        (lambda report: report["groups"]["memory"][0].update(value="3"), "not a number"),
    ],
)
def test_a_bad_report_is_refused_in_one_line(change, cause, rooftop, tmp_path):
    status, out, err = rooftop("probe", "--load", changed(tmp_path, change))
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_compare_finds_the_one_sick_figure(rooftop, tmp_path):
    def sicken(report):
        (copy,) = (m for m in report["groups"]["memory"] if m["name"] == "copy")
        copy["value"] *= 0.8

    status, out, _ = rooftop("probe", "--compare", REPORT, changed(tmp_path, sicken))
    assert status == 0
    assert [line.split()[0] for line in out.splitlines() if line.rstrip().endswith("0.80")] == [
        "copy"
    ]
    assert " 1 of " in out


def test_a_saved_report_is_shown_and_drawn_with_its_text_kept_as_text(rooftop, tmp_path):
    name = r"[bold]card $\frac$"
    path = changed(tmp_path, lambda report: report["card"].update(name=name + "\x1b[2J"))
    status, out, _ = rooftop("probe", "--load", path, "--plot", tmp_path / "roof.svg")
    assert status == 0
    assert name in out
    assert "\x1b" not in out
    assert "3.24 TB/s" in out
    drawn = (tmp_path / "roof.svg").read_text()
    assert "bf16: 930 TFLOP/s" in drawn
    assert "not measured" not in drawn


def test_only_the_groups_asked_for_are_shown(rooftop):
    _, out, _ = rooftop("probe", "latency", "--load", REPORT, "--json")
    assert list(json.loads(out)["groups"]) == ["latency"]
