import pytest

from rooftop.bench import batch
from rooftop.bench.engine.workloads import Rollout

from .test_serve import ledger_engine

ROLLOUT = Rollout(requests=20, shortest=4, longest=12)


def test_it_reports_the_share_of_generate_batch():
    with ledger_engine(prefix_cache=False) as engine:
        case = batch.measure(engine, "ledger", ROLLOUT)
    assert (case.name, list(case.baselines)) == ("token of 20 rows", ["generate_batch"])
    assert f"{case.baselines['generate_batch'] / case.seconds:.1%} of" in case.note


def test_an_answer_that_only_the_batch_gets_wrong_fails_it(monkeypatch):
    row = batch._row
    monkeypatch.setattr(batch, "_row", lambda prompt, sampling: row(prompt[1:], sampling))
    with ledger_engine() as engine, pytest.raises(RuntimeError, match="not the one"):
        batch.measure(engine, "ledger", ROLLOUT)
