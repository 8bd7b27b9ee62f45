"""Continuous batching, the prefix cache, preemption and weight updates."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import pytest
import torch

from rooftop import Engine, Sampling
from rooftop.engine import capacity
from rooftop.engine.executor import Progress, Samples
from rooftop.engine.scheduler.request import Request
from rooftop.engine.scheduler.worker import Worker

from ..checkpoints import CASES, MORE_CASES, model_of, random_ids, random_model
from ..emulator import GPU, KERNELS, SLOW_KERNELS
from .executors import (
    Brake,
    Ledger,
    engine_on,
    eventually,
    executor_of,
    free_pages,
    next_token,
    poison,
)

ONE = Sampling(max_tokens=1, seed=0)
SHORT = Sampling(max_tokens=2, temperature=1, seed=0, logprobs=True, ignore_eos=True)
ENDLESS = Sampling(max_tokens=10**9, ignore_eos=True, seed=0)


def ledger(**options):
    return Engine(Ledger(**options), None)


@pytest.mark.parametrize("seed", range(12))
def test_any_traffic_on_a_small_pool_gets_its_solo_answers(seed, monkeypatch):
    chance = random.Random(seed)
    stems = [random_ids(60, stem) for stem in range(3)]
    prompts = [
        chance.choice(stems)[: chance.randint(1, 60)] + [2] * chance.randrange(9) for _ in range(60)
    ]
    samplings = [
        Sampling(max_tokens=chance.randint(1, 50), temperature=1, seed=n) for n in range(60)
    ]
    with Engine(Ledger(), None, prefix_cache=False) as roomy:
        expected = list(map(roomy.generate, prompts, samplings))
    config = MORE_CASES["gemma3"] if seed % 2 else CASES["llama"]  # two cache groups, or one
    if seed % 4 > 1:  # so that shared pages count against each who holds them
        monkeypatch.setattr(capacity, "ATTENDED_TOKENS", 0)
    with ledger(kv_tokens=chance.randint(120, 240), config=config) as engine:
        chance.shuffle(engine._worker.cache.pools[-1].free)
        pages, answers = free_pages(engine), engine.generate_batch(prompts, samplings)
        assert answers == expected
        assert engine._worker.policy.preemptions > 0
        assert any(answer.cached_tokens for answer in answers)
        assert free_pages(engine) == pages


def test_sixteen_without_a_limit_start_together_in_a_pool_of_one_context():
    with ledger(context=512, kv_tokens=512) as engine:
        answers = engine.generate_batch([[token] for token in range(16)], ENDLESS)
        assert executor_of(engine).widest == 16
    assert {len(answer.token_ids) for answer in answers} == {511}


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    first, second, third = (random_ids(33, seed) for seed in range(3))
    with ledger(kv_tokens=11 * 8) as engine:
        asked = first, second, first, third, first, second
        cached = [engine.generate(prompt, ONE).cached_tokens for prompt in asked]
    assert cached == [0, 0, 32, 0, 32, 16]


def test_a_short_answer_without_a_limit_does_not_evict_a_chat():
    chat = random_ids(201)
    with ledger(context=320, kv_tokens=320) as engine:
        engine.generate(chat, ONE)
        executor_of(engine).script = [9, 9, 1]
        assert engine.generate(random_ids(30, 1), max_tokens=10**9).token_ids == [9, 9, 1]
        assert engine.generate(chat, ONE).cached_tokens == 200


def test_pages_lent_ahead_come_back_before_a_cached_one_is_evicted():
    policy = Worker(Ledger(1300, 1312, 16)).policy

    def start(tokens, limit):
        policy.enqueue([request := Request(tokens=tokens, max_length=limit, events=SimpleQueue())])
        policy.plan()
        return request

    policy.advance(next_token(start(random_ids(225), 226), 1))
    start([1], 1300)
    start([2], 1300)
    assert policy.cache.available - policy.cache.free == 14


def test_samples_that_share_more_than_a_step_can_attend_to_wait_their_turn(monkeypatch):
    monkeypatch.setattr(capacity, "ATTENDED_TOKENS", 1000)
    with ledger(kv_tokens=512) as engine:
        answers = engine.generate_batch([random_ids(190)] * 16, SHORT)
        assert executor_of(engine).widest == 1000 // 192
    assert all(answer.token_ids == answers[0].token_ids for answer in answers)


def test_a_page_is_found_only_after_the_same_pages():
    a, b, c = (random_ids(8, seed) for seed in range(3))
    with ledger() as engine:
        prompts = [*a, *b, 2], [*c, *b, 2], [*b, 2], [*a, *c, 2]
        assert [engine.generate(prompt, ONE).cached_tokens for prompt in prompts] == [0, 0, 0, 8]


def test_samples_of_one_prompt_compute_it_once():
    with ledger() as engine:
        engine.generate_batch([random_ids(161)] * 8, ONE)
        assert executor_of(engine).computed == 161 + 7


@pytest.mark.parametrize(("steps", "cached"), [(2, 0), (6, 192)])
def test_a_cancelled_request_leaves_its_pages_once_a_token_vouches_for_them(steps, cached):
    prompt = random_ids(200)
    with ledger() as engine:
        request = Request(tokens=list(prompt), max_length=300, events=SimpleQueue())
        with Brake(executor_of(engine), steps) as brake:
            engine._worker.submit([request])
            assert brake.holds.wait(60)
            request.cancel()
        engine._worker.join()
        assert engine.generate(prompt, ONE).cached_tokens == cached


@pytest.mark.parametrize("where", KERNELS)
def test_a_hit_gives_the_bits_of_a_cold_run_around_a_pages_end(where):
    with engine_on(where, model_of("qwen3-wide-heads"), prefix_cache=True) as engine:
        page = executor_of(engine).page_tokens
        edge = page * (40 if where == "gpu" else 1)
        ids = random_ids(edge + 1)
        prompts, cold = [ids, ids[:-1], ids[:-2]], []
        for prompt in reversed(prompts):
            poison(engine)
            cold.insert(0, engine.generate(prompt, SHORT))
        warm = [engine.generate(prompt, SHORT) for prompt in prompts]
    assert warm == cold
    assert [done.cached_tokens for done in cold + warm] == [0, 0, 0, edge, edge - page, edge - page]


@pytest.mark.parametrize("where", ["float32", GPU])
def test_scores_and_logits_skip_nothing_on_a_hit(where):
    ids = random_ids(150)
    with engine_on(where, model_of("llama"), prefix_cache=True) as engine:
        scores, logits = engine.score(ids), engine.logits(ids)
        assert engine.generate(ids, ONE).cached_tokens > 0
        assert engine.generate(ids, ONE, prompt_logprobs=True).prompt_logprobs == scores
        assert torch.equal(engine.logits(ids), logits)


@pytest.mark.parametrize("where", ["float32", *SLOW_KERNELS])
def test_after_an_update_results_are_those_of_a_fresh_engine(where):
    """The model ties its output layer, and its state dict has both names."""
    new, prompt = random_model(CASES["qwen3"], seed=1), random_ids(34)
    with engine_on(where, new) as fresh:
        expected = fresh.generate(prompt, SHORT)
    with engine_on(where, model_of("qwen3"), prefix_cache=True) as engine:
        assert engine.generate(prompt, SHORT) != expected
        assert len(free_pages(engine)) > engine.stats().free_pages
        engine.update_weights(new.to(engine.device).state_dict())
        done = engine.generate(prompt, SHORT)
    assert (done, done.cached_tokens) == (expected, 0)


def test_a_bad_update_changes_nothing():
    good = dict(random_model(CASES["llama"], seed=1).state_dict())
    norm = good["model.norm.weight"]
    with engine_on("float32", model_of("llama")) as engine:
        before = engine.generate([5], SHORT)
        for state_dict, named in (
            (good | {"model.nrom.weight": norm}, "model.nrom.weight"),
            (good | {"model.norm.weight": norm[1:]}, "model.norm.weight has shape"),
            (good | {"model.norm.weight": norm.int()}, "torch.int32"),
            (good | {"model.norm.weight": norm.to("meta")}, "no data"),
            (good | {"model.norm.weight": norm.to_sparse()}, "dense"),
            (good | {"model.norm.weight": [1.0]}, "must map names to tensors"),
            (good | {"lm_head.weight": -good["lm_head.weight"]}, "tied"),
            ({}, "none of"),
            (norm, "must be a state dict"),
            ([norm], "must map names to tensors"),
            ([*good.items(), ("module.model.norm.weight", norm)], "twice"),
            ({"model.layers.0.mlp.up_proj.lora_A.weight": norm}, "give the model itself"),
        ):
            with pytest.raises((TypeError, ValueError), match=named):
                engine.update_weights(state_dict)
        assert engine.generate([5], SHORT) == before
        engine.update_weights({"model.norm.weight": norm})
        assert engine.generate([5], SHORT) != before


def test_an_update_comes_after_earlier_sequences_and_before_later_ones():
    with ledger(context=40) as engine, ThreadPoolExecutor() as threads:
        old, waiting = engine.generate([5], ENDLESS), engine._worker.policy.waiting
        with Brake(executor_of(engine), steps=3) as brake:
            earlier = threads.submit(engine.generate, [5], ENDLESS)
            assert brake.holds.wait(60)
            update = threads.submit(engine.update_weights, {"model.norm.weight": torch.ones(96)})
            eventually(lambda: len(waiting) == 1)
            later = threads.submit(engine.generate, [5], ENDLESS)
            eventually(lambda: len(waiting) == 2)
        update.result()
        assert earlier.result() == old != later.result() == engine.generate([5], ENDLESS)


def finishing_order(engine, calls):
    """Submits the first call, and the others once it runs. Each is a list of (prompt, length)."""
    finished = []

    class Listener:
        def put(self, event):
            if event.finish_reason:
                finished.append(listeners.index(self))

    listeners = [Listener() for _ in calls]
    with Brake(executor_of(engine), steps=2) as brake:
        for events, call in zip(listeners, calls, strict=True):
            engine._worker.submit([Request(tokens=p, max_length=n, events=events) for p, n in call])
            assert brake.holds.wait(60)
    engine._worker.join()
    return finished


@pytest.mark.parametrize("short_of", [{"sequences": 8}, {"kv_tokens": 8 * 14 * 8}], ids=str)
def test_a_short_request_does_not_wait_for_a_call_that_fills_the_engine(short_of):
    many = [(random_ids(100, seed), 112) for seed in range(20)]
    with ledger(**short_of) as engine:
        executor_of(engine).chunk = 100
        assert finishing_order(engine, [many, [(random_ids(20, 99), 22)]]) == [1] + [0] * 20
        assert engine.stats().preemptions == 1


def test_a_short_prompt_is_not_read_after_all_those_of_an_earlier_call():
    many = [(random_ids(2100, seed), 2101) for seed in range(8)]
    with ledger(context=2200, kv_tokens=20_000) as engine:
        executor_of(engine).chunk = 2048
        assert finishing_order(engine, [many, [([5] * 9, 10)]]).index(1) <= 4


@pytest.mark.parametrize("has_follower", [False, True])
def test_a_short_prompt_waits_neither_for_a_long_one_nor_behind_its_follower(has_follower):
    policy, long = Worker(Ledger(9000, 1 << 15)).policy, random_ids(8000)
    prompts = [long, *[long[:70]] * has_follower, [9, 8, 7]]
    for prompt in prompts:
        policy.enqueue([Request(tokens=prompt, max_length=len(prompt) + 1, events=SimpleQueue())])
    policy.plan()
    assert sorted(len(work.tokens) for work in policy.work(2048)) == [3, 2045]


def test_a_stream_of_new_prompts_does_not_keep_the_rows_from_a_batch():
    policy, events = Worker(Ledger(2200, 1 << 15), prefix_cache=False).policy, SimpleQueue()

    def request(events):
        return Request(tokens=[5] * 2048, max_length=2049, events=events)

    policy.enqueue(batch := [request(events) for _ in range(3)])
    for _ in range(9):
        policy.enqueue([request(SimpleQueue())])
        policy.plan()
        (work,) = policy.work(2048)
        policy.advance(Progress(work, work.end, Samples((7,))))
    assert all(each.finished for each in batch)


def test_a_long_prompt_does_not_send_many_short_sequences_back():
    many = [([token], 16) for token in range(12)]
    with ledger(kv_tokens=400) as engine:
        assert finishing_order(engine, [many, [(random_ids(390), 391)]]) == [0] * 12 + [1]
        assert engine.stats().preemptions == 0


@pytest.mark.parametrize("sequences", [1, 4])
def test_a_flood_starves_no_call_and_two_batches_share_alike(sequences):
    batch, flood = [[([t], 9) for t in range(n)] for n in (24, 200)]
    with ledger(sequences=sequences) as engine:
        assert 22 <= finishing_order(engine, [flood, batch])[:48].count(1) <= 24
        singles = [[([token], 9)] for token in range(40)]
        order = finishing_order(engine, [*singles[:20], [([5], 9)] * 2, *singles[20:]])
    assert (order.index(20) <= 20, order.count(20)) == (True, 2)


def test_a_preempted_sequence_still_comes_before_an_update():
    sampling, norm = replace(ENDLESS, max_tokens=30), {"model.norm.weight": torch.ones(96)}
    with ledger(sequences=2) as engine, ThreadPoolExecutor() as threads:
        old = engine.generate([5], sampling)
        with Brake(executor_of(engine), steps=3) as brake:
            earlier = [engine.submit([[5]] * 3, sampling)]
            assert brake.holds.wait(60)
            earlier.append(engine.submit([[5]], sampling))
            update = threads.submit(engine.update_weights, norm)
            eventually(lambda: len(engine._worker.policy.waiting) == 3)
            later = engine.submit([[5]], sampling)
        update.result()
        assert [each._collect() for each in earlier] == [[old] * 3, [old]]
        assert (later._collect() != [old], engine.stats().preemptions) == (True, 1)


def test_a_plan_and_a_poll_look_only_at_what_has_changed(monkeypatch):
    """The pool is full of cached pages, as a server's soon is."""
    policy, seen = Worker(Ledger(512, 1 << 16, 16, sequences=200)).policy, set()

    def start(prompts, length):
        policy.enqueue(Request(tokens=p, max_length=length, events=SimpleQueue()) for p in prompts)
        policy.plan()
        for request in policy.running:
            policy.advance(next_token(request, 7))
        policy.plan()

    start([random_ids(305, seed) for seed in range(200)], 306)
    start([random_ids(3, seed) for seed in range(200)], 500)
    ended, *others = policy.running
    policy.enqueue([newcomer := Request(tokens=[5], max_length=500, events=SimpleQueue())])
    get = object.__getattribute__
    monkeypatch.setattr(Request, "__getattribute__", lambda r, name: seen.add(r) or get(r, name))
    for request in others:
        policy.advance(next_token(request, 7))
    seen.clear()
    assert not policy.is_stale()
    ended.cancel()
    policy.plan()
    assert (seen, policy.running[-1]) == ({ended, newcomer}, newcomer)
