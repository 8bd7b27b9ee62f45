"""What a trainer asks of sampling: n samples, ids that stop or are allowed, and true log-probs."""

import io
import math
import sys
import time
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rooftop import Engine, Launch, Sampling
from rooftop.engine.generation import COLLECTING_SECONDS
from rooftop.engine.options import seed_of_sample
from rooftop.engine.text.detokenizer import TextStream
from rooftop.runtime import progress

from ..checkpoints import CASES, MORE_CASES, VOCABULARY, model_of, random_ids, random_model
from ..emulator import KERNELS
from .executors import LaggingLedger, Ledger, engine_on, executor_of, free_pages
from .test_sampling import FILTERS, judged_probabilities, wide_model

PROMPT = [7, 8, 7]
HOT = Sampling(temperature=0.7, max_tokens=5, ignore_eos=True, logprobs=True, seed=4)
PROCESSED = replace(HOT, logprobs_mode="processed")
EXACT = ["float32", *KERNELS]


def test_samples_come_in_order_and_each_can_be_had_alone():
    prompts = [[5, 6], [9]]
    with Engine(Ledger(), None) as engine:
        samples = engine.generate_batch(prompts, HOT, 3, max_tokens=9)
        assert [done.seed for done in samples] == [seed_of_sample(4, i) for i in range(3)] * 2
        for number, done in enumerate(samples):
            assert done == engine.generate(prompts[number // 3], HOT, max_tokens=9, seed=done.seed)
        assert samples[0].seed == 4
        assert len({tuple(done.token_ids) for done in samples}) == 6
        unseeded = engine.generate_batch(prompts, [HOT, replace(HOT, seed=None)], n=2)
        assert len({done.seed for done in unseeded}) == 4
        assert engine.generate_batch([], n=2) == []
        for wrong, named in (({"n": 0}, "n must be from 1"), ({"tokens": 1}, "no argument 'tok")):
            with pytest.raises((TypeError, ValueError), match=named):
                engine.generate_batch(prompts, **wrong)


@pytest.mark.parametrize("kind", [Ledger, LaggingLedger])
@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("config", [CASES["llama"], MORE_CASES["qwen2-window"]])
def test_the_whole_pages_of_a_prompt_are_computed_once(kind, prefix_cache, config):
    """There are more samples than slots, and the prompt ends a token into a page."""
    prompt, n = random_ids(201), 20
    with Engine(kind(config=config), None, prefix_cache) as engine:
        pages = free_pages(engine)
        samples = engine.generate_batch([prompt], HOT, n)
        assert executor_of(engine).computed == 200 + n * HOT.max_tokens
        again = engine.generate(prompt, HOT)
        assert (again, again.cached_tokens) == (samples[0], 200 * prefix_cache)
        assert free_pages(engine) == pages


@pytest.mark.parametrize(("is_terminal", "wanted"), [(True, True), (True, False), (False, True)])
def test_progress_shows_only_on_a_terminal(is_terminal, wanted, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "QUIET", progress.QUIET | {"delay": 0, "mininterval": 0})
    with Engine(Ledger(), None) as engine:
        executor_of(engine).before_step = lambda: time.sleep(COLLECTING_SECONDS)
        engine.generate_batch([[5], [6]], HOT, n=3, progress=wanted)
    shown = screen.getvalue()
    assert ("6/6" in shown and "30 tokens" in shown) if is_terminal and wanted else not shown


@pytest.mark.parametrize("where", EXACT)
def test_processed_logprobs_are_those_of_transformers_filters(where):
    vocabulary, count = (151_936, 6) if where == "gpu" else (2500, 2)
    fields = [*FILTERS, {"temperature": 1.5, "top_k": 3, "logit_bias": {5: 40, 9: 39}}]
    fields += [{"temperature": 0.7, "allowed_token_ids": [4, 2400, 77]}, {"min_tokens": 1}]
    base = replace(PROCESSED, max_tokens=count, top_logprobs=9, ignore_eos=False)
    samplings = [replace(base, **each) for each in fields]
    with engine_on(where, wide_model(vocabulary)) as engine:
        answers = engine.generate_batch([PROMPT] * len(fields), samplings)
        for sampling, done in zip(samplings, answers, strict=True):
            rows = engine.logits(PROMPT + done.token_ids[:-1])[len(PROMPT) - 1 :].cpu()
            rows[: sampling.min_tokens, 1] = -math.inf
            for token, bias in sampling.logit_bias.items():
                rows[:, token] += bias
            if allowed := sampling.allowed_token_ids:
                rows[:, sorted(set(range(vocabulary)) - set(allowed))] = -math.inf
            for at, row in enumerate(rows):
                judged = torch.tensor(judged_probabilities(row, sampling)).log()
                assert done.logprobs[at] == pytest.approx(
                    judged[done.token_ids[at]].item(), abs=2e-5
                )
                values, tokens = judged.topk(min(9, int(judged.isfinite().sum())))
                assert list(done.top_logprobs[at]) == tokens.tolist()
                assert [*done.top_logprobs[at].values()] == pytest.approx(values.tolist(), abs=2e-5)
        greedy = engine.generate(PROMPT, base, temperature=0, logit_bias={8: 100})
        assert (greedy.logprobs, greedy.top_logprobs) == ([0] * count, [{8: 0}] * count)


@pytest.mark.parametrize("where", EXACT)
def test_scores_are_the_bits_that_were_sampled_in_either_mode(where):
    """The model suppresses a third of its tokens, which only raw log-probs count."""
    model = random_model(CASES["llama"])
    model.generation_config.suppress_tokens = list(range(20, 130))
    same = (lambda x: pytest.approx(x, abs=1e-5)) if where == "float32" else (lambda x: x)
    with engine_on(where, model) as engine:
        for count in (1, 20) if where == "gpu" else (1,):  # in the persistent kernel, and in passes
            raw, processed = (engine.generate_batch([[5]], s, count) for s in (HOT, PROCESSED))
            ids = [[5, *done.token_ids] for done in raw]
            assert ids == [[5, *done.token_ids] for done in processed]
            for temperature, samples in (None, raw), (0.7, processed):
                scores = engine.score(ids, temperature)
                assert scores == [same(done.logprobs) for done in samples]
        assert engine.score([5, 20], temperature=1) == [-math.inf]


def test_score_takes_text_or_ids_and_one_or_many(saved_llama):
    with engine_on("float32", saved_llama) as engine:
        ids = engine.encode("the quick fox")
        one = pytest.approx(engine.score(ids), abs=1e-5)
        assert engine.score("the quick fox") == engine.score(torch.tensor(ids)) == one
        assert engine.score(["the quick fox", ids, torch.tensor(ids), [5]]) == [one] * 3 + [[]]
        assert engine.score(torch.tensor([ids, ids])) == [one] * 2
        for wrong, named in (
            (([ids, [VOCABULARY]],), "sequence 1: the token id"),
            (([{"role": "user", "content": "a"}],), "a chat cannot be scored"),
            (([],), "empty"),
            ((ids, 0), "above 0"),
        ):
            with pytest.raises((TypeError, ValueError), match=named):
                engine.score(*wrong)


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("where", EXACT)
def test_stop_ids_end_an_answer_but_not_before_min_tokens(where, width):
    """Four samplings fit the persistent kernel, and twenty take passes."""
    with engine_on(where, model_of("llama"), launch=Launch(steps=3)) as engine:
        free = engine.generate(PROMPT, HOT, temperature=3)
        stop = free.token_ids[2]
        assert stop not in free.token_ids[:2]
        eager = Sampling(max_tokens=5, logit_bias={1: 100, 9: 80, 11: 60})
        samplings = [
            replace(HOT, temperature=3, stop_token_ids=[330, stop]),
            replace(eager, min_tokens=2),
            replace(eager, min_tokens=3, stop_token_ids=[9]),
            replace(eager, min_tokens=1, stop_token_ids=[9], ignore_eos=True),
        ]
        answers = engine.generate_batch([PROMPT] * 4 * width, samplings * width)
    expected = [free.token_ids[:3], [9, 9, 1], [11, 11, 11, 1], [1] * 5]
    assert [done.token_ids for done in answers] == expected * width
    assert [done.finish_reason for done in answers[:4]] == ["stop"] * 3 + ["length"]


def test_a_stop_id_is_left_out_of_the_text_like_an_end_token(saved_llama):
    with engine_on("float32", saved_llama) as engine:
        a, b = engine.tokenizer.encode("ab", special_tokens=False)
        asked = Sampling(logit_bias={a: 80, b: 100}, stop_token_ids=[b], min_tokens=2)
        assert engine.generate([5], asked).text == "aa"
        assert engine.generate([5], asked, include_stop=True).text == "aab"
        assert (
            engine.generate([5], asked, stop="a", min_tokens=4, stop_token_ids=[b]).text == "aaaa"
        )
        done = engine.generate([5], logit_bias={a: 100}, stop="aa", min_tokens=4)
        assert (done.text, len(done.token_ids)) == ("aaa", 5)


@given(st.lists(st.text("ab", min_size=1, max_size=3), max_size=9), st.integers(0, 9), st.data())
def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(pieces, least, data):
    stops = data.draw(st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=2))
    stream = TextStream(lambda ids: "".join(pieces[i] for i in ids), stops, min_tokens=least)
    text = stream.extend(list(range(len(pieces))))[0] + stream.flush()
    expected, spared = "".join(pieces), len("".join(pieces[:least]))
    for count in range(least + 1, len(pieces) + 1):
        so_far = "".join(pieces[:count])
        starts = (so_far.find(stop, max(0, spared + 1 - len(stop))) for stop in stops)
        if found := [at for at in starts if at >= 0]:
            expected = so_far[: min(found)]
            break
    assert text == expected


@pytest.mark.parametrize(("context", "pool"), [(40, 4096), (512, 48)])
def test_without_max_tokens_an_answer_runs_as_far_as_there_is_room(context, pool):
    with Engine(Ledger(context, pool), None) as engine:
        done = engine.generate([5, 6], max_tokens=None, ignore_eos=True, top_k=-1)
    assert (len(done.token_ids), done.finish_reason) == (min(context, pool) - 2, "length")


def test_lists_of_ids_may_be_any_collection():
    asked = Sampling(stop_token_ids={3, 2}, allowed_token_ids=torch.tensor([9, 4, 9]), top_k=-1)
    assert asked == Sampling(stop_token_ids=[2, 3], allowed_token_ids=range(4, 10, 5))
    assert len({asked, replace(asked)}) == 1


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"stop_token_ids": 5}, "stop_token_ids must be a list"),
        ({"stop_token_ids": range(65)}, "64 ids at most"),
        ({"stop_token_ids": [VOCABULARY]}, "stop_token_ids must be from 0 to 330"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids must be at least 0"),
        ({"allowed_token_ids": [VOCABULARY]}, "allowed_token_ids must be from 0 to 330"),
        ({"allowed_token_ids": []}, "allows no token"),
        ({"allowed_token_ids": [1, 4], "stop_token_ids": [4], "min_tokens": 1}, "before min_tok"),
        ({"allowed_token_ids": [4], "regex": "a"}, "allowed_token_ids cannot be used together"),
        ({"min_tokens": 1, "choices": ["a"]}, "min_tokens cannot be used together"),
        ({"min_tokens": 257}, "more than max_tokens=256"),
        ({"logprobs_mode": "processed_logprobs"}, "one of 'raw', 'processed'"),
        ({"top_k": -2}, "top_k must be at least -1"),
    ],
)
def test_bad_fields_are_named(fields, named):
    with Engine(Ledger(), None) as engine, pytest.raises((TypeError, ValueError), match=named):
        engine.generate([5], **fields)
