"""Limits, faults and concurrency."""

import copy
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch

from rooftop import Engine, Launch, Sampling
from rooftop.engine.cuda.config import Op
from rooftop.engine.scheduler.request import Request

from ..checkpoints import CASES, model_of, random_ids, random_model
from ..emulator import GPU, KERNELS
from .executors import EVERYWHERE, engine_on, executor_of, free_pages

ENDLESS = Sampling(max_tokens=10**9, ignore_eos=True)
SHORT = Sampling(max_tokens=4, ignore_eos=True, seed=0)


def long_running(where):
    """An engine on which ENDLESS takes many seconds."""
    model = random_model(CASES["llama"] | {"max_position_embeddings": 1 << 17})
    return engine_on(where, model, max_context=1 << 17)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_prompts_around_the_limit(where):
    with engine_on(where, model_of("llama"), max_context=64, kv_tokens=64) as engine:
        for length in (61, 63):
            done = engine.generate(random_ids(length), ENDLESS)
            assert (len(done.token_ids), done.finish_reason) == (64 - length, "length")
        with pytest.raises(ValueError, match="64 tokens leave no room in max_context=64"):
            engine.generate(random_ids(64))
        assert len(engine.logits(random_ids(64))) == 64
        for call in (engine.generate, engine.logits):
            with pytest.raises(ValueError, match="65 tokens exceed max_context=64"):
                call(random_ids(65))


@pytest.mark.parametrize("where", ["float32", *KERNELS])
def test_requests_queue_for_pages_unless_they_can_never_fit(where):
    prompts = [random_ids(length, length) for length in (70, 3, 50, 9)]
    with engine_on(where, model_of("llama"), kv_tokens=100) as engine:
        pages = free_pages(engine)
        expected = [engine.generate(prompt, SHORT) for prompt in prompts]
        assert engine.generate_batch(prompts, SHORT) == expected
        with pytest.raises(ValueError, match=r"70 prompt tokens and 31 new .* kv_tokens=100"):
            engine.generate(prompts[0], max_tokens=31)
        with pytest.raises(ValueError, match="101 tokens can never fit"):
            engine.logits(random_ids(101))
        assert free_pages(engine) == pages


@pytest.mark.parametrize("where", EVERYWHERE)
def test_any_end_token_stops(where):
    model = copy.deepcopy(model_of("qwen2"))
    sampling = Sampling(temperature=5, seed=1, max_tokens=6)
    with engine_on(where, model) as engine:
        free = engine.generate([5], sampling, ignore_eos=True).token_ids
    assert len(set(free)) == 6
    model.config.eos_token_id, model.generation_config.eos_token_id = free[4], [0, free[2]]
    with engine_on(where, model) as engine:
        done = engine.generate([5], sampling)
        assert (done.token_ids, done.finish_reason) == (free[:3], "stop")
        assert engine.generate([5], sampling, max_tokens=3).finish_reason == "stop"
        assert engine.generate([5, *free[:3]], sampling).token_ids == free[3:5]
        assert engine.generate([5], sampling, ignore_eos=True).token_ids == free


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "top_k": 5, "top_p": 0.9}], ids=str)
def test_nan_is_an_error_and_stays_in_its_sequence(where, fields):
    model = copy.deepcopy(model_of("qwen2"))
    model.model.embed_tokens.weight[0, 3] = torch.nan
    with engine_on(where, model) as engine:
        expected = engine.generate([5, 6], SHORT, **fields)
        neighbour = engine.stream([5, 6], SHORT, **fields)
        first = next(neighbour)
        with pytest.raises(RuntimeError, match="the logits are NaN or infinite"):
            engine.generate([5, 0, 7], **fields)
        with pytest.raises(RuntimeError, match="the logits are NaN or infinite"):
            engine.logits([5, 0, 7])
        assert [p.token_ids[0] for p in (first, *neighbour)] == expected.token_ids
        assert engine.generate([5, 6], SHORT, **fields) == expected


@pytest.mark.parametrize("where", ["torch", GPU])
@pytest.mark.parametrize("how", ["closed", "dropped", "interrupted"])
def test_abandoning_a_stream_stops_the_work_and_frees_the_pages(where, how):
    with long_running(where) as engine:
        pages = free_pages(engine)
        if where == "gpu":  # one launch, so that only the stop flag can end it early
            executor_of(engine).configure(Launch(steps=65536))
        stream = engine.stream([5], ENDLESS)
        next(stream)
        (request,) = engine._worker.policy.running
        if how == "closed":
            stream.close()
        elif how == "dropped":
            del stream
        else:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                list(stream)
        assert free_pages(engine) == pages
        assert request.position < 20_000
        assert len(engine.generate([5], SHORT).token_ids) == 4


@pytest.mark.parametrize("where", KERNELS)
def test_the_kernel_obeys_the_stop_flag_at_the_next_step(where, monkeypatch):
    with engine_on(where, model_of("llama")) as engine:
        executor, positions = executor_of(engine), []
        launch = executor.kernel.launch

        def first_launch_is_stopped():
            positions.append(executor._mailbox.sequences["position"][0])
            executor._mailbox.stop.fill(len(positions) == 1)
            launch()

        monkeypatch.setattr(executor.kernel, "launch", first_launch_is_stopped)
        assert len(engine.generate([5], SHORT).token_ids) == 4
        assert positions == [0, 0]


@pytest.mark.parametrize("where", ["float32", GPU])
def test_a_request_joins_a_running_one(where):
    with long_running(where) as engine:
        expected = engine.generate([7, 8], SHORT)
        stream = engine.stream([5], ENDLESS)
        next(stream)
        assert engine.generate([7, 8], SHORT) == expected
        assert not engine._worker.policy.running[0].finished


@pytest.mark.parametrize("where", ["float32", GPU])
def test_threads_share_two_engines(where):
    with engine_on(where, model_of("llama")) as a, engine_on(where, model_of("qwen3")) as b:

        def job(number):
            sampling = Sampling(max_tokens=20, temperature=1, seed=number)
            return (a, b)[number % 2].generate(random_ids(1 + number, number), sampling)

        with ThreadPoolExecutor(12) as threads:
            assert list(threads.map(job, range(48))) == list(map(job, range(48)))


@pytest.mark.parametrize("where", ["torch", GPU])
def test_closing_ends_open_streams_with_an_error(where):
    engine = long_running(where)
    stream = engine.stream([5], ENDLESS)
    next(stream)
    engine.close()
    engine.close()
    for call in (lambda: list(stream), lambda: engine.generate([5]), lambda: engine.logits([5])):
        with pytest.raises(RuntimeError, match="the engine is closed"):
            call()


def test_an_executor_fault_reaches_the_caller_and_passes(monkeypatch):
    with engine_on("torch", model_of("llama")) as engine:
        pages, expected = free_pages(engine), engine.generate([5], SHORT)
        with monkeypatch.context() as patch:
            patch.setattr(executor_of(engine), "run", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                engine.generate_batch([[5]] * 20)
            assert free_pages(engine) == pages
        assert engine.generate([5], SHORT) == expected


def test_an_error_that_is_kept_does_not_keep_the_weights():
    engine = engine_on("torch", model_of("llama"))
    executor = weakref.ref(executor_of(engine))
    executor()._vectors.pop("model.norm.weight")
    with pytest.raises(KeyError, match="norm") as kept:
        engine.generate([5])
    engine.close()
    assert executor() is None
    assert "reference/executor.py" in kept.value.__notes__[0]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_not_a_hang():
    with long_running("torch") as engine:
        stream = engine.stream([5], ENDLESS)
        next(stream)
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            try:
                list(stream)
            finally:
                os._exit("the process forked" not in str(sys.exception()))
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("where", KERNELS)
def test_logits_do_not_wait_for_a_neighbours_answer(where):
    with engine_on(where, model_of("llama")) as engine:
        events, out = SimpleQueue(), torch.empty(2, 331, device=engine.device)
        neighbour = Request(tokens=[5], max_length=9, events=events)
        scoring = Request(tokens=[5, 6], max_length=2, events=events, logits=out)
        engine._worker.submit([neighbour, scoring])
        first, second = events.get(), events.get()
        assert (len(first.samples.tokens), second.request) == (1, scoring)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_program_exits_cleanly_in_mid_stream(folder, device):
    (folder / "tokenizer.json").unlink()
    program = (
        f"import rooftop; engine = rooftop.Engine.from_pretrained({str(folder)!r}, {device!r});"
        "stream = engine.stream([5], max_tokens=2000, ignore_eos=True); next(stream)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "Converting float32 weights to bfloat16.\n")


@pytest.mark.parametrize("where", KERNELS)
def test_what_cannot_fit_the_card_is_refused(where):
    with pytest.raises(ValueError, match="blocks=999 cannot be resident"):
        engine_on(where, model_of("llama"), launch=Launch(blocks=999))
    with pytest.raises(torch.OutOfMemoryError, match="kv_tokens=1000000000"):
        engine_on(where, model_of("llama"), kv_tokens=10**9)


@pytest.mark.parametrize("where", KERNELS)
def test_a_wait_past_its_deadline_is_an_exception_and_the_engine_lives_on(where):
    with engine_on(where, model_of("llama")) as engine:
        pages, expected = free_pages(engine), engine.generate([5], SHORT)
        kernel = executor_of(engine).kernel.arguments
        phase = next(p for p in kernel.program if p.op == Op.DRAW)
        phase.workers += 1  # a block that never arrives
        timeout, kernel.timeout_ns = kernel.timeout_ns, 3_000_000
        with pytest.raises(TimeoutError, match=r"0.003 s into a step, block \d+ was still waiting"):
            engine.generate([5], SHORT, temperature=1)
        assert free_pages(engine) == pages
        phase.workers -= 1
        kernel.timeout_ns = timeout
        assert engine.generate([5], SHORT) == expected


@pytest.mark.gpu
def test_beside_another_programs_kernels():
    program = (
        "import torch; x = torch.randn(4096, 4096, device='cuda'); x @ x; print(flush=True)\n"
        "for _ in range(20_000): (x @ x).sum().item()"
    )
    sampling = Sampling(max_tokens=500, ignore_eos=True, temperature=1, seed=0, logprobs=True)
    with Engine.from_pretrained(model_of("qwen3")) as engine:
        expected = engine.generate([5], sampling)
        with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
            try:
                other.stdout.readline()
                x = torch.randn(4096, 4096, device="cuda")
                for _ in range(5):
                    x @ x  # and this process's own, on another stream
                    assert engine.generate([5], sampling) == expected
                assert other.poll() is None
            finally:
                other.kill()


@pytest.mark.gpu
def test_closing_frees_the_gpu_memory():
    gc.collect()
    before = torch.cuda.memory_allocated()
    engine = Engine.from_pretrained(model_of("qwen3"))
    engine.generate([5], SHORT)
    assert torch.cuda.memory_allocated() > before
    engine.close()
    assert torch.cuda.memory_allocated() == before
