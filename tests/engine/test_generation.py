"""`Engine.submit` and its `Generation`, and the fields of `Sampling` that shape the text."""

import asyncio
import threading
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest

from rooftop import Engine, Sampling
from rooftop.engine import ContextError, Tokenizer
from rooftop.engine.generation import BATCH_TOKENS, COLLECTED_TOKENS, Answer, Inbox
from rooftop.engine.results import join

from ..checkpoints import byte_tokenizer, random_ids
from .executors import Brake, Ledger, executor_of, free_pages

LONG = Sampling(max_tokens=400, ignore_eos=True, temperature=1, seed=3, logprobs=True)
PROMPTS = ["the fox", [{"role": "user", "content": "hi"}], [4, 5]]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(byte_tokenizer())


@pytest.fixture
def engine(tokenizer):
    with Engine(Ledger(), tokenizer) as engine:
        yield engine


def joined(pieces):
    by_index = defaultdict(list)
    for piece in pieces:
        by_index[piece.index].append(piece)
    return [join(by_index[index]) for index in sorted(by_index)]


async def gathered(generation):
    return [piece async for piece in generation]


def test_both_kinds_of_loop_give_each_prompts_answer(engine):
    expected = [engine.generate(prompt, LONG) for prompt in PROMPTS]
    assert joined(engine.submit(PROMPTS, LONG)) == expected
    assert joined(asyncio.run(gathered(engine.submit(PROMPTS, LONG)))) == expected
    assert list(engine.submit([])) == asyncio.run(gathered(engine.submit([]))) == []


def test_a_loop_that_was_left_can_be_taken_up_again(engine):
    async def in_two_loops(generation):
        first = await anext(aiter(generation))
        return [first, *await gathered(generation)]

    expected, generation = engine.generate_batch(PROMPTS, LONG), engine.submit(PROMPTS, LONG)
    assert joined([next(iter(generation)), *generation]) == expected
    assert joined(asyncio.run(in_two_loops(engine.submit(PROMPTS, LONG)))) == expected


def test_submit_checks_every_prompt_before_it_starts_any(engine):
    with pytest.raises(ContextError, match=r"prompt 1: .* max_context=512"):
        engine.submit([[5], [5] * 512])
    assert executor_of(engine).computed == 0


@pytest.mark.parametrize("how", ["cancelled", "dropped"])
def test_the_work_starts_at_once_and_stops_with_its_generation(engine, how):
    pages, executor = free_pages(engine), executor_of(engine)
    with Brake(executor, steps=3) as brake:
        generation = engine.submit([[5]] * 20, LONG)
        assert brake.holds.wait(60)
        stats = engine.stats()
        assert (stats.running + stats.waiting, stats.used_pages > 0) == (20, True)
        if how == "cancelled":
            generation.cancel()
            assert list(generation) == []
        else:
            del generation
    assert (free_pages(engine), executor.computed <= 4 * 20) == (pages, True)
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.used_pages, stats.closed) == (0, 0, 0, False)


@pytest.mark.parametrize("read", [list, lambda g: asyncio.run(gathered(g))], ids=["for", "async"])
def test_another_thread_can_cancel_a_reader_who_waits(engine, read):
    with Brake(executor_of(engine), steps=0):
        generation = engine.submit([[5]], LONG)
        threading.Timer(0.05, generation.cancel).start()
        assert read(generation) == []


@pytest.mark.parametrize("where", ["for a piece", "in its loop"])
def test_cancelling_a_task_stops_its_work(engine, where):
    async def cancel_a_reader(generation):
        has_begun = asyncio.Event()

        async def read():
            async for _ in generation:
                has_begun.set()
                if where == "in its loop":
                    await asyncio.Event().wait()

        task = asyncio.create_task(read())
        await has_begun.wait()
        task.cancel()
        await asyncio.wait([task])
        await asyncio.sleep(0.01)
        return engine.stats().running

    with Brake(executor_of(engine), steps=1):
        assert asyncio.run(cancel_a_reader(engine.submit([[5]], LONG))) == 0


def test_a_reader_who_fell_behind_takes_turns_with_other_tasks(engine):
    async def catch_up(generation):
        async def count_turns():
            while True:
                turns.append(0)
                await asyncio.sleep(0)

        turns, counter = [0], asyncio.create_task(count_turns())
        async for piece in generation:
            turns[-1] += len(piece.token_ids)
        counter.cancel()
        return turns

    generation = engine.submit([[5]] * 8, LONG)
    executor_of(engine)
    turns = asyncio.run(catch_up(generation))
    assert (sum(turns), max(turns)) == (3200, BATCH_TOKENS)


def test_a_step_wakes_an_event_loop_once_for_all_its_readers(engine, monkeypatch):
    async def read_all(brake):
        loop, calls = asyncio.get_running_loop(), []
        readers = [asyncio.create_task(gathered(engine.submit([[5]], LONG))) for _ in range(16)]
        await asyncio.sleep(0)
        call = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda f: calls.append(call(f)))
        brake.__exit__()
        executor_of(engine)  # all of it comes while the loop is busy
        return [len(join(pieces).token_ids) for pieces in await asyncio.gather(*readers)], calls

    with Brake(executor_of(engine), steps=0) as brake:
        lengths, calls = asyncio.run(read_all(brake))
    assert (lengths, len(calls)) == ([400] * 16, 1)


def test_a_fault_reaches_an_event_loop_too(engine):
    executor_of(engine).before_step = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        asyncio.run(gathered(engine.submit(PROMPTS)))
    executor_of(engine)
    assert engine.stats().fault.startswith("ZeroDivisionError")


def test_a_generation_keeps_its_engine_open():
    assert len(list(Engine(Ledger(), None).submit([[5]], LONG))) == 400


def test_only_the_same_salt_shares_the_cache(engine):
    def cached(salt):
        return engine.generate(random_ids(33), max_tokens=1, cache_salt=salt).cached_tokens

    assert [cached(salt) for salt in ("a", "a", "b", None, None)] == [0, 32, 0, 0, 32]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "the fox!"),
        ({"show_special_tokens": True}, "the<s> fox!"),
        ({"show_special_tokens": ["<s>"]}, "the<s> fox!"),
        ({"show_special_tokens": ["</s>"]}, "the fox!"),
        ({"show_special_tokens": True, "include_stop": True}, "the<s> fox!</s>"),
        ({"include_stop": True}, "the fox!"),
        ({"include_stop": True, "stop": ["fox", "fo"]}, "the fo"),
        ({"include_stop": True, "stop": "<s>"}, "the<s>"),
        ({"show_special_tokens": True, "stop": "<s>"}, "the"),
    ],
    ids=str,
)
def test_what_the_text_shows(engine, fields, text):
    executor_of(engine).script = engine.tokenizer.encode("the<s> fox!</s>", special_tokens=False)
    done = engine.generate([5], **fields)
    assert (done.text, done.finish_reason) == (text, "stop")


def test_samples_of_a_prompt_share_what_is_prepared_for_them(engine, monkeypatch):
    encode, texts = engine.tokenizer.encode, []
    monkeypatch.setattr(
        engine.tokenizer, "encode", lambda text, **how: texts.append(text) or encode(text, **how)
    )
    sampling = Sampling(max_tokens=1, stop=["a", "b"])
    engine.generate_batch(["the fox"] * 9, [replace(sampling, seed=seed) for seed in range(9)])
    assert texts == ["the fox", "a", "b"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("cache_salt", ""), ("cache_salt", 7), ("show_special_tokens", "<s>"), ("include_stop", 1)],
)
def test_a_bad_field_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        Sampling(**{name: value})


def test_whole_answers_travel_in_few_events(engine, monkeypatch):
    expected, events, read = joined(engine.submit(PROMPTS, LONG)), [], Answer.read
    monkeypatch.setattr(Answer, "read", lambda self, own: events.extend(own) or read(self, own))
    # The ledger is so quick that it could end before the reader has begun.
    collects, drain = threading.Event(), Inbox.drain
    monkeypatch.setattr(Inbox, "drain", lambda *given: collects.set() or drain(*given))
    executor_of(engine).before_step = partial(collects.wait, 60)
    assert engine.generate_batch(PROMPTS, LONG) == expected
    assert max(len(event.samples.tokens) for event in events) == COLLECTED_TOKENS
