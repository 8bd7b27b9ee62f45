import collections
import functools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rooftop import Sampling
from rooftop.engine.reference.sampling import gumbel_noise, kept_tokens, sample

from ..checkpoints import CASES, model_of, random_ids, random_model
from ..emulator import GPU, KERNELS
from .executors import EVERYWHERE, engine_on

FILTERS = [
    {"temperature": 1.0},
    {"temperature": 3.0, "top_k": 7},
    {"temperature": 1.7, "top_p": 0.6},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 2.5, "top_k": 40, "top_p": 0.5},
    {"temperature": 2.5, "top_k": 90, "top_p": 0.95, "min_p": 0.15},
]


def judged_probabilities(logits, sampling):
    """By transformers' own filters."""
    scores = logits.double().cpu()[None] / sampling.temperature
    scores = TopKLogitsWarper(sampling.top_k or len(logits))(None, scores)
    scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    return MinPLogitsWarper(sampling.min_p)(None, scores)[0].softmax(0).numpy()


@functools.cache
def wide_model(vocabulary):
    return random_model(CASES["llama"] | {"vocab_size": vocabulary, "num_hidden_layers": 1})


@pytest.mark.parametrize("fields", FILTERS, ids=str)
def test_filters_keep_what_transformers_keeps(fields):
    sampling = Sampling(**fields)
    for seed in range(20):
        logits = 3 * torch.randn(500, generator=torch.Generator().manual_seed(seed)).double()
        kept = kept_tokens((logits - logits.max()) / sampling.temperature, sampling)
        assert kept.tolist() == (judged_probabilities(logits, sampling) > 0).tolist()


@pytest.mark.parametrize("where", ["float32", GPU])
@pytest.mark.parametrize("fields", FILTERS, ids=str)
def test_the_distribution(where, fields):
    count, prompt = 2000, [7]
    with engine_on(where, wide_model(331)) as engine:
        expected = count * judged_probabilities(engine.logits(prompt)[0], Sampling(**fields))
        samplings = [Sampling(max_tokens=1, seed=seed, **fields) for seed in range(count)]
        drawn = [done.token_ids[0] for done in engine.generate_batch([prompt] * count, samplings)]
    seen = np.bincount(drawn, minlength=len(expected))
    assert seen[expected == 0].sum() == 0
    bins = np.unique(np.where(expected >= 5, np.arange(len(expected)), -1), return_inverse=True)[1]
    seen, expected = np.bincount(bins, seen), np.bincount(bins, expected)
    assert stats.chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("where", KERNELS)
def test_the_kernel_draws_the_tokens_of_the_reference(where):
    """On a flat distribution, where a threshold that is a little off changes the sample."""
    vocabulary, count = (151_936, 12) if where == "gpu" else (2500, 3)
    prompt = random_ids(1)
    flat = [{"temperature": 30.0, "top_k": k} for k in (1, 2, 3, 1000)]
    flat += [{"temperature": 30.0, "top_p": p} for p in (3 / vocabulary, 0.3, 0.999)]
    flat += [{"temperature": 30.0, "top_k": 9, "top_p": 0.4}, {"temperature": 0.0, "top_k": 5}]
    samplings = [
        Sampling(seed=2**64 - 1 - i, max_tokens=count, logprobs=True, ignore_eos=True, **fields)
        for i, fields in enumerate(FILTERS + flat)
    ]
    with engine_on(where, wide_model(vocabulary)) as engine:
        completions = engine.generate_batch([prompt] * len(samplings), samplings)
        for sampling, done in zip(samplings, completions, strict=True):
            logits = engine.logits(prompt + done.token_ids[:-1])
            expected = [
                sample(row, sampling, done.seed, prompt, done.token_ids[:at])
                for at, row in enumerate(logits)
            ]
            assert done.token_ids == [each.token for each in expected], sampling
            raw = logits.double().log_softmax(-1)[range(count), done.token_ids]
            assert done.logprobs == pytest.approx(raw.tolist(), abs=1e-5)


def test_noise_is_finite_gumbel_and_independent():
    noise = gumbel_noise(0, 0, 1 << 20)
    assert noise.isfinite().all()
    assert stats.kstest(noise, "gumbel_r").pvalue > 1e-3
    assert torch.equal(gumbel_noise(0, 0, 100), noise[:100])
    others = [gumbel_noise(seed, at, 1 << 20) for seed, at in ((1, 0), (0, 1), (1 << 32, 0))]
    correlations = torch.stack([noise, noise.roll(1), *others]).corrcoef().triu(1)
    assert correlations.abs().max() < 0.005


def test_a_filter_that_keeps_the_sample_does_not_change_it():
    logits = torch.randn(200, generator=torch.Generator().manual_seed(0))
    free, filtered = Sampling(temperature=1), Sampling(temperature=1, top_p=0.7)
    kept = kept_tokens(logits - logits.max(), filtered)
    outcomes = collections.Counter()
    for seed in range(200):
        token = sample(logits, free, seed, [0])[0]
        outcomes[bool(kept[token]), sample(logits, filtered, seed, [0])[0] == token] += 1
    assert outcomes.keys() == {(True, True), (False, False)}


@pytest.mark.parametrize("where", EVERYWHERE)
def test_extreme_settings(where):
    def run(*fields):
        samplings = [Sampling(max_tokens=5, seed=3, ignore_eos=True, **f) for f in fields]
        return [done.token_ids for done in engine.generate_batch([[9, 4]] * len(fields), samplings)]

    with engine_on(where, model_of("qwen2")) as engine:
        greedy, *like_greedy = run(
            {},
            {"temperature": 5e-324},
            {"temperature": 1e-30, "top_p": 0.5},
            {"temperature": 5, "top_p": 0},
            {"temperature": 5, "top_k": 1},
            {"temperature": 5, "min_p": 1},
        )
        assert like_greedy == [greedy] * 5
        plain, huge_k, hottest = run(
            {"temperature": 5}, {"temperature": 5, "top_k": 10**30}, {"temperature": 1e308}
        )
        assert plain == huge_k != greedy
        assert hottest == [int(gumbel_noise(3, 1 + i, 331).argmax()) for i in range(5)]


@pytest.mark.parametrize("where", EVERYWHERE)
def test_equal_logits_stay_together_and_greedy_takes_the_first(where):
    model = random_model(CASES["llama"])
    model.model.norm.weight.zero_()
    with engine_on(where, model) as engine:
        done = engine.generate([5], max_tokens=1, logprobs=True)
        assert (done.token_ids, done.logprobs) == ([0], [pytest.approx(-math.log(331))])
        done = engine.generate([5], max_tokens=1, temperature=1, top_k=2, top_p=0.1, seed=8)
        assert done.token_ids == [int(gumbel_noise(8, 0, 331).argmax())]


@pytest.mark.parametrize("where", EVERYWHERE)
def test_an_unseeded_request_reports_its_seed(where):
    sampling = Sampling(temperature=5, max_tokens=6, ignore_eos=True)
    with engine_on(where, model_of("llama")) as engine:
        first, second = engine.generate_batch([[5], [5]], sampling)
        assert first.seed != second.seed
        assert first.token_ids != second.token_ids
        done = engine.generate([5], sampling)
        assert engine.generate([5], sampling, seed=done.seed) == done
