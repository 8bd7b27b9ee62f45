"""The KV pool's size: defaults that fit, growth, and windows."""

import math
import random
import time
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from rooftop import Engine, Launch, Sampling
from rooftop.bench.shapes import SHAPES
from rooftop.engine import ContextError, capacity
from rooftop.engine.capacity import Capacity, choose_capacity
from rooftop.engine.cuda import memory as kernel_memory
from rooftop.engine.kv import KvMemory
from rooftop.engine.models import describe
from rooftop.engine.program import compile_program
from rooftop.engine.reference import memory as torch_memory
from rooftop.engine.scheduler import growth, worker
from rooftop.engine.weights.binding import choose_formats

from ..checkpoints import CASES, MORE_CASES, WINDOW, model_of, random_ids, random_model
from ..emulator import KERNELS, EmulatedCard
from .executors import (
    Ledger,
    engine_on,
    eventually,
    executor_of,
    free_pages,
    layers_of,
    poison,
    widths_of,
)

GB = 10**9
ONE = Sampling(max_tokens=1, seed=0)
ANY = Sampling(temperature=1, seed=0, logprobs=True, ignore_eos=True)
LONG = {"max_position_embeddings": 1 << 17}
LLAMA = SHAPES["Llama-3.1-8B"]
# The KV of Gemma 3 27B, whose layers with a window take five sixths of it.
GEMMA = MORE_CASES["gemma3"] | LONG | {"sliding_window": 1024, "num_hidden_layers": 60}
GEMMA |= {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10}
GEMMA |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    for module in (growth, worker):
        monkeypatch.setattr(module, "RETRY_SECONDS", 0.005)


@pytest.fixture
def small_start(monkeypatch):
    monkeypatch.setattr(capacity, "FIRST_CONTEXT", 64)
    monkeypatch.setattr(capacity, "FIRST_CONTEXTS", 1)


def fitted(config, free, **options):
    """Returns the capacity on a card, and all the bytes that it then takes."""
    program, card = compile_program(describe(config, {})), EmulatedCard()
    card.free_bytes = lambda: free
    budget = kernel_memory.budget_of(program, choose_formats(program, "bf16"), card)
    chosen = choose_capacity(program, budget, **options)
    return chosen, budget.beside_pool(chosen) + sum(chosen.layer_bytes(program, budget.token_bytes))


def growing(context=512, kv_tokens=4096, first=(64, 64), **options):
    return Engine(Ledger(context, kv_tokens, start=Capacity(*first), **options), None)


def solo(prompts, samplings, **options):
    with Engine(Ledger(**options), None, prefix_cache=False) as roomy:
        return list(map(roomy.generate, prompts, samplings))


@pytest.mark.parametrize("free", [24 * GB, 80 * GB, 141 * GB])
def test_the_largest_pool_fills_nine_tenths_and_bounds_the_context(free):
    chosen, taken = fitted(LLAMA, free, kv_tokens="max")
    assert 0.89 * free < taken <= 0.9 * free
    assert chosen.context == min(131072, chosen.kv_tokens)
    assert (chosen.context < 131072, chosen.start) == (free == 24 * GB, None)


def test_a_pool_starts_modestly_unless_a_context_is_asked_for():
    asked = (CASES["llama"], None), (LLAMA, None), (LLAMA, 32768)
    sizes = [fitted(config, 80 * GB, max_context=context)[0] for config, context in asked]
    assert [(c.context, c.start.context, c.start.kv_tokens) for c in sizes] == [
        (2048, 2048, 16 * 2048),
        (131072, 4096, 16384),
        (32768, 32768, 32768),
    ]
    assert fitted(LLAMA, 19 * GB)[0].start.kv_tokens == 4096
    with pytest.raises(ValueError, match="max_context=2049 is beyond the 2048 positions"):
        fitted(CASES["llama"], GB, max_context=2049)


def test_a_given_pool_never_grows_and_cuts_only_a_long_context():
    sizes = [fitted(LLAMA, 80 * GB, kv_tokens=tokens)[0] for tokens in (100, 9000, 10**6)]
    assert [(c.context, c.start) for c in sizes] == [(4096, None), (9000, None), (131072, None)]
    with pytest.raises(ValueError, match="kv_tokens must be a number, 'max' or None, not 'all'"):
        fitted(LLAMA, GB, kv_tokens="all")


def test_windows_leave_their_memory_to_the_context():
    """With every position in every layer, 30 GB would hold 61,000 tokens."""
    chosen, taken = fitted(GEMMA, 30 * GB, kv_tokens="max")
    assert (chosen.context, taken <= 27 * GB) == (131072, True)
    assert chosen.pool_tokens(1024) > 16 * 1024
    long, short = (fitted(GEMMA, 80 * GB, max_context=n, kv_tokens="max")[0] for n in (None, 1024))
    assert long.kv_tokens > 3 * 131072
    assert short.pool_tokens(1024) == short.kv_tokens > 140_000  # since no window ever slides


def test_a_model_with_only_windows_has_its_whole_context_in_a_small_pool():
    config = GEMMA | {"layer_types": ["sliding_attention"] * 60}
    chosen, taken = fitted(config, 10 * GB, kv_tokens="max")
    assert (chosen.context, 4 * GB < taken < 9 * GB) == (131072, True)
    assert chosen.kv_tokens == chosen.windows * chosen.context


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8 << 30),
        ({"memory.max": "max\n"}, 8 << 30),
        ({"memory.max": "5000\n", "memory.stat": "anon 1000\nanon_thp 7\nfile 3000\n"}, 4000),
        ({"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 2000"}, 3000),
    ],
)
def test_a_containers_limit_bounds_the_hosts_free_memory(files, free, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/meminfo"] = f"MemFree:  1 kB\nMemAvailable:   {8 << 20} kB\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(torch_memory, "SYSTEM", tmp_path)
    assert torch_memory.free_bytes(torch.device("cpu")) == free


def test_a_request_beyond_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(torch_memory, "free_bytes", lambda _: 1 << 20)
    with engine_on("torch", random_model(CASES["llama"] | LONG)) as engine:
        assert engine.max_context == engine.kv_tokens == 4096
        with pytest.raises(ContextError, match="4097 tokens exceed max_context=4096"):
            engine.generate([5] * 4097)


@pytest.mark.parametrize("where", ["torch", *KERNELS])
def test_a_long_limit_costs_nothing_at_the_start(where):
    def held(limit):
        model = random_model(CASES["llama"] | {"max_position_embeddings": limit})
        with engine_on(where, model) as engine:
            assert engine.max_context == limit
            tensors = layers_of(engine)
            if memory := getattr(executor_of(engine), "memory", None):
                tensors += [*memory.step_buffers.values(), *memory.pass_buffers.values()]
                tensors += [memory.page_tables, *memory.operands._rotaries.values()]
            else:
                tensors += executor_of(engine)._attention._tables.values()
            return sum(tensor.nbytes for tensor in tensors)

    assert held(1 << 17) == held(4096)


def test_the_pool_grows_for_running_sequences_and_never_for_the_cache():
    prompts = [random_ids(50, seed) for seed in range(16)]
    with growing() as engine:
        first = executor_of(engine).room
        alone = [engine.generate(prompt, ANY, max_tokens=14) for prompt in prompts]
        assert executor_of(engine).room == first
        assert engine.generate_batch(prompts, replace(ANY, max_tokens=14)) == alone
        executor = executor_of(engine)
        assert (executor.widest, engine.stats().preemptions) == (16, 0)
        assert 16 * 8 <= executor.room.pages[0] <= 1.5 * 16 * 9
        assert executor.room.context == 64


@pytest.mark.parametrize("seed", range(16))
def test_any_traffic_gets_its_solo_answers_while_memory_comes_and_goes(seed):
    chance = random.Random(seed)
    config = [CASES["llama"], MORE_CASES["gemma3"], MORE_CASES["mistral-window"]][seed % 3]
    stems = [random_ids(150, stem) for stem in range(3)]
    prompts = [chance.choice(stems)[: chance.randint(1, 150)] + [2] * (n % 9) for n in range(60)]
    samplings = [
        Sampling(max_tokens=chance.randint(1, 90), temperature=1, seed=n) for n in range(60)
    ]
    expected = solo(prompts, samplings, config=config)
    ledger = Ledger(256, chance.randint(256, 900), 8, config=config, start=Capacity(32, 32))
    grow = ledger.grow

    def grow_or_not(room):
        ledger.memory_pages = math.inf if chance.random() < 0.2 else 0
        return grow(room)

    ledger.grow, edges = grow_or_not, [0, *sorted(chance.sample(range(1, 60), 8)), 60]
    with Engine(ledger, None, prefix_cache=seed < 12) as engine:
        calls = [slice(*pair) for pair in pairwise(edges)]
        generations = [engine.submit(prompts[call], samplings[call]) for call in calls]
        generations.pop(dropped := seed % len(calls)).cancel()
        del calls[dropped]
        for call, generation in zip(calls, generations, strict=True):
            assert generation._collect() == expected[call]
        engine.generate([5], ONE)  # after which the worker can be awaited
        pools = engine._worker.cache.pools
        assert free_pages(engine) == sorted(page for pool in pools for page in range(pool.size))
        engine._worker.cache.forget()
        assert not any(pool._prefixes for pool in pools)


def test_without_memory_requests_are_recomputed_or_wait_and_hold_up_nobody(caplog):
    prompts, long = [random_ids(20, seed) for seed in range(6)], random_ids(200)
    sampling = Sampling(max_tokens=30, ignore_eos=True, seed=0)
    *expected, of_long = solo([*prompts, long], [sampling] * 7)
    with growing(first=(128, 128)) as engine:
        (executor := executor_of(engine)).memory_pages = 16
        waiting = engine.submit([long], sampling)
        assert engine.generate_batch(prompts, sampling) == expected
        assert (engine.stats().waiting, engine.stats().preemptions > 0) == (1, True)
        assert caplog.text.count("no memory to grow") == 1
        executor.memory_pages = math.inf
        assert waiting._collect() == [of_long]


def test_a_growth_that_was_refused_does_not_bar_a_smaller_one():
    asked = []

    def grow(room):
        asked.append(room)
        return room.pages < (40,)

    rooms = growth.Growth(capacity.Room(512, (8,)), capacity.Room(512, (99,)), grow)
    assert not rooms.reach(capacity.Room(0, (63,)))
    assert rooms.reach(capacity.Room(0, (13,)))
    assert [room.pages for room in asked] == [(63,), (13,)]


def test_a_sequence_that_outgrows_the_memory_waits_until_it_is_back():
    sampling = Sampling(max_tokens=200, ignore_eos=True, seed=0)
    with growing() as engine:
        (executor := executor_of(engine)).memory_pages = 0
        waiting, closed = engine.submit([[5]], sampling), engine.submit([[6] * 500], ONE)
        eventually(lambda: engine.stats().preemptions)
        time.sleep(0.05)
        assert executor.computed == 63
        executor.memory_pages = 40
        assert waiting._collect() == solo([[5]], [sampling])
    with pytest.raises(RuntimeError, match="the engine is closed"):
        next(closed)


@pytest.mark.parametrize("where", ["float32", *KERNELS])
def test_growth_changes_no_bit(where, small_start):
    """The penalties count tokens from before it, which the executor keeps in the slot."""
    case, scale = ("wide-gemma", 12) if where == "gpu" else ("gemma4-e2b", 1)
    prompts = [random_ids(58 * scale), *(random_ids(3, seed) for seed in range(scale**2 // 4))]
    sampling = replace(ANY, max_tokens=9 * scale, frequency_penalty=-2)
    with engine_on(where, model_of(case), kv_tokens=1 << 13) as fixed:
        expected = fixed.generate_batch(prompts, sampling)
    with engine_on(where, model_of(case)) as engine:
        poison(engine)
        before = list(map(len, layers_of(engine)))
        assert engine.generate_batch(prompts, sampling) == expected
        assert max(map(len, layers_of(engine))) > max(before)
        assert engine.stats().preemptions == 0


@pytest.mark.parametrize("where", ["float32", *KERNELS])
def test_memory_that_runs_out_between_two_layers_fails_nobody(where, small_start, monkeypatch):
    prompt, allocate, calls = random_ids(60), KvMemory._allocate, []
    with engine_on(where, model_of("qwen3"), kv_tokens=128) as fixed:
        expected = fixed.generate(prompt, ANY, max_tokens=7)

    def fail_at_first(kv, size):
        calls.append(size)
        if len(calls) in (2, 5, 6):  # the last is on the way back
            raise torch.OutOfMemoryError
        return allocate(kv, size)

    with engine_on(where, model_of("qwen3")) as engine:
        monkeypatch.setattr(KvMemory, "_allocate", fail_at_first)
        answer = engine.generate(prompt, ANY, max_tokens=7)
    assert (answer.token_ids, len(calls) > 6) == (expected.token_ids, True)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-4 * (where == "float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu", "torch-on-gpu"])
def test_growth_needs_one_layer_twice_and_gives_the_old_memory_back(where):
    sizes = {"num_hidden_layers": 16, "num_attention_heads": 8, "num_key_value_heads": 8}
    with engine_on(where, random_model(CASES["llama"] | sizes | {"head_dim": 128})) as engine:
        executor, old = executor_of(engine), sum(map(len, layers_of(engine)))
        room = executor.capacity.first_room(executor.program, executor.page_tokens)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        assert engine._worker._grow(room._replace(pages=(2 * room.pages[0],)))
        assert torch.cuda.max_memory_reserved() - before < 1.1 * old
        assert torch.cuda.memory_reserved() - before < 1.03 * old


@pytest.mark.gpu
def test_a_request_waits_while_a_trainer_has_the_card(small_start):
    prompt = random_ids(300)
    with engine_on("gpu", model_of("qwen3")) as engine:
        short = engine.generate([5], ANY, max_tokens=9)
        torch.cuda.empty_cache()
        taken = torch.empty(torch.cuda.mem_get_info()[0] - (128 << 20), dtype=torch.uint8, device=0)
        waiting = engine.submit([prompt], ONE)
        assert engine.generate([5], ANY, max_tokens=9) == short
        assert engine.stats().waiting == 1
        del taken
        assert waiting._collect() == [engine.generate(prompt, ONE)]
    torch.cuda.empty_cache()


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_windows_pool_stays_small_under_a_long_prompt_and_answer(prefix_cache):
    prompt, sampling = random_ids(6000), Sampling(max_tokens=3000, ignore_eos=True, seed=0)
    options = {"context": 1 << 14, "kv_tokens": 1 << 14, "config": MORE_CASES["gemma3"]}
    ledger = Ledger(**options, start=Capacity(64, 64))
    ledger.chunk = 2048
    with Engine(ledger, None, prefix_cache) as engine:
        answer = engine.generate(prompt, sampling)
        assert engine.stats().preemptions == 0
    window, full = (8 * pages for pages in ledger.room.pages)
    assert window < 2048 + 2 * WINDOW < 9000 <= full
    assert [answer] == solo([prompt], [sampling], context=1 << 14, kv_tokens=1 << 14)


@pytest.mark.parametrize("case", ["gemma3", "mistral-window"])
def test_a_chat_hits_the_cache_though_its_early_windows_are_gone(case):
    """Every other turn drops the last answer, as templates do with thinking."""
    options = {"context": 1 << 13, "kv_tokens": 1 << 13, "config": MORE_CASES[case]}
    chat, sampling = random_ids(3001), Sampling(max_tokens=200, ignore_eos=True, seed=0)
    ledger = Ledger(**options, windows=1)
    ledger.chunk = 500
    with Engine(ledger, None) as engine:
        known = 0
        for turn in range(5):
            answer = engine.generate(chat, sampling)
            assert answer.cached_tokens == known // 8 * 8
            chat += answer.token_ids * (turn % 2)
            known = len(chat) - turn % 2
            chat += random_ids(300, turn)
        early = engine.generate(chat[:500], sampling)
    assert (early.cached_tokens, [early]) == (0, solo([chat[:500]], [sampling], **options))


def test_samples_share_a_prompt_that_is_longer_than_the_windows_pool():
    ledger = Ledger(1 << 13, 1 << 13, config=MORE_CASES["gemma3"], windows=1)
    ledger.chunk = 100
    with Engine(ledger, None) as engine:
        engine.generate_batch([random_ids(4003)] * 8, ONE)
    assert ledger.computed == 4003 + 7 * 3


@pytest.mark.parametrize("where", ["float32", *KERNELS])
def test_pages_that_left_a_window_serve_another_sequence_and_change_no_bit(where):
    """The second starts beside the first, though their tokens are more than the pool's."""
    case, length, pool = (
        ("wide-window", 1500, 2048) if where == "gpu" else ("mistral-window", 195, 384)
    )
    prompts = [random_ids(length, seed) for seed in range(2)]
    sampling = replace(ANY, max_tokens=200 if where == "gpu" else 5)
    with engine_on(where, model_of(case), kv_tokens=pool, launch=Launch(steps=2)) as engine:
        expected = [engine.generate(prompt, sampling) for prompt in prompts]
        poison(engine)
        widths = widths_of(engine)
        answers = engine.generate_batch(prompts, sampling)
    assert widths[0] < max(widths) == 2
    for answer, alone in zip(answers, expected, strict=True):
        assert answer.logprobs == pytest.approx(alone.logprobs, abs=1e-4 * (where == "float32"))
