"""Steps of more rows than the persistent kernel takes have its bits."""

import random
from dataclasses import replace

import pytest

from rooftop import Engine, Launch, Sampling
from rooftop.engine import capacity

from ..checkpoints import CASES, MORE_CASES, WIDE_CASES, model_of, random_ids
from ..emulator import EMULATED, GPU, KERNELS, SLOW_KERNELS, on_kernels
from .executors import Ledger, engine_on, executor_of, poison, widths_of
from .test_penalties import FIELDS
from .test_same_bits import SAMPLINGS, alone, requests_of


def passes_repeated(engine, monkeypatch):
    """Counts the wide steps, so that a test knows that it took some."""
    passes, count = executor_of(engine)._passes, []
    monkeypatch.setattr(passes, "repeat", lambda repeat=passes.repeat: count.append(repeat()))
    return count


@pytest.mark.parametrize(
    ("where", "case", "weight_format"),
    [
        *on_kernels([("llama", "bf16"), ("gemma4-e2b", "bf16")], [EMULATED]),
        pytest.param("small", "qwen3-moe", "nf4", marks=EMULATED.marks),
        *on_kernels([(case, "auto") for case in (*CASES, *MORE_CASES, *WIDE_CASES)], [GPU]),
        *on_kernels([("wide-moe", "fp8"), ("wide", "nf4")], [GPU]),
    ],
)
def test_a_wide_batch_gets_its_solo_answers(where, case, weight_format, monkeypatch):
    lengths = [1 + 67 * i % 700 for i in range(90)] if where == "gpu" else [1, 2] * 8 + [1, 3]
    prompts, samplings = requests_of(lengths, 40 if where == "gpu" else 2)
    compared = slice(None, None, 1 if where == "gpu" else 4)
    options = {"weight_format": weight_format, "kv_tokens": 60_000 if where == "gpu" else 2048}
    options["max_context"] = 800
    with engine_on(where, model_of(case), **options) as engine:
        expected = alone(engine, prompts[compared], samplings[compared])
        poison(engine)
        repeats = passes_repeated(engine, monkeypatch)
        assert engine.generate_batch(prompts, samplings)[compared] == expected
        assert repeats


@pytest.mark.parametrize("where", SLOW_KERNELS)
def test_every_option_works_at_every_width(where):
    options = [*FIELDS, *SAMPLINGS, {"prompt_logprobs": True, "top_logprobs": 2}]
    count, base = 1024 if where == "gpu" else 18, Sampling(logprobs=True)
    prompts = [random_ids(1 + i % 5, i) for i in range(count)]
    samplings = [
        replace(base, seed=i, max_tokens=3 + i % 11 * (where == "gpu"), **options[i % len(options)])
        for i in range(count)
    ]
    with engine_on(where, model_of("llama"), max_sequences=count, kv_tokens=64 * count) as engine:
        expected = alone(engine, prompts, samplings)
        for size in (17, 32, 33, 64, 65, 300, 1024) if where == "gpu" else (18,):
            poison(engine)
            assert engine.generate_batch(prompts[:size], samplings[:size]) == expected[:size]


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("attended", [capacity.ATTENDED_TOKENS, 1])
def test_samples_of_a_prompt_that_crosses_a_span(where, attended, monkeypatch):
    """They share its pages. Where a pass lacks the room for all their spans, some must wait."""
    monkeypatch.setattr(capacity, "ATTENDED_TOKENS", attended)
    prompt = random_ids(1000 if where == "gpu" else 129)
    samplings = [Sampling(max_tokens=3, temperature=1, seed=n, logprobs=True) for n in range(18)]
    options = {"prefix_cache": True, "max_sequences": 18, "kv_tokens": len(prompt) + 700}
    with engine_on(where, model_of("qwen3-wide-heads"), **options) as engine:
        expected = alone(engine, [prompt] * 3, samplings[::8])
        assert engine.generate_batch([prompt] * 18, samplings)[::8] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["wide", "wide-gemma"])
def test_mixed_requests_with_cancels_on_a_small_pool_get_their_solo_answers(case):
    chance, stems = random.Random(0), [random_ids(300, stem) for stem in range(5)]
    options = [*FIELDS, *SAMPLINGS]
    prompts = [
        chance.choice(stems)[: chance.choice([0, 0, 0, 40, 300])]
        + random_ids(chance.randint(1, 30), number)
        for number in range(2000)
    ]
    # The last ones outgrow the pool.
    ends = [{"max_tokens": chance.randint(1, 60)} for _ in prompts[150:]]
    ends += [{"max_tokens": 300, "ignore_eos": True}] * 150
    samplings = [
        Sampling(seed=n, logprobs=True, **end, **chance.choice(options))
        for n, end in enumerate(ends)
    ]
    with engine_on("gpu", model_of(case)) as roomy:
        expected = alone(roomy, prompts, samplings)
    with engine_on("gpu", model_of(case), prefix_cache=True, kv_tokens=21_000) as engine:
        widths = widths_of(engine)
        generations = [engine.submit([p], s) for p, s in zip(prompts, samplings, strict=True)]
        for number, (generation, solo) in enumerate(zip(generations, expected, strict=True)):
            if number % 7 == 0 and (ahead := number + chance.randint(1, 300)) < len(prompts):
                generations[ahead].cancel()
            pieces = list(generation)
            assert not pieces or [t for piece in pieces for t in piece.token_ids] == solo.token_ids
            assert not pieces or [p for piece in pieces for p in piece.logprobs] == solo.logprobs
        assert max(widths) == 256
        assert engine.stats().preemptions > 0


@pytest.mark.parametrize("sequences", [1, 3, 40])
def test_max_sequences_bounds_a_step(sequences):
    prompts = [[token] for token in range(50)]
    with Engine(Ledger(sequences=sequences), None) as engine:
        engine.generate_batch(prompts, Sampling(max_tokens=5, ignore_eos=True))
        assert executor_of(engine).widest == engine.max_sequences == sequences


@pytest.mark.parametrize("bad", [0, 1025, 2.0])
def test_a_bad_max_sequences_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="max_sequences must be"):
        Engine.from_pretrained(model_of("llama"), "cpu", launch=Launch(), max_sequences=bad)


@pytest.mark.parametrize("where", KERNELS)
def test_a_run_of_passes_starts_to_fold_when_a_row_reaches_its_second_span(where, monkeypatch):
    """A span of this model has 128 positions."""
    prompts = [random_ids(127), *([token] for token in range(17))]
    sampling = Sampling(max_tokens=4, ignore_eos=True, logprobs=True, seed=0)
    with engine_on(where, model_of("qwen3-wide-heads")) as engine:
        expected = engine.generate(prompts[0], sampling)
        poison(engine)
        repeats = passes_repeated(engine, monkeypatch)
        assert engine.generate_batch(prompts, sampling)[0] == expected
        assert len(repeats) == 3
