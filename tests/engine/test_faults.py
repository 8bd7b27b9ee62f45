"""One request's fault stays its own, and a broken engine says so."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import SimpleQueue

import pytest
import torch

from rooftop import Engine, Launch, Sampling
from rooftop.engine.capacity import Capacity
from rooftop.engine.checkpoint import open_checkpoint
from rooftop.engine.cuda.executor import KernelExecutor
from rooftop.engine.cuda.sampler import adjust
from rooftop.engine.executor import Progress, Samples, Stop
from rooftop.engine.loading import load
from rooftop.engine.models import describe
from rooftop.engine.program import Advance
from rooftop.engine.reference.executor import TorchExecutor
from rooftop.engine.scheduler.request import Request
from rooftop.engine.scheduler.worker import Worker
from rooftop.engine.weights.binding import bind

from ..checkpoints import CASES, MORE_CASES, model_of, random_ids, random_model
from ..emulator import KERNELS, SLOW_KERNELS, EmulatedCard
from .executors import EVERYWHERE, Brake, Ledger, engine_on, executor_of, poison


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("length", [1, 41])
def test_a_scored_sequence_whose_last_token_is_left_over_samples_nothing(where, length):
    ids = random_ids(length)
    with engine_on(where, model_of("llama"), launch=Launch(chunk=40, steps=8)) as engine:
        answer = engine.generate(ids, max_tokens=0, prompt_logprobs=True)
        assert (answer.token_ids, answer.finish_reason) == ([], "length")
        assert answer.prompt_logprobs == engine.score([*ids, 5])[:-1]


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_nan_does_not_reach_other_requests_through_the_cache(where):
    model, ids = random_model(CASES["llama"] | {"tie_word_embeddings": False}), random_ids(68)
    model.model.embed_tokens.weight[0] = torch.nan
    with engine_on(where, model, launch=Launch(chunk=50), prefix_cache=True) as engine:
        for ask in (engine.generate, engine.score, engine.logits):
            with pytest.raises(RuntimeError, match="NaN"):
                ask([*ids, 0, 2])
        answer = engine.generate(ids, max_tokens=1)
        assert (len(answer.token_ids), answer.cached_tokens) == (1, 0)
        assert engine.generate(ids, max_tokens=1).cached_tokens == 64


@pytest.mark.parametrize("where", ["torch", *KERNELS])
def test_logits_go_when_their_caller_drops_them(where):
    with engine_on(where, model_of("llama")) as engine:
        logits = weakref.ref(engine.logits([1, 2, 3]))
        engine._worker.join()
        assert logits() is None


@pytest.mark.parametrize("where", KERNELS)
def test_closing_frees_every_buffer_without_the_garbage_collector(where):
    gc.disable()
    try:
        with engine_on(where, model_of("llama")) as engine:
            engine.generate(random_ids(40), max_tokens=1)
            buffers = list(map(weakref.ref, executor_of(engine).memory.pass_buffers.values()))
        assert [buffer() for buffer in buffers] == [None] * len(buffers)
    finally:
        gc.enable()


@pytest.mark.parametrize("where", KERNELS)
def test_a_request_whose_penalties_find_no_memory_fails_alone(where, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(adjust, "fill_table", no_room)
    with engine_on(where, model_of("llama")) as engine:
        events, samplings = SimpleQueue(), [Sampling(), Sampling(presence_penalty=1)]
        requests = [Request(tokens=[5], max_length=2, sampling=s, events=events) for s in samplings]
        engine._worker.submit(requests)
        errors = {event.request: event.error for event in (events.get(), events.get())}
    assert [type(errors[request]) for request in requests] == [type(None), torch.OutOfMemoryError]


def test_a_failed_plan_closes_the_engine(monkeypatch):
    with Engine(Ledger(), None) as engine:
        monkeypatch.setattr(engine._worker.policy, "plan", lambda: [][0])
        with pytest.raises(RuntimeError, match="closed after IndexError"):
            engine.generate([1, 2])
        with pytest.raises(RuntimeError, match="closed"):
            engine.generate([1, 2])
        assert engine._worker.fault.startswith("IndexError")


def test_one_thread_serves_all_requests_and_ends_with_its_engine():
    engine, workers = Engine(Ledger(), None), set()
    for _ in range(3):
        engine.generate([1, 2], max_tokens=1)
        engine._worker.join()
        workers.add(engine._worker._thread)
    (worker,) = workers
    del engine
    assert not worker.is_alive()


def with_nan_token(case):
    model = random_model((CASES | MORE_CASES)[case] | {"tie_word_embeddings": False})
    model.model.embed_tokens.weight[0] = torch.nan
    return model


def test_a_nan_does_not_enter_the_cache_after_a_preemption():
    """The second sequence samples the NaN's token, is preempted, and is read again with it."""
    prompts = [random_ids(15, 1), random_ids(47, 2)]
    samplings = [
        Sampling(max_tokens=65, logit_bias={0: -100}, ignore_eos=True),
        Sampling(max_tokens=5, logit_bias={0: 100}),
    ]
    with engine_on("torch", with_nan_token("llama"), prefix_cache=True, kv_tokens=80) as engine:
        with pytest.raises(RuntimeError, match="NaN"):
            engine.generate_batch(prompts, samplings)
        assert engine.stats().preemptions == 1
        assert engine.generate(prompts[1][:40], max_tokens=1).token_ids


def test_a_nan_does_not_reach_the_row_before_it_in_a_product():
    """The model's sizes leave AMX a tail, and it takes over from some rows on."""
    with engine_on("torch", with_nan_token("mistral")) as engine:
        events = SimpleQueue()
        prompts = random_ids(20), [0, 5]
        requests = [Request(tokens=p, max_length=len(p) + 1, events=events) for p in prompts]
        engine._worker.submit(requests)
        assert [events.get().error is None for _ in requests] == [True, False]


def test_only_positions_before_a_finite_result_are_sound():
    cache = Worker(Ledger(page_tokens=4)).cache
    request = Request(tokens=list(range(7)), max_length=20, events=SimpleQueue())
    cache.resume(request, cache.match(request))
    request.advance(Progress(None, 7, Samples((9,))))
    assert request.sound_tokens == 7
    cache.resume(request, cache.match(request))  # as after a preemption
    request.advance(Progress(None, 8, error=RuntimeError()))
    assert request.sound_tokens == 0


@pytest.mark.parametrize("where", ["torch", *SLOW_KERNELS])
def test_a_nan_that_has_left_the_window_has_not_spoilt_the_pages_before_it(where):
    """The result is finite, and vouches for them. A pass reads them together with the NaN."""
    ids = random_ids(300)
    ids[64] = 0
    with engine_on(where, with_nan_token("mistral-window"), prefix_cache=True) as engine:
        expected = engine.generate([*ids[:64], 5], max_tokens=1, logprobs=True, seed=0)
        poison(engine)
        engine.generate_batch([[7, 8], ids], Sampling(max_tokens=1))
        answer = engine.generate([*ids[:64], 5], max_tokens=1, logprobs=True, seed=0)
    assert answer.cached_tokens == 64
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=0.1 * (where == "torch"))


@pytest.mark.parametrize("where", KERNELS)
def test_steps_and_passes_agree_once_a_nan_has_left_the_window(where):
    prompt, answers = [0, *random_ids(79)], []
    with engine_on(where, with_nan_token("mistral-window")) as engine:
        for chunk in (None, 16):
            executor_of(engine).configure(Launch(chunk=chunk))
            answers.append(engine.generate(prompt, max_tokens=1, logprobs=True, seed=0))
    assert answers[0] == answers[1]


def test_cancelled_requests_go_at_once_from_behind_a_live_head():
    with Engine(Ledger(sequences=1), None) as engine, Brake(executor_of(engine), steps=1) as brake:
        kept = engine.submit([[5], [6]], Sampling(ignore_eos=True))
        assert brake.holds.wait(60)
        for _ in range(50):
            engine.submit([[7]] * 10).cancel()
        assert len(engine._worker.policy.waiting) <= 1 + 10  # the worker itself is held up
        assert engine._worker._should_stop() is Stop.NO
        assert len(engine._worker.policy.waiting) == 1
        kept.cancel()


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_suppressed_token_is_never_sampled(where):
    model = copy.deepcopy(model_of("llama"))
    model.generation_config.suppress_tokens = [7]
    sampling = Sampling(max_tokens=3, logit_bias={7: 100, 9: 50}, top_logprobs=2, seed=0)
    with engine_on(where, model) as engine:
        for fields in ({}, {"temperature": 3, "top_k": 1, "repetition_penalty": 1.1}):
            assert engine.generate([5], sampling, **fields).token_ids == [9, 9, 9]


@pytest.mark.parametrize("where", ["torch-on-gpu", "gpu"])
@pytest.mark.gpu
def test_a_graph_capture_in_another_thread_fails_neither(where):
    model, x = model_of("llama"), torch.ones(8, device="cuda")
    sampling = Sampling(max_tokens=30, ignore_eos=True, seed=0, top_logprobs=2, presence_penalty=1)

    def use(engine):
        engine_on(where, model).generate([5], sampling)  # loaded, and dropped without a close
        engine.update_weights(model.state_dict())
        answers = engine.generate_batch([random_ids(5 * n + 1) for n in range(20)], sampling)
        return answers, engine.score([1, 2, 3]), len(engine.logits([1, 2, 3]))

    with engine_on(where, model) as engine, ThreadPoolExecutor(1) as other:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = x * 2
            during = other.submit(use, engine).result()
        graph.replay()
        assert y.tolist() == [2] * 8
        assert during == use(engine)


def test_an_old_driver_is_refused_before_any_weights_are_read():
    card, checkpoint = EmulatedCard(), replace(open_checkpoint(model_of("llama")), parts=None)
    card.cuda_version = 12, 0
    with pytest.raises(RuntimeError, match=r"driver 530 or later.* supports CUDA 12\.0"):
        load(checkpoint, card)


@pytest.mark.parametrize("where", ["torch", KERNELS[0]])
def test_an_unknown_phase_raises(where):
    @dataclass(frozen=True, kw_only=True)
    class Unknown(Advance.__base__):
        writes = None

    program, weights = bind(describe(CASES["llama"], {}), model_of("llama").state_dict())
    program = replace(program, phases=(Unknown(label="unknown"), *program.phases))
    common = program, weights, Capacity(8, 8), Launch()

    def run():
        if where == "torch":
            executor = TorchExecutor(*common, torch.device("cpu"), torch.float32)
        else:
            executor = KernelExecutor(*common, EmulatedCard())
        Engine(executor, None).generate([5])

    with pytest.raises(AssertionError, match="Unknown"):
        run()
