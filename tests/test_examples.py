import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_generate(saved_llama, monkeypatch, capsys):
    out = run_example("generate.py", monkeypatch, capsys, saved_llama)
    assert all(f"\nseed {seed}: " in out for seed in range(3))
