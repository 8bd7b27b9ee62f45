"""The benchmark of drafts, on models that the emulator can run."""

import pytest

from rooftop.bench.engine import drafting
from rooftop.engine.cuda.sampler.journal import Journal

from ..checkpoints import CASES
from ..emulator import EMULATED, EmulatedCard

pytestmark = list(EMULATED.marks)
TRIAL = drafting.TRIALS["15 drafts at 8192"]._replace(config=CASES["llama"], prompt=3, drafts=3)


@pytest.fixture(autouse=True)
def once(monkeypatch):
    monkeypatch.setattr(drafting, "REPEATS", 1)


def test_every_timed_round_has_all_of_its_drafts():
    case = drafting.measure("rounds", TRIAL, EmulatedCard(), rounds=2)
    assert (case.note, list(case.baselines)) == ("6 of 6 drafts accepted", ["plain step"])


def test_an_answer_that_drafts_have_changed_is_no_result(monkeypatch):
    def take(self, lines, take=Journal.take):
        for line, count, samples in take(self, lines):
            tokens = (0,) * len(samples.tokens) if samples.accepted else samples.tokens
            yield line, count, samples._replace(tokens=tokens)

    monkeypatch.setattr(Journal, "take", take)
    with pytest.raises(RuntimeError, match="have changed an answer"):
        drafting.measure("rounds", TRIAL, EmulatedCard(), rounds=2)
