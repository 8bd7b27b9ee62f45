import json

import pytest
import torch


@pytest.mark.parametrize("command", [["bench", "engine"], ["bench"], ["trace"], ["probe"]], ids=str)
def test_without_a_gpu_it_says_so_in_one_line(rooftop, monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = rooftop(*command)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert f"{command[0]} needs a" in err


@pytest.mark.gpu
def test_trace_prints_a_table_and_writes_a_perfetto_file(rooftop, saved_llama, tmp_path):
    status, out, _ = rooftop("trace", "-m", saved_llama, "--batch", 3, "-o", tmp_path / "t.json")
    assert status == 0
    assert all(word in out for word in ("gate_up", "attention", "waiting", "MB"))
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {"wait", "head"} <= {event["name"] for event in events}
