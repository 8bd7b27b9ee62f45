"""One request's fault stays its own, and a broken engine says so."""

import pytest
import torch

from rooftop import Engine, Launch

from ..checkpoints import CASES, model_of, random_ids, random_model
from ..emulator import KERNELS
from .executors import EVERYWHERE, Ledger, engine_on, executor_of


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("length", [1, 41])
def test_a_scored_sequence_whose_last_token_is_left_over_samples_nothing(where, length):
    ids = random_ids(length)
    with engine_on(where, model_of("llama"), launch=Launch(chunk=40, steps=8)) as engine:
        answer = engine.generate(ids, max_tokens=0, prompt_logprobs=True)
        assert (answer.token_ids, answer.finish_reason) == ([], "length")
        assert answer.prompt_logprobs == engine.score([*ids, 5])[:-1]


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_nan_does_not_reach_other_requests_through_the_cache(where):
    model, ids = random_model(CASES["llama"] | {"tie_word_embeddings": False}), random_ids(68)
    model.model.embed_tokens.weight[0] = torch.nan
    with engine_on(where, model, launch=Launch(chunk=50), prefix_cache=True) as engine:
        for ask in (engine.generate, engine.score, engine.logits):
            with pytest.raises(RuntimeError, match="NaN"):
                ask([*ids, 0, 2])
        answer = engine.generate(ids, max_tokens=1)
        assert (len(answer.token_ids), answer.cached_tokens) == (1, 0)
        assert engine.generate(ids, max_tokens=1).cached_tokens == 64


def test_a_failed_plan_closes_the_engine(monkeypatch):
    with Engine(Ledger(), None) as engine:
        monkeypatch.setattr(engine._worker.policy, "plan", lambda: [][0])
        with pytest.raises(RuntimeError, match="closed after IndexError"):
            engine.generate([1, 2])
        with pytest.raises(RuntimeError, match="closed"):
            engine.generate([1, 2])
        assert engine._worker.fault.startswith("IndexError")


def test_an_update_that_fails_midway_closes_the_engine(monkeypatch):
    with engine_on("torch", model_of("llama")) as engine:
        monkeypatch.setattr(executor_of(engine), "update", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.update_weights(model_of("llama").state_dict())
        with pytest.raises(RuntimeError, match="closed"):
            engine.generate([1, 2])


def test_one_thread_serves_all_requests_and_ends_with_its_engine():
    engine, workers = Engine(Ledger(), None), set()
    for _ in range(3):
        engine.generate([1, 2], max_tokens=1)
        engine._worker.join()
        workers.add(engine._worker._thread)
    (worker,) = workers
    del engine
    assert not worker.is_alive()
