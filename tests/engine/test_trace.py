import json

import numpy as np
import pytest
import torch

from rooftop import Launch, Sampling
from rooftop.engine.cuda.trace import Line, Trace, record
from rooftop.engine.program import Advance

from ..checkpoints import model_of
from ..emulator import KERNELS
from .executors import engine_on, executor_of


def test_time_is_counted_from_the_end_of_the_phase_before():
    # [step, phase, (waiting, working, done), block]; the second block has no part in the attention.
    stamps = np.array(
        [
            [[[1, 1], [2, 2], [3, 3]], [[4, 0], [5, 0], [10, 0]]],
            [[[10, 3], [12, 14], [20, 30]], [[20, 0], [31, 0], [35, 0]]],
        ]
    )
    trace = Trace((Advance(label="qkv"), Advance(label="attention")), [100, 7], stamps * 1000)
    assert trace.lines() == [
        Line("qkv", 1, 20e-6, 3e-6, 100),
        Line("attention", 1, 5e-6, 1e-6, 7),
    ]
    spans = [
        (e["name"], e["ts"], e["dur"]) for e in trace.perfetto()["traceEvents"][2:] if e["tid"]
    ]
    assert spans == [("wait", 0, 11), ("qkv", 11, 16)]


@pytest.mark.parametrize("where", KERNELS)
def test_the_kernel_stamps_every_phase_that_it_runs(where):
    with engine_on(where, model_of("llama3")) as engine:
        executor_of(engine).narrow_rows = 1  # as in an MoE, whose batch would go through passes
        trace = record(executor_of(engine), Sampling(temperature=1, top_p=0.5), 2, 20, 2)
    lines = {line.label: line for line in trace.lines()}
    assert {phase.label for phase in trace.phases} - lines.keys() == {"adjust", "top_k"}
    assert [lines[label].phases for label in ("embed", "down", "top_p")] == [1, 2, 4]
    assert lines["down"].bytes == 2 * 128 * 256 * 2
    assert all(0 <= line.waiting_seconds <= line.seconds for line in lines.values())
    elapsed = (trace.stamps[-1].max() - trace.stamps[0].max()) / 1e9
    assert 2 * sum(line.seconds for line in lines.values()) == pytest.approx(elapsed)
    events = json.loads(json.dumps(trace.perfetto()))["traceEvents"]
    assert all(event["dur"] >= 0 for event in events if event["ph"] == "X")


@pytest.mark.gpu
def test_a_launch_set_up_behind_a_busy_stream_is_not_overwritten():
    with engine_on("gpu", model_of("llama3")) as engine:
        expected = engine.generate([1, 2, 3], max_tokens=900, ignore_eos=True).token_ids
        for cycles in (10**5, 10**6, 10**7):
            torch.cuda._sleep(cycles)
            executor_of(engine).configure(Launch())
            assert engine.generate([1, 2, 3], max_tokens=900, ignore_eos=True).token_ids == expected
