"""Plans that are made while passes are in flight change no answer."""

import random
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rooftop import Engine, Launch, Sampling
from rooftop.engine.capacity import Capacity
from rooftop.engine.cuda import flight, turns
from rooftop.engine.cuda.sampler.journal import Journal
from rooftop.engine.executor import PROMISED
from rooftop.engine.results import join
from rooftop.engine.scheduler.request import Request

from ..checkpoints import CASES, MORE_CASES, model_of, random_ids, random_model
from ..emulator import EMULATED, GPU, KERNELS, EmulatedCard, on_kernels
from .executors import LaggingLedger, Ledger, engine_on, executor_of, free_pages, poison
from .test_faults import with_nan_token
from .test_penalties import FIELDS
from .test_same_bits import SAMPLINGS

LAGGING = pytest.param("lagging", marks=EMULATED.marks)
QUEUEING = [LAGGING, GPU]
SEEDED = Sampling(max_tokens=5, temperature=1, seed=0, logprobs=True, ignore_eos=True)


def widened(engine, narrow_rows=1):
    """Lets a few sequences make a wide step, since an emulated row takes long."""
    executor_of(engine).narrow_rows = narrow_rows
    return engine


def plans_of(engine, before=lambda: None):
    """Lists the plans that are made ahead, and calls `before` in the worker's thread for each."""
    worker, plans = engine._worker, []
    plan = worker._plan_ahead

    def plan_ahead(promises):
        before()
        plans.append(plan(promises))
        return plans[-1]

    worker._plan_ahead = plan_ahead
    return plans


def promised(plans):
    return sum(each.tokens == [PROMISED] for work in plans for each in work)


def outcome(generation):
    """Gives the answer, or None after a cancel, or the error's words."""
    try:
        pieces = list(generation)
    except RuntimeError as error:
        return str(error)
    assert all(len(piece.token_ids) <= 1 for piece in pieces)
    return join(pieces) if pieces else None


def under_traffic(engine, requests, chance):
    """Submits the requests a few at a time between plans, and cancels some in flight."""
    generations = []

    def arrive():
        for prompt, sampling in requests[len(generations) :][: chance.choice([0, 1, 3])]:
            generations.append(engine.submit([prompt], sampling))
        if generations and chance.random() < 0.15:
            chance.choice(generations[-4:]).cancel()

    plans = plans_of(engine, arrive)
    while len(generations) < len(requests):
        before = len(plans)
        engine.generate_batch([[5]] * 4, replace(SEEDED, max_tokens=2, logit_bias={0: -100}))
        engine._worker.join()
        assert len(plans) > before
    return list(map(outcome, generations)), plans


def check(answers, expected):
    kept = [(a, b) for a, b in zip(answers, expected, strict=True) if a is not None]
    assert [a for a, _ in kept] == [b for _, b in kept]
    assert len(kept) > len(answers) / 2


@pytest.mark.parametrize("seed", range(16))
def test_the_scheduler_counts_on_promises(seed):
    chance, stems = random.Random(seed), [random_ids(120, stem) for stem in range(3)]
    requests = [
        (
            chance.choice(stems)[: chance.randint(1, 120)] + [2] * chance.randrange(9),
            Sampling(max_tokens=chance.randint(1, 70), temperature=1, seed=n, logprobs=True),
        )
        for n in range(80)
    ]
    config = MORE_CASES["gemma3"] if seed % 2 else CASES["llama"]  # with a window, or without
    with Engine(Ledger(), None, prefix_cache=False) as roomy:
        expected = [roomy.generate(*request) for request in requests]
    start = Capacity(32, 64) if seed % 4 > 1 else None
    executor = LaggingLedger(kv_tokens=chance.randint(200, 500), config=config, start=start)
    with Engine(executor, None) as engine:
        answers, plans = under_traffic(engine, requests, chance)
        check(answers, expected)
        assert promised(plans)
        assert engine.stats().preemptions
        assert len(free_pages(engine)) == sum(executor.room.pages)


@pytest.mark.parametrize(
    ("where", "case", "seed"),
    [
        *on_kernels([("llama", 0), ("llama", 1), ("mistral-window", 2)], [LAGGING]),
        *on_kernels([("llama", 0), ("mistral-window", 1), ("qwen3-moe", 2)], [GPU]),
    ],
)
def test_mixed_requests_get_their_solo_answers(where, case, seed, monkeypatch):
    monkeypatch.setattr(flight.Flight, "_depth", lambda _: 2 + 3 * (seed % 3))
    chance, model, stem = random.Random(seed), with_nan_token(case), random_ids(70)
    count, most = (300, 40) if where == "gpu" else (20, 6)
    options = [
        *FIELDS,
        *SAMPLINGS,
        {"prompt_logprobs": True},
        {"prompt_logprobs": True, "max_tokens": 0},
        *[{"temperature": 1, "logit_bias": {token: 5}} for token in (0, 1, 1)],  # NaN, or the end
    ]
    requests = [
        (
            stem[: chance.choice([0, 0, 0, 0, 0, 62, 70])] + random_ids(chance.randint(1, 3), n),
            replace(
                Sampling(max_tokens=chance.randint(1, most), seed=n, logprobs=True),
                **options[(n + seed) % len(options)],
            ),
        )
        for n in range(count)
    ]
    with engine_on("gpu" if where == "gpu" else "emulated", model) as solo:
        expected = [outcome(solo.submit([prompt], sampling)) for prompt, sampling in requests]
    sizes = {"max_sequences": 5, "kv_tokens": 512, "launch": Launch(chunk=32)}
    if where == "gpu":
        sizes |= {"max_sequences": 48, "kv_tokens": 3000}
    with widened(engine_on(where, model, prefix_cache=True, **sizes), 3 - seed % 3) as engine:
        poison(engine)
        pages = free_pages(engine)
        answers, plans = under_traffic(engine, requests, chance)
        check(answers, expected)
        assert promised(plans)
        assert free_pages(engine) == pages


@pytest.mark.parametrize("where", QUEUEING)
def test_a_sequence_that_ends_in_flight_stays_ended(where):
    """It ends in the pass of a prompt's first chunk, and has a row in those of the next run."""
    ending = {"sampling": Sampling(logit_bias={1: 100}), "end_tokens": frozenset([1])}
    request = Request(tokens=[5], max_length=9, events=SimpleQueue(), **ending)
    readers = [Request(tokens=random_ids(n), max_length=40, events=SimpleQueue()) for n in (30, 31)]
    with widened(engine_on(where, model_of("llama"), launch=Launch(chunk=20))) as engine:
        plans = plans_of(engine)
        engine._worker.submit([request, *readers])
        engine._worker.join()
    assert promised(plans[:1]) == 1
    assert [request.tokens, *(len(each.tokens) for each in readers)] == [[5, 1], 40, 40]


@pytest.mark.parametrize("where", [LAGGING])
def test_logits_are_complete_when_they_are_returned(where):
    class Copier:
        def put(self, event):
            self.seen = content.copy()

    ids = random_ids(50)
    with widened(engine_on(where, model_of("llama"), launch=Launch(chunk=20))) as engine:
        expected = engine.logits(ids).numpy().copy()
        out = torch.from_numpy(content := np.zeros_like(expected))
        asking = Request(tokens=ids, max_length=50, events=Copier(), logits=out)
        engine._worker.submit([Request(tokens=[5], max_length=6, events=SimpleQueue()), asking])
        engine._worker.join()
    assert np.array_equal(asking.events.seen, expected)
    assert np.array_equal(content, expected)


@pytest.mark.parametrize("where", QUEUEING)
def test_an_update_waits_for_passes_in_flight_and_keeps_the_graphs(where):
    new, prompts = random_model(CASES["llama"], seed=1), [[5], [6], random_ids(30)]
    with widened(engine_on(where, new, weight_format="packed")) as fresh:
        expected = fresh.generate_batch(prompts, SEEDED)
    with widened(engine_on(where, model_of("llama"), weight_format="packed")) as engine:
        old, passes = engine.generate_batch(prompts, SEEDED), executor_of(engine)._passes
        earlier = engine.submit(prompts, SEEDED)
        engine.update_weights(new.state_dict())
        assert (earlier._collect(), engine.generate_batch(prompts, SEEDED)) == (old, expected)
        assert executor_of(engine)._passes is passes


@pytest.mark.parametrize("where", QUEUEING)
@pytest.mark.parametrize("how", ["close", "launch", "plan"])
def test_whatever_ends_a_flight_leaves_the_card_idle(where, how, monkeypatch):
    prompts = [[5], [6], random_ids(70)]
    with widened(engine_on(where, model_of("llama"), launch=Launch(chunk=20))) as engine:
        expected, executor = engine.generate_batch(prompts, SEEDED), executor_of(engine)

        def spoil():
            if how == "close":
                engine._worker.close()
            elif how == "launch":
                monkeypatch.setattr(executor._passes, "_head", lambda *_: 1 / 0)
            else:
                monkeypatch.setattr(engine._worker.policy, "_admit", lambda: 1 / 0)

        plans_of(engine, spoil)
        with pytest.raises(RuntimeError if how == "close" else ZeroDivisionError):
            engine.generate_batch(prompts, SEEDED)
        engine._worker.join()
        assert (executor._card.is_idle(), engine.stats().closed) == (True, how != "launch")
        if how == "launch":
            monkeypatch.undo()
            del engine._worker._plan_ahead
            assert engine.generate_batch(prompts, SEEDED) == expected


class Clockwork(EmulatedCard):
    """It owns the time. A pass takes a millisecond, and the host's sleeps take `delay` at least."""

    def __init__(self):
        self.now = self.busy_until = self.idle = self.delay = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, self.delay)

    def mark(self):
        self.idle += max(0, self.now - self.busy_until)
        end = self.busy_until = max(self.now, self.busy_until) + 1e-3
        return SimpleNamespace(is_passed=lambda: self.now >= end)


def flight_of(card, lines, steps, top_logprobs=0):
    """Returns a flight of one run, and the run's entries and rankings as a kernel finds them."""
    journal, lengths = Journal(card, lines * (steps + 1)), np.full(lines, steps)
    journal.open(lengths, [top_logprobs] * lines)
    work = [SimpleNamespace(slot=n, setup=SimpleNamespace(prompt=[5])) for n in range(lines)]
    (passes := flight.Flight(card)).runs.append(
        flight.Run(work, lengths // steps, lengths, journal)
    )
    return passes, journal._entries.reshape(lines, -1), journal._rankings


def test_tokens_of_a_wide_run_come_in_bunches_but_the_first_and_last_at_once(monkeypatch):
    monkeypatch.setattr(flight, "time", card := Clockwork())
    monkeypatch.setattr(flight, "PAUSE_SECONDS", 40e-6)
    (passes, entries, _), got = flight_of(card, lines=100, steps=9), []
    for step in range(9):
        entries[: 100 if step < 2 else 99, step] = step  # the last line ends early
        passes.note_pass()
        card.now = card.busy_until + 1e-4
        got.append({p.work.slot: p.samples.tokens for p in passes.deliver()})
    assert [each.get(0) for each in got] == [
        (0,),
        *[None] * 3,
        (1, 2, 3, 4),
        *[None] * 3,
        (5, 6, 7, 8),
    ]
    assert [each.get(99) for each in got] == [(0,), None, (1,), *[None] * 6]


def test_a_token_waits_for_its_top_logprobs():
    passes, entries, rankings = flight_of(EmulatedCard(), lines=1, steps=2, top_logprobs=2)
    entries[0, :2], rankings[0, :2], rankings[1, 0] = (7, 8), (7, 3), 8
    assert [p.samples for p in passes.deliver()] == [((7,), (0,), ({7: 0, 3: 0},), 0, 0)]
    rankings[1, 1] = 4
    assert [p.samples for p in passes.deliver()] == [((8,), (0,), ({8: 0, 4: 0},), 0, 0)]


def test_passes_are_queued_deeply_only_while_the_host_is_being_delayed(monkeypatch):
    monkeypatch.setattr(flight, "time", card := Clockwork())
    passes, *_ = flight_of(card, lines=1, steps=1)

    def idle_and_queued(delay):
        """Gives the card's idle time in the last of 3 seconds, and the passes that then wait."""
        card.delay = delay
        for number in range(3000):
            card.idle *= number > 2000
            passes.note_pass()
            list(passes.wait_for_room())
        passes.note_pass()
        return card.idle, round((card.busy_until - card.now) / 1e-3)

    assert idle_and_queued(0) == (0, 2)
    assert idle_and_queued(5e-3) == (0, pytest.approx(6, abs=1))
    assert idle_and_queued(0) == (0, 2)


@pytest.mark.parametrize("where", KERNELS)
def test_steps_give_way_to_another_engines_passes_but_not_for_ever(where, monkeypatch):
    sampling, waits = Sampling(max_tokens=3, ignore_eos=True), []
    with engine_on(where, model_of("llama")) as engine:
        expected, other = (
            engine.generate(random_ids(40), sampling, seed=0),
            turns.Turn(engine.device),
        )
        engine._worker.join()
        assert not other.is_wanted
        clock = SimpleNamespace(monotonic=lambda: 0.03 * len(waits), sleep=waits.append)
        monkeypatch.setattr(turns, "time", clock)
        other.begin_passes()
        try:
            assert len(engine.generate([5], sampling).token_ids) == 3
            assert len(waits) == 2
            assert engine.generate(random_ids(40), sampling, seed=0) == expected
            assert len(waits) == 2  # it had a pass of its own
        finally:
            other.end_passes()


@pytest.mark.parametrize("where", [LAGGING])
def test_passes_are_over_though_a_runs_first_sequence_ended_in_flight(where, monkeypatch):
    """Until they are, another engine holds its launches back."""
    ending = Sampling(logit_bias={1: 100})
    requests = [
        Request(
            tokens=[5],
            max_length=30,
            events=SimpleQueue(),
            sampling=ending,
            end_tokens=frozenset([1]),
        ),
        Request(tokens=random_ids(75), max_length=85, events=SimpleQueue()),
    ]
    with engine_on(where, model_of("llama"), launch=Launch(chunk=40)) as engine:
        other, wanted, executor = turns.Turn(engine.device), [], executor_of(engine)
        read_back = executor._mailbox.read_back
        monkeypatch.setattr(
            executor._mailbox, "read_back", lambda: (wanted.append(other.is_wanted), read_back())
        )
        engine._worker.submit(requests)
        engine._worker.join()
    assert not wanted[-1]
