import copy
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

from rooftop import Engine
from rooftop.bench import shapes
from rooftop.bench.engine import sharing, workloads
from rooftop.bench.engine.checker import Checker
from rooftop.bench.engine.graph_baseline import GreedyDecoder
from rooftop.bench.engine.workloads import GREEDY, TOP_P, WIDE, Rollout, Step, Timer

from ..checkpoints import CASES, MORE_CASES, model_of, random_ids
from ..engine.executors import Ledger, engine_on


@pytest.mark.parametrize("case", ["llama3", "qwen3"])
def test_the_graph_baseline_computes_the_model(case):
    model, ids = model_of(case), random_ids(40)
    decoder, picks = GreedyDecoder(model, 64, compiled=False), []
    for position, token in enumerate(ids):
        decoder.token.fill_(token)
        decoder.position.fill_(position)
        decoder.step()
        picks.append(decoder.token.item())
    assert picks == model(torch.tensor([ids])).logits[0].argmax(-1).tolist()


@pytest.mark.parametrize("case", ["llama", "llama3", "qwen3-moe", "olmoe"])
def test_a_random_model_is_like_one_that_transformers_makes(case, monkeypatch):
    monkeypatch.setitem(shapes.NAMED_SHAPES, case, (CASES | MORE_CASES)[case])
    if case in MORE_CASES:
        monkeypatch.setitem(shapes.MOE_SHAPES, case, MORE_CASES[case])
    ours = shapes.random_model(case, torch.device("cpu"))
    stock = transformers.AutoModelForCausalLM.from_config(ours.config, dtype=torch.bfloat16).eval()
    for name, weight in stock.state_dict().items():
        drawn = ours.state_dict()[name].float()
        assert drawn.norm().item() == pytest.approx(weight.float().norm().item(), rel=0.1), name
    experts = [p for name, p in stock.named_parameters() if "layers.1.mlp.experts" in name]
    assert ours.num_parameters() == stock.num_parameters() - sum(p.numel() for p in experts)
    stock.load_state_dict(ours.state_dict())
    ids = torch.tensor([random_ids(100)])
    assert torch.equal(ours(ids).logits, stock(ids).logits)


def test_the_figures_of_an_engine_whose_costs_are_known(monkeypatch):
    """A prompt's token takes 10 us. A step takes 1 ms, 10 us a sequence, and 1 ms more at 65."""
    clock, seen = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(workloads, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def generate(prompts, samplings):
        batch, steps = len(prompts), max(s.max_tokens for s in samplings) - 1
        clock.now += 1e-5 * sum(map(len, prompts)) + steps * 1e-3 * (
            1 + batch / 100 + (batch == 65)
        )
        seen.extend(map(tuple, prompts))
        return [SimpleNamespace(token_ids=[batch] * s.max_tokens, logprobs=None) for s in samplings]

    cases = {r.case.name: r.case for r in Timer(generate, 1000, "known").measure(WIDE)}
    assert cases["batch 256"].seconds == pytest.approx(3.56e-3)
    assert cases["batch 256"].baselines == pytest.approx({"batch 1": 1.01e-3})
    assert cases["batch 65"].seconds == pytest.approx(2.65e-3)
    assert cases["batch 65"].baselines == pytest.approx({"line from 64 to 256": 1.65e-3})
    assert cases["first token of 8192"].seconds == pytest.approx(81.92e-3)
    assert cases["token of a rollout"].note.endswith("tokens/s, not the same alone")
    assert len(set(seen)) > 0.999 * len(seen)


def test_a_short_answer_is_not_timed():
    timer = Timer(lambda *_: [SimpleNamespace(token_ids=[7])], 1000, "short")
    with pytest.raises(RuntimeError, match="not as long as was asked"):
        next(timer.measure(WIDE))


@pytest.mark.parametrize("sampling", [GREEDY, replace(TOP_P, top_p=0.2)], ids=["greedy", "top-p"])
def test_the_benchmarks_check_can_fail(sampling, monkeypatch):
    monkeypatch.setattr(workloads, "TIMED_TOKENS", 5)
    model = model_of("qwen2")
    with engine_on("float32", model) as engine:
        timer = Timer(engine.generate_batch, engine.vocab_size, "tiny", repeats=1)
        step, rollout = timer.measure({"step": Step(6, sampling, 9), "rollout": Rollout(3, 2, 5)})
        (checker := Checker(model)).check(engine, step)
        *others, last = step.run.answers
        answers = [*others, replace(last, token_ids=last.token_ids[::-1])]
        wrong = step._replace(run=step.run._replace(answers=answers))
        with pytest.raises(RuntimeError, match="different tokens in another format"):
            checker.check(engine, wrong)
        with pytest.raises(RuntimeError, match="not what the engine's own logits allow"):
            Checker(model).check(engine, wrong)
        checker.check(engine, rollout._replace(differs_alone=False))
        with pytest.raises(RuntimeError, match="another answer alone"):
            checker.check(engine, rollout._replace(differs_alone=True))
        other = copy.deepcopy(model)
        other.model.layers[0].mlp.down_proj.weight.neg_()
        with pytest.raises(RuntimeError, match="differ from transformers'"):
            Checker(other).check(engine, step)


@pytest.fixture
def two_engines():
    ledgers = [Ledger(sharing.CONTEXT, sharing.KV_TOKENS, page_tokens=64) for _ in range(2)]
    for ledger in ledgers:
        ledger.before_step = lambda: time.sleep(1e-5)  # as on a card, others run during a step
    with Engine(ledgers[0], None, False) as engine, Engine(ledgers[1], None, False) as other:
        yield engine, other


def test_a_shared_call_is_timed_beside_a_stream(two_engines):
    steps = []
    ledger = two_engines[0]._worker.executor
    cases = sharing.measure(*two_engines, lambda: steps.append(ledger.computed))
    assert [(c.name, list(c.baselines)) for c in cases] == [(n, ["alone"]) for n in sharing.CASES]
    alone, beside = steps[: -sharing.SAMPLES], steps[-sharing.SAMPLES :]
    assert len({*alone, *beside}) == 1 + sharing.SAMPLES


def test_an_answer_that_a_neighbour_changes_fails_it(two_engines):
    first, second = (engine._worker.executor for engine in two_engines)
    first.before_step = lambda: setattr(second, "version", 1)
    with pytest.raises(RuntimeError, match="not the one that the request gets alone"):
        list(sharing.measure(*two_engines, print, sharing.CASES[2:]))
