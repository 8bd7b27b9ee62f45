"""Masks in the executors: every answer fits its form, and no delay or neighbour changes a bit."""

import asyncio
import json
import random
import re
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import jsonschema
import pytest

from rooftop import Engine, Launch, Sampling
from rooftop.bench.serve import word_tokenizer
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.cuda.sampler import masks
from rooftop.engine.loading import load
from rooftop.engine.reference.sampling import sample
from rooftop.engine.text.constraints import constraints_of
from rooftop.engine.text.grammars import Matcher, plain_grammar

from ..checkpoints import model_of, random_ids
from ..emulator import GPU, KERNELS, on_kernels
from ..serve.servers import ledger_engine, tokenizer_with
from .executors import TARGETS, eventually, executor_of, free_pages, poison
from .schemas import random_schema
from .test_overlap import QUEUEING, widened
from .test_sampling import wide_model

PROMPT = [7, 8, 7]
DIGITS = Sampling(regex="[0-9]{3}", max_tokens=50, temperature=1, seed=0, top_logprobs=2)
FREE = Sampling(max_tokens=4, temperature=1, seed=1, logprobs=True, ignore_eos=True)


def engine_on(where, model=None, tokenizer=None, **options):
    executor = load(open_checkpoint(model or model_of("llama")), TARGETS[where](), **options)
    return Engine(executor, tokenizer or tokenizer_with(), prefix_cache=False)


def until_a_miss(engine, chance):
    """Holds some answers back until a step has gone without, or none is running."""

    def hook():
        desk, before = engine._worker.executor._masks._desk, engine.stats().late_masks
        if chance.random() < 0.6:
            eventually(lambda: engine.stats().late_masks > before or not desk.is_awake)

    return hook


@pytest.mark.parametrize("where", ["torch", *KERNELS])
def test_every_finished_answer_fits_its_random_schema(where):
    count, depth = {"torch": (24, 2), "emulated": (3, 1), "gpu": (200, 3)}[where]
    schemas = [random_schema(seed, depth) for seed in range(count)]
    base = Sampling(max_tokens=2000, temperature=1)
    if where == "emulated":  # where every token is dear
        blanks = [tokenizer_with().encode(blank, False)[0] for blank in " \t\r\n"]
        base = replace(base, logit_bias=dict.fromkeys(blanks, -100))
    samplings = [replace(base, json_schema=s, seed=seed) for seed, s in enumerate(schemas)]
    with engine_on(where) as engine:
        answers = engine.generate_batch([PROMPT] * count, samplings)
        if where == "gpu":  # the batch went through passes, and these through the persistent kernel
            assert [engine.generate(PROMPT, each) for each in samplings[:40]] == answers[:40]
    for schema, answer in zip(schemas, answers, strict=True):
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(answer.text), schema)


@pytest.mark.parametrize("where", ["torch", *KERNELS])
def test_masks_follow_the_rule_and_leave_a_token_under_any_filter(where):
    """The vocabulary is no multiple of 32, and goes beyond the tokenizer's."""
    size = 151_931 if where == "gpu" else 2500
    tokenizer = word_tokenizer(size - 100)
    (masked,) = tokenizer.encode("x")
    fields = [
        {"temperature": 0, "logit_bias": {masked: 100, size - 1: 100}},
        {"top_k": 1},
        {"top_k": 2000, "top_p": 1e-6},
        {"min_p": 0.5, "presence_penalty": 2, "top_logprobs": 3},
        {},
    ]
    base = Sampling(regex="( [a-z]*[aeiou]){2}", temperature=1, max_tokens=3, logprobs=True)
    samplings = [replace(base, seed=seed, **each) for seed, each in enumerate(fields)]
    samplings[0] = replace(samplings[0], regex="( [a-w]+){2}")
    with engine_on(where, wide_model(size), tokenizer) as engine:
        answers = engine.generate_batch([PROMPT] * len(fields), samplings)
        for sampling, done in zip(samplings, answers, strict=True):
            matcher = engine._frontend.compiler.compile(plain_grammar(constraints_of(sampling)))
            logits = engine.logits(PROMPT + done.token_ids[:-1])[len(PROMPT) - 1 :].cpu()
            assert masked not in done.token_ids
            assert max(done.token_ids) < tokenizer.size
            for at, (row, token) in enumerate(zip(logits, done.token_ids, strict=True)):
                matcher.follow(before := done.token_ids[:at], at)
                allowed = matcher.allowed(size)
                assert allowed[token]
                if where != "torch":  # whose logits depend on the batch
                    expected = sample(row, sampling, done.seed, PROMPT, before, (), allowed)
                    assert token == expected.token
                    assert done.logprobs[at] == pytest.approx(expected.logprob, abs=1e-4)


@pytest.mark.parametrize(("where", "narrow_rows"), on_kernels([16, 1], QUEUEING))
def test_late_masks_neighbours_and_reused_slots_change_no_bit(where, narrow_rows, before_masks):
    held = replace(DIGITS, regex="[0-9]{40}") if where == "gpu" else DIGITS
    prompts = [random_ids(40), PROMPT, PROMPT, [9]]
    samplings = [held, FREE, replace(held, seed=2, presence_penalty=1), replace(held, seed=3)]
    with engine_on(where, max_sequences=3) as engine:
        alone = list(map(engine.generate, prompts, samplings))
        poison(widened(engine, narrow_rows))
        late = engine.stats().late_masks
        before_masks.append(until_a_miss(engine, random.Random(1)))
        assert engine.generate_batch(prompts, samplings) == alone
        assert engine.stats().late_masks > late
    assert re.fullmatch(held.regex, alone[0].text)


@pytest.mark.parametrize("where", [pytest.param("lagging", marks=QUEUEING[0].marks), GPU])
def test_a_matcher_survives_preemption(where, before_masks):
    """Three pages of 64 positions, and two sequences that both grow into a second."""
    prompts = [random_ids(62, seed) for seed in range(2)]
    samplings = [replace(DIGITS, regex="[0-9][a-f][0-9][A-F]", seed=seed) for seed in range(2)]
    with engine_on(where, kv_tokens=192, launch=Launch(steps=1)) as engine:
        alone = list(map(engine.generate, prompts, samplings))
        before_masks.append(until_a_miss(engine, random.Random(0)))
        assert engine.generate_batch(prompts, samplings) == alone
        assert engine.stats().preemptions


@pytest.mark.parametrize(("where", "narrow_rows"), on_kernels([16, 1], QUEUEING))
def test_a_stuck_thread_holds_up_only_constrained_requests(
    where, narrow_rows, before_masks, monkeypatch
):
    released = threading.Event()
    with engine_on(where, launch=Launch(steps=2), max_sequences=2) as engine:
        expected, pages = engine.generate_batch([PROMPT] * 2, [DIGITS, FREE]), free_pages(engine)
        widened(engine, narrow_rows), before_masks.append(released.wait)
        cancelled = engine.submit([PROMPT], replace(DIGITS, regex="[a-z]{3}"))
        assert engine.generate(PROMPT, FREE) == expected[1]
        cancelled.cancel()
        with (
            monkeypatch.context() as patch,
            pytest.raises(TimeoutError, match="mask was not ready"),
        ):
            patch.setattr(masks, "TIMEOUT_SECONDS", 0), engine.generate(PROMPT, DIGITS)
        assert free_pages(engine) == pages
        late, heir = engine.stats().late_masks, engine.submit([PROMPT], DIGITS)
        eventually(lambda: engine.stats().late_masks > late)
        released.set()  # now the cancelled request's mask lands in the slot
        assert heir._collect() == expected[:1]


@pytest.mark.parametrize("where", QUEUEING)
def test_an_event_loop_yields_the_gil_only_while_masks_are_due(where, before_masks, monkeypatch):
    yields, released = [], threading.Event()

    def sleep(seconds):
        yields.append(seconds) if seconds == masks.YIELD_SECONDS else time.sleep(seconds)

    async def read():
        return [piece async for piece in other.submit([PROMPT], FREE)]

    monkeypatch.setattr(masks, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))
    with engine_on(where) as engine, ledger_engine() as other:
        asyncio.run(read())
        assert not yields
        before_masks.append(released.wait)
        held = engine.submit([PROMPT], DIGITS)
        eventually(lambda: asyncio.run(read()) and yields)
        released.set(), held.cancel()


@pytest.mark.parametrize("where", ["torch", *KERNELS])
def test_a_broken_matcher_fails_its_own_request_and_never_stops_it(where, monkeypatch):
    follow = Matcher.follow
    monkeypatch.setattr(Matcher, "follow", lambda self, _, end: follow(self, [0], end))
    with engine_on(where) as engine:
        broken, sound = engine.submit([PROMPT], DIGITS), engine.submit([PROMPT], FREE)
        with pytest.raises(RuntimeError, match="the constraint failed midway"):
            list(broken)
        assert sound._collect()[0].finish_reason == "length"
        assert engine.stats().fault is None


@pytest.mark.parametrize("where", KERNELS)
def test_an_engine_without_constraints_has_no_thread_for_them_and_a_closed_one_ends_it(where):
    with engine_on(where) as engine:
        engine.generate(PROMPT, max_tokens=1)
        assert executor_of(engine)._masks._desk is None
        engine.generate(PROMPT, DIGITS, max_tokens=1)
        thread = executor_of(engine)._masks._desk._thread
    eventually(lambda: not thread.is_alive())
