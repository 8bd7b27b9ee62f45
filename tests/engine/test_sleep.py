"""An engine gives its memory back, and takes it again."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rooftop import Engine, Sampling
from rooftop.engine.capacity import Capacity
from rooftop.engine.kv import KvMemory

from ..checkpoints import CASES, model_of, random_ids, random_model
from ..emulator import KERNELS
from .executors import Brake, Ledger, engine_on, eventually, executor_of, layers_of
from .test_updates import SHORT, answer_of, renewed, through_one_buffer

EXACT = ["float32", *KERNELS]


def spilling():
    """Some of its packed units keep their high bytes elsewhere, behind a pointer."""
    model = random_model(CASES["llama"] | {"intermediate_size": 1100, "mlp_bias": True})
    model.model.layers[0].mlp.up_proj.weight[3, :9] = 2.0**-60
    return model


def held_by(engine):
    """Lists the memory of the pool and the scratch buffers, and that of the matrices."""
    executor, scratch = executor_of(engine), layers_of(engine)
    if memory := getattr(executor, "memory", None):
        scratch += [*memory.step_buffers.values(), *memory.pass_buffers.values()]
    matrices = memory.weights() if memory else executor._matrices.values()
    return [[weakref.ref(t.untyped_storage()) for t in each] for each in (scratch, matrices)]


@pytest.mark.parametrize("where", EXACT)
def test_waking_restores_the_bits(where):
    prompt = random_ids(70)
    with engine_on(where, spilling(), prefix_cache=True, weight_format="packed") as engine:
        before = engine.generate(prompt, SHORT)
        if where != "float32":
            assert any(
                len(m._spills) for m in executor_of(engine).memory.operands.matrices.values()
            )
        for _ in range(2):
            scratch, matrices = held_by(engine)
            gc.disable()
            try:
                engine.sleep()
                assert not any(memory() for memory in scratch)
                assert where == "float32" or not any(memory() for memory in matrices)
            finally:
                gc.enable()
            engine.sleep()
            assert engine.stats().asleep
            for request in engine.generate, engine.score, engine.logits:
                with pytest.raises(RuntimeError, match="asleep; call wake"):
                    request([5, 6])
            engine.wake()
            after = engine.generate(prompt, SHORT)
            assert (after, after.cached_tokens, after.weights_version) == (before, 0, 0)
        engine.wake()
        assert engine.generate(prompt, SHORT).cached_tokens == 64


@pytest.mark.parametrize("wakes_first", [True, False])
@pytest.mark.parametrize("where", EXACT)
def test_discarded_weights_need_a_full_update(where, wakes_first):
    new = renewed("llama")
    tensors = list(new.named_parameters())
    with engine_on(where, model_of("llama"), weight_format="packed") as engine:
        _, matrices = held_by(engine)
        engine.sleep(discard=wakes_first)
        engine.sleep(discard=True)
        assert not any(memory() for memory in matrices)
        if wakes_first:
            engine.wake()
        engine.update_weights(tensors[::2])
        assert engine.stats().asleep != wakes_first
        engine.wake()
        with pytest.raises(RuntimeError, match=r"discarded, so nothing runs until .* 10 more"):
            engine.generate([5])
        if not wakes_first:
            engine.sleep()
        engine.update_weights(tensors[1::2])
        engine.wake()
        assert engine.generate([5, 6], SHORT) == answer_of(where, new, weight_format="packed")


@pytest.mark.parametrize("where", EXACT)
def test_without_the_memory_to_wake_it_sleeps_on_and_loses_nothing(where, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("the trainer has it all")

    with engine_on(where, model_of("llama"), weight_format="packed") as engine:
        before = engine.generate([5, 6], SHORT)
        engine.sleep()
        with monkeypatch.context() as patched:
            patched.setattr(KvMemory, "_allocate", refuse)
            for waking in engine.wake, lambda: engine.update_weights(renewed("llama")):
                with pytest.raises(torch.OutOfMemoryError, match="has it all"):
                    waking()
                assert engine.stats().asleep
        engine.wake()
        assert engine.generate([5, 6], SHORT) == before


def test_a_pool_that_grew_wakes_at_its_first_size():
    long = Sampling(max_tokens=300, ignore_eos=True, seed=0)
    with Engine(Ledger(start=Capacity(64, 64)), None) as engine:
        first, before = engine.stats().free_pages, engine.generate([5], long)
        assert executor_of(engine).room.pages[0] > first
        engine.sleep()
        engine.wake()
        assert (engine.stats().free_pages, *executor_of(engine).room.pages) == (first, first)
        assert engine.generate([5], long) == before


def test_earlier_sequences_end_before_a_sleep_and_later_ones_are_refused():
    long = Sampling(max_tokens=30, ignore_eos=True)
    with Engine(Ledger(), None) as engine, ThreadPoolExecutor() as threads:
        expected, waiting = engine.generate([5], long), engine._worker.policy.waiting
        with Brake(executor_of(engine), steps=3) as brake:
            calls = [threads.submit(engine.generate, [5], long)]
            assert brake.holds.wait(60)
            for call in engine.sleep, lambda: engine.generate([5]), engine.wake:
                calls.append(threads.submit(call))
                eventually(lambda: len(waiting) == len(calls) - 1)
            last = threads.submit(engine.generate, [5], long)
            eventually(lambda: len(waiting) == 4)
        assert calls[0].result().token_ids == last.result().token_ids == expected.token_ids
        assert "asleep" in str(calls[2].exception())


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu", "torch-on-gpu"])
def test_the_card_gets_its_memory_back(where):
    model = random_model(CASES["llama"] | {"vocab_size": 500_000})
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with engine_on(where, model, kv_tokens=1 << 21) as engine:
        answers = engine.generate_batch([[5, 6]], SHORT, 20, temperature=1, seed=1, min_tokens=1)
        assert torch.cuda.memory_reserved() - before > 500e6
        engine.sleep()
        assert torch.cuda.memory_reserved() - before < 80e6  # cuBLAS keeps its workspace
        engine.update_weights(through_one_buffer(model, "cuda"))
        engine.wake()
        again = engine.generate_batch([[5, 6]], SHORT, 20, temperature=1, seed=1, min_tokens=1)
        assert again == answers
