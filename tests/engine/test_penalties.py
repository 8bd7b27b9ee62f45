"""The bias, the penalties and top log-probs."""

from dataclasses import replace

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from rooftop import Launch, Sampling
from rooftop.engine.reference.sampling import adjust, history_of, likeliest_tokens, sample

from ..checkpoints import CASES, model_of, random_ids, random_model
from ..emulator import KERNELS, SLOW_KERNELS
from .executors import engine_on, executor_of, poison
from .test_sampling import wide_model

PROMPT = [7, 8, 7]
FEW = {7: 30, 9: 29.5, 11: 29, 330: 28}  # so that tokens repeat, and the counts decide
FIELDS = [
    {"logit_bias": FEW, "frequency_penalty": 2, "top_logprobs": 1},
    {"logit_bias": FEW, "presence_penalty": 2},
    {"logit_bias": FEW, "repetition_penalty": 1.3, "temperature": 0.5, "top_k": 2},
    {"repetition_penalty": 0.05, "frequency_penalty": -1, "temperature": 2, "top_p": 0.7},
    {"logit_bias": {5: 9}, "presence_penalty": 1, "temperature": 1, "top_logprobs": 20},
    {"top_logprobs": 20},
    {"temperature": 1},
]


def samplings_of(max_tokens):
    base = Sampling(max_tokens=max_tokens, ignore_eos=True, logprobs=True)
    return [replace(base, seed=seed, **fields) for seed, fields in enumerate(FIELDS)]


def test_the_rule_is_that_of_transformers_and_of_openai():
    logits, generated = torch.linspace(-3, 3, 12), [1, 10, 10, 10, 2]

    def adjusted(**fields):
        sampling = Sampling(**fields)
        return adjust(logits, sampling, history_of(sampling, [0, 2, 11], generated, 12))

    seen = torch.tensor([[0, 2, 11, *generated]])
    expected = RepetitionPenaltyLogitsProcessor(1.7)(seen, logits[None].clone())[0]
    torch.testing.assert_close(adjusted(repetition_penalty=1.7), expected)
    change = adjusted(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: -4}) - logits
    assert change.tolist() == pytest.approx([0, -0.75, -0.75, -4, 0, 0, 0, 0, 0, 0, -1.25, 0])


def test_ties_rank_by_id():
    logits = torch.tensor([-1.0, -0.0, 2.0, 0.0, -torch.inf, 2.0, -3.0])
    assert likeliest_tokens(logits, 20).tolist() == [2, 5, 1, 3, 0, 6, 4]


@pytest.mark.parametrize("where", ["float32", *KERNELS])
def test_an_executor_follows_the_rule_and_keeps_logprobs_raw(where):
    vocabulary, count = (151_936, 40) if where == "gpu" else (2500, 4)
    with engine_on(where, wide_model(vocabulary)) as engine:
        first = engine.logits(PROMPT)[-1]
        close = {token: bias - first[token].item() for token, bias in FEW.items()}
        samplings = samplings_of(count)
        samplings[:3] = (replace(sampling, logit_bias=close) for sampling in samplings[:3])
        answers = engine.generate_batch([PROMPT] * len(samplings), samplings)
        for sampling, done in zip(samplings, answers, strict=True):
            logits = engine.logits(PROMPT + done.token_ids[:-1])[len(PROMPT) - 1 :].cpu()
            for at, row in enumerate(logits):
                assert (
                    done.token_ids[at]
                    == sample(row, sampling, done.seed, PROMPT, done.token_ids[:at]).token
                )
            raw = logits.double().log_softmax(-1)
            assert done.logprobs == pytest.approx(
                raw[range(count), done.token_ids].tolist(), abs=1e-4
            )
            if sampling.top_logprobs:
                values, tokens = raw.sort(descending=True, stable=True)
                ranked = torch.tensor([list(top.values()) for top in done.top_logprobs]).double()
                assert [list(top) for top in done.top_logprobs] == tokens[
                    :, : ranked.shape[1]
                ].tolist()
                torch.testing.assert_close(
                    ranked, values[:, : sampling.top_logprobs], atol=1e-4, rtol=0
                )
    assert all(len(set(done.token_ids)) > 1 for done in answers[:3])  # the bias alone gives one


@pytest.mark.parametrize("where", SLOW_KERNELS)
def test_no_batch_or_launch_changes_a_bit(where):
    samplings = samplings_of(60 if where == "gpu" else 3)
    with engine_on(where, wide_model(151_936 if where == "gpu" else 331)) as engine:
        alone = [engine.generate(PROMPT, sampling) for sampling in samplings]
        for launch in (Launch(), Launch(steps=1, blocks=2), Launch(per_phase=True)):
            executor_of(engine).configure(launch)
            poison(engine)
            assert engine.generate_batch([PROMPT] * len(alone), samplings) == alone


@pytest.mark.parametrize("where", SLOW_KERNELS)
def test_preemption_changes_no_bit(where):
    """Five pages of 16 positions, and two sequences that both grow into a third."""
    prompts, samplings = [random_ids(29, seed) for seed in range(2)], samplings_of(6)[:2]
    samplings[1] = replace(samplings[0], presence_penalty=0.5, top_logprobs=3)
    with engine_on(
        where, model_of("qwen3-wide-heads"), kv_tokens=80, launch=Launch(steps=1)
    ) as engine:
        alone = list(map(engine.generate, prompts, samplings))
        assert engine.generate_batch(prompts, samplings) == alone
        assert engine._worker.policy.preemptions == 1


@pytest.mark.parametrize("where", SLOW_KERNELS)
def test_a_prompts_logprobs_are_those_that_it_was_sampled_with(where):
    with engine_on(where, model_of("llama")) as engine:
        done = engine.generate([5], temperature=1, max_tokens=4, top_logprobs=20, ignore_eos=True)
        ids = [5, *done.token_ids]
        scored = engine.generate(ids, max_tokens=0, prompt_logprobs=True, top_logprobs=20)
    assert (scored.prompt_logprobs, scored.prompt_top_logprobs) == (
        done.logprobs,
        done.top_logprobs,
    )
    assert (scored.token_ids, scored.finish_reason) == ([], "length")


@pytest.mark.parametrize("where", ["torch", *SLOW_KERNELS])
def test_equal_logits_and_a_vocabulary_below_the_count(where):
    model = random_model(CASES["llama"] | {"vocab_size": 13})
    model.model.norm.weight.zero_()
    with engine_on(where, model) as engine:
        done = engine.generate([5], max_tokens=2, top_logprobs=20, logit_bias={0: -1, 1: -1})
        assert (done.token_ids, [list(top) for top in done.top_logprobs]) == (
            [2, 2],
            [[*range(13)]] * 2,
        )
        with pytest.raises(ValueError, match="logit_bias key must be from 0 to 12, not 13"):
            engine.generate([5], logit_bias={13: 1})
    model.model.norm.weight[0] = torch.nan
    with engine_on(where, model) as engine, pytest.raises(RuntimeError, match="NaN or infinite"):
        engine.generate([5], top_logprobs=2, presence_penalty=1)
