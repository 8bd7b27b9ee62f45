"""The kernel's promise. Log-probs stand for logits where tokens are generated: each one depends on
every bit of the chosen and the largest logit, and on the sum over all others."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from rooftop import Launch, Sampling

from ..checkpoints import CASES, model_of, random_ids, random_model
from ..emulator import GPU, KERNELS, on_kernels
from .executors import engine_on, executor_of, layers_of, poison

SAMPLINGS = [
    {},
    {"temperature": 1.0},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 0.7, "top_k": 12},
    {"temperature": 2.0, "top_k": 50, "top_p": 0.9, "min_p": 0.02},
]


def requests_of(lengths, max_tokens):
    prompts = [random_ids(length, seed) for seed, length in enumerate(lengths)]
    base = Sampling(ignore_eos=True, logprobs=True)
    samplings = [
        replace(base, seed=i, max_tokens=max_tokens + i % 3, **SAMPLINGS[i % len(SAMPLINGS)])
        for i in range(len(prompts))
    ]
    return prompts, samplings


def alone(engine, prompts, samplings):
    return list(map(engine.generate, prompts, samplings))


@pytest.mark.parametrize(
    ("where", "case"),
    [*on_kernels(["llama"]), *on_kernels(["wide-moe", "wide-experts", "wide-gemma"], [GPU])],
)
def test_every_batch_size(where, case):
    prompts, samplings = requests_of([1 + i % 4 for i in range(17)], 30 if where == "gpu" else 2)
    with engine_on(where, model_of(case)) as engine:
        expected = alone(engine, prompts, samplings)
        for size in range(1, 18):
            poison(engine)
            assert engine.generate_batch(prompts[-size:], samplings[-size:]) == expected[-size:]


@pytest.mark.parametrize(
    ("where", "case"), [*on_kernels(["qwen3"]), *on_kernels(["qwen3-moe", "gemma4-e2b"], [GPU])]
)
@pytest.mark.parametrize(
    "launch",
    [
        Launch(steps=1),
        Launch(steps=3, chunk=5),
        Launch(chunk=1),
        Launch(chunk=9, blocks=1),
        Launch(blocks=2),
        Launch(per_phase=True),
    ],
    ids=repr,
)
def test_no_launch_changes_a_bit(where, case, launch):
    prompts, samplings = requests_of([20, 3, 7, 1, 2], 4)
    ids = random_ids(300 if where == "gpu" else 35)
    results = []
    for chosen in (None, launch):
        with engine_on(where, model_of(case), launch=chosen) as engine:
            poison(engine)
            results.append((engine.generate_batch(prompts, samplings), engine.logits(ids)))
    assert results[0][0] == results[1][0]
    assert torch.equal(results[0][1], results[1][1])


@pytest.mark.parametrize("where", KERNELS)
def test_generated_tokens_have_the_bits_of_prompt_tokens(where):
    """Across the end of a page and of a span."""
    prompt, sampling = random_ids(124), Sampling(temperature=1, seed=5, logprobs=True, max_tokens=7)
    with engine_on(where, model_of("qwen3-wide-heads")) as engine:
        whole = engine.generate(prompt, sampling, ignore_eos=True)
        for done in (3, 5):
            rest = engine.generate(
                prompt + whole.token_ids[:done], sampling, ignore_eos=True, max_tokens=7 - done
            )
            assert (rest.token_ids, rest.logprobs) == (
                whole.token_ids[done:],
                whole.logprobs[done:],
            )


@pytest.mark.parametrize("where", ["torch", *KERNELS])
def test_pages_full_of_nan_act_like_zeroed_ones(where):
    prompts, samplings = requests_of([1, 15, 17, 33], 3)
    with engine_on(where, model_of("qwen3")) as engine:
        with torch.inference_mode():
            for layer in layers_of(engine):
                layer.zero_()
        expected = engine.generate_batch(prompts, samplings)
        poison(engine)
        assert engine.generate_batch(prompts, samplings) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["llama3", "qwen3", "qwen3-wide-heads"])
def test_lengths_on_both_sides_of_every_page_and_span(case):
    ids = random_ids(1100)
    with engine_on("gpu", model_of(case)) as engine:
        whole = engine.logits(ids)
        page = executor_of(engine).page_tokens
        lengths = [edge + side for edge in range(page, len(ids), page) for side in (-1, 0, 1)]
        poison(engine)
        for length in lengths:
            assert torch.equal(engine.logits(ids[:length]), whole[:length]), length
        firsts = engine.generate_batch([ids[:n] for n in lengths], Sampling(max_tokens=1))
        assert [f.token_ids[0] for f in firsts] == [whole[n - 1].argmax().item() for n in lengths]
        executor_of(engine).configure(Launch(chunk=1))
        assert torch.equal(engine.logits(ids), whole)


@pytest.mark.gpu
def test_hundreds_of_repeats_under_changing_load():
    """The model is wide enough to give every block work, and to go round the ring in each phase."""
    wide = {"hidden_size": 1152, "intermediate_size": 4200, "num_key_value_heads": 4}
    model = random_model(CASES["qwen3"] | wide | {"vocab_size": 20011})
    prompts, samplings = requests_of([3, 250, 17, 64, 1, 31, 255, 90] * 3, 12)
    chance = random.Random(0)
    with engine_on("gpu", model) as engine, ThreadPoolExecutor(1) as neighbour:
        expected = alone(engine, prompts, samplings)
        ids, most_blocks = random_ids(270), executor_of(engine).kernel.blocks
        logits = engine.logits(ids)
        for _ in range(300):
            poison(engine)
            launch = Launch(
                steps=chance.choice([None, 7]),
                chunk=chance.choice([None, 100, 16, 5]),
                blocks=chance.choice([None, None, chance.randint(15, most_blocks)]),
            )
            executor_of(engine).configure(launch)
            picked = chance.sample(range(len(prompts)), chance.randint(1, 20))
            beside = neighbour.submit(engine.logits, ids)
            batch = [prompts[i] for i in picked], [samplings[i] for i in picked]
            assert engine.generate_batch(*batch) == [expected[i] for i in picked], launch
            assert torch.equal(beside.result(), logits), launch
