"""How the scheduler keeps recurrent states. The `Ledger` checks every state that it is given."""

import random
from queue import SimpleQueue

import pytest

from rooftop import Engine, Sampling
from rooftop.engine.capacity import Budget, Capacity, choose_capacity, states_for
from rooftop.engine.scheduler import states
from rooftop.engine.scheduler.policy import Policy
from rooftop.engine.scheduler.request import Request

from ..checkpoints import HYBRIDS, random_ids
from .executors import Brake, LaggingLedger, Ledger, executor_of, free_pages, next_token

CONFIG = HYBRIDS["qwen3.5"]
ONE = Sampling(max_tokens=1, seed=0)
KINDS = pytest.mark.parametrize("kind", [Ledger, LaggingLedger])


def hybrid(kind=Ledger, prefix_cache=True, **options):
    return Engine(kind(config=CONFIG, **options), None, prefix_cache)


def unheld_states(engine):
    engine._worker.join()
    pool = engine._worker.cache.states
    assert pool.available == pool.size
    return sorted((*pool.free, *pool._snapshots.values()))


@KINDS
@pytest.mark.parametrize("seed", range(12))
def test_any_traffic_with_few_pages_and_states_gets_its_solo_answers(kind, seed, monkeypatch):
    monkeypatch.setattr(states, "LEAST_GAIN", 8)
    monkeypatch.setattr(states, "PERIOD", 16)
    chance, stems = random.Random(seed), [random_ids(90, stem) for stem in range(3)]
    prompts = [
        chance.choice(stems)[: chance.randint(1, 90)] + [2] * chance.randrange(19)
        for _ in range(50)
    ]
    samplings = [
        Sampling(max_tokens=chance.randint(1, 50), temperature=1, seed=n) for n in range(50)
    ]
    with Engine(Ledger(), None, prefix_cache=False) as plain:
        expected = plain.generate_batch(prompts, samplings, n=2)
    sequences = chance.choice([4, 16])
    start = Capacity(160, 160, sequences, states=states_for(1)) if seed % 2 else None
    with hybrid(kind, seed % 3 > 0, kv_tokens=240, sequences=sequences, start=start) as engine:
        executor_of(engine).chunk = chance.choice([1, 8, 13, 64])
        answers = engine.generate_batch(prompts, samplings, n=2)
        assert answers == expected
        assert engine.stats().preemptions > 0
        assert any(answer.cached_tokens for answer in answers)
        assert unheld_states(engine) == list(range(executor_of(engine).room.states))
        assert len(free_pages(engine)) == executor_of(engine).room.pages[0]


@pytest.mark.parametrize("length", [15, 16, 17, 23, 24, 25, 100])
def test_a_second_turn_reuses_all_but_the_last_few_tokens_of_the_first_prompt(length):
    """The template drops the three tokens with which it opened the thinking."""
    first = random_ids(length)
    with hybrid() as engine:
        engine.generate(first, max_tokens=30)
        second = engine.generate(first[:-3] + random_ids(40, 1), ONE)
    assert second.cached_tokens == (length - 8) // 8 * 8


def test_a_common_system_message_is_found_by_the_second_chat_for_the_third():
    chats = [random_ids(100) + random_ids(50, seed) for seed in range(1, 9)]
    with hybrid() as engine:
        assert [engine.generate(chat, ONE).cached_tokens for chat in chats[:3]] == [0, 0, 96]
    with hybrid() as engine:
        together = engine.generate_batch(chats, ONE)
        assert [done.cached_tokens for done in together] == [0, 0, *[96] * 6]


def test_a_long_prompt_leaves_milestones(monkeypatch):
    monkeypatch.setattr(states, "PERIOD", 128)
    document = random_ids(450)
    with hybrid() as engine:
        engine.generate(document, ONE)
        assert engine.generate([*document[:300], 2, 2], ONE).cached_tokens == 256


@KINDS
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_samples_of_a_prompt_start_from_one_snapshot_and_all_together(kind, prefix_cache):
    with hybrid(kind, prefix_cache) as engine:
        engine.generate_batch([random_ids(101)], ONE, n=12)
        assert executor_of(engine).computed == 88 + 12 * 13
        assert executor_of(engine).widest == 11


def test_snapshots_go_oldest_first_and_running_sequences_take_their_room():
    prompts = [random_ids(30, seed) for seed in range(4)]
    with hybrid(sequences=2) as engine:  # four states
        order = 0, 1, 2, 0, 3, 0, 1
        cached = [engine.generate(prompts[at], ONE).cached_tokens for at in order]
    assert cached == [0, 0, 0, 16, 0, 16, 0]


def test_a_salt_and_an_update_keep_snapshots_apart():
    prompt = random_ids(30)
    with hybrid() as engine:
        engine.generate(prompt, ONE)
        assert engine.generate(prompt, ONE, cache_salt="other").cached_tokens == 0
        assert engine.generate(prompt, ONE).cached_tokens == 16
        engine.sleep()
        engine.wake()
        assert engine.generate(prompt, ONE).cached_tokens == 0


def test_a_request_that_is_cancelled_before_its_first_token_leaves_no_snapshot():
    prompt = random_ids(200)
    with hybrid() as engine:
        request = Request(tokens=list(prompt), max_length=300, events=SimpleQueue())
        with Brake(executor_of(engine), 2) as brake:
            engine._worker.submit([request])
            assert brake.holds.wait(60)
            request.cancel()
        assert len(unheld_states(engine)) == len(engine._worker.cache.states.free)
        assert engine.generate(prompt, ONE).cached_tokens == 0


@pytest.mark.parametrize("kv_tokens", [None, "max", 4096])
@pytest.mark.parametrize("free", [10**9, 10**10, 10**12])
def test_the_number_of_sequences_follows_from_memory(free, kv_tokens):
    program, state, weights = Ledger(config=CONFIG).program, 10**8, 5 * 10**8
    budget = Budget(free, [256], lambda _: weights, state)
    capacity = choose_capacity(program, budget, None, kv_tokens)
    assert capacity.sequences == {10**9: 1, 10**10: 32, 10**12: 256}[free]
    assert capacity.states == states_for(capacity.sequences)
    pool = sum(capacity.layer_bytes(program, [256]))
    assert weights + capacity.states * state + pool <= 0.9 * free
    assert (capacity.start or capacity).states <= (capacity.states if kv_tokens else 22)


def planner(prefix_cache, sequences=16):
    ledger = Ledger(config=CONFIG, sequences=sequences)
    return Policy(ledger.program, ledger.capacity, ledger.page_tokens, prefix_cache, ledger.grow)


def preempted(seed, **fields):
    """Makes a request that has generated 20 tokens, which are to be computed again."""
    request = Request(tokens=random_ids(30, seed), max_length=99, events=SimpleQueue(), **fields)
    request.tokens += random_ids(20)
    return request


def test_waiting_for_the_states_of_a_preempted_request_ends_no_run_before_its_next_token():
    policy, requests = planner(True, sequences=4), [preempted(seed) for seed in range(5)]
    policy.cache.states.shrink(6)
    policy.enqueue(requests)
    policy.plan()
    assert (policy.running, policy.is_stale()) == (requests[:3], False)
    policy.advance(next_token(requests[0], 5))
    assert policy.is_stale()
    policy.plan()
    assert policy.running == requests[:4]


def test_without_a_cache_a_preempted_sample_saves_only_what_its_twins_can_find():
    policy, request = planner(False), preempted(0, has_twins=True, cache_salt="theirs")
    policy.enqueue([request])
    policy.plan()
    assert list(request.snapshots) == [16]
    policy.advance(next_token(request, 5))
    policy.plan()
    assert policy.cache.states.available == policy.cache.states.size - 1
