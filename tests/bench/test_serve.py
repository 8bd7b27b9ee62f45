import time

import pytest

from rooftop import Engine
from rooftop.bench import serve

from ..checkpoints import CASES, random_model
from ..engine.executors import Ledger
from ..engine.test_masks import engine_on


def ledger_engine(prefix_cache=True):
    ledger = Ledger(context=2200, kv_tokens=1 << 16, page_tokens=64, vocabulary=2000, sequences=256)
    ledger.chunk = 2048
    return Engine(ledger, serve.word_tokenizer(2000), prefix_cache)


@pytest.fixture
def engine():
    with ledger_engine() as engine:
        yield engine


def test_it_reports_each_case_beside_its_baseline(engine):
    cases = serve.measure(engine, "ledger", new_tokens=4, samples=1)
    assert {case.name: list(case.baselines) for case in cases} == {
        "token, 1 client": ["in process"],
        "token, 16 clients": ["in process", "one client"],
        "first token, cached ids": ["uncached"],
        "first token, cached chat": ["uncached"],
    }


def test_a_crowd_of_clients_gets_the_answers_of_the_process():
    with ledger_engine(prefix_cache=False) as engine:
        case = serve.measure_crowd(engine, "ledger", clients=256, new_tokens=4)
    assert (case.name, list(case.baselines)) == ("token, 256 clients", ["in process"])
    assert "of the rate in process" in case.note


def test_a_schema_is_timed_beside_no_schema():
    model = random_model(CASES["llama"] | {"vocab_size": 2000, "eos_token_id": serve.END_TOKEN})
    with engine_on("float32", model, serve.word_tokenizer(2000)) as engine:
        case = serve.measure_schema(engine, "tiny", clients=1, new_tokens=30, samples=1)
    assert (case.name, list(case.baselines)) == ("token, 1 client, JSON schema", ["no schema"])
    assert case.note.endswith("late masks wasted 0.00% of the steps")


def test_an_answer_that_only_the_server_gets_wrong_fails_it(engine, monkeypatch):
    def submit(prompts, samplings, n=1, templated=None, submit=engine.submit):
        return submit([prompt[1:] for prompt in prompts] if templated else prompts, samplings)

    monkeypatch.setattr(engine, "submit", submit)
    with pytest.raises(RuntimeError, match="not the one that its prompt gets in process"):
        serve.measure_crowd(engine, "ledger", clients=2, new_tokens=4)


def test_a_refused_request_fails_it(engine):
    refusal = pytest.raises(RuntimeError, match=r"the clients failed: HTTP/1\.1 400")
    with serve._served(engine, "ledger", samples=1) as bench, refusal:
        bench._send([([[2000]], 1)])


def test_an_answer_that_depends_on_the_load_fails_it(engine):
    scheduler = engine._worker

    def go_wrong_in_a_batch():
        time.sleep(0.002)  # so that the clients meet
        scheduler.executor.script = [300] * 16 if len(scheduler.policy.running) > 1 else None

    scheduler.executor.before_step = go_wrong_in_a_batch
    with pytest.raises(RuntimeError, match="not the one that its prompt gets alone"):
        list(serve.measure(engine, "ledger", new_tokens=4, samples=1))


def test_a_prefix_that_was_not_cached_fails_it():
    engine = ledger_engine(prefix_cache=False)
    with engine, pytest.raises(RuntimeError, match="found 0 tokens cached"):
        list(serve.measure(engine, "ledger", new_tokens=1, samples=1))
