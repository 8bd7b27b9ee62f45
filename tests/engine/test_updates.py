"""New weights from iterators and from models. No request ever runs on mixed ones."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch

from rooftop import Engine, Sampling
from rooftop.engine import updates
from rooftop.engine.cuda.weights import packing

from ..checkpoints import CASES, MORE_CASES, model_of, random_model
from ..emulator import KERNELS
from .executors import Ledger, engine_on, eventually, executor_of
from .test_adapters import IDS, judged, with_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORT = Sampling(max_tokens=2, ignore_eos=True, logprobs=True, seed=0)


@pytest.fixture(autouse=True)
def a_group_for_each_layer(monkeypatch):
    monkeypatch.setattr(updates, "GROUP_BYTES", 1)


def renewed(case):
    return random_model((CASES | MORE_CASES)[case], seed=1)


def answer_of(where, model, **options):
    with engine_on(where, model, **options) as engine:
        return engine.generate([5, 6], SHORT)


def through_one_buffer(model, device="cpu"):
    """Gives the tensors as a broadcast would, each in the memory of the one before."""
    buffer = torch.empty(max(t.numel() for t in model.state_dict().values()), device=device)
    for name, tensor in model.state_dict().items():
        yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)


def failing(model, count, error=OSError):
    yield from list(model.state_dict().items())[:count]
    raise error("the trainer is gone")


@pytest.mark.parametrize(
    ("where", "case"),
    [
        *(("float32", case) for case in ("llama", "phi3", "qwen3-moe", "gemma4-e2b")),
        *(pytest.param(*kernel.values, "llama", marks=kernel.marks) for kernel in KERNELS),
    ],
)
def test_an_iterator_gives_the_results_of_a_fresh_engine(where, case):
    new = renewed(case)
    with engine_on(where, model_of(case), prefix_cache=True) as engine:
        old = engine.generate([5, 6], SHORT)
        engine.update_weights(through_one_buffer(new, engine.device))
        done = engine.generate([5, 6], SHORT)
        assert (old.weights_version, done.weights_version) == (0, 1)
    assert old != done == answer_of(where, new)


def test_an_iterators_tensors_are_held_a_layer_at_a_time(monkeypatch):
    model, copies, most = random_model(CASES["llama3"] | {"num_hidden_layers": 6}), [], []
    with engine_on("float32", model) as engine:
        executor = executor_of(engine)

        def update(parts, update=executor.update):
            copies.extend(weakref.ref(tensor.untyped_storage()) for tensor in parts.values())
            update(parts)
            most.append(sum(copy() is not None for copy in copies))

        monkeypatch.setattr(executor, "update", update)
        engine.update_weights(model.named_parameters())
    assert most == [1, *[9] * 6, 1, 1]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_after_an_iterator_has_failed_nothing_runs_until_its_tensors_are_given_again(error):
    old, new = model_of("llama3"), renewed("llama3")
    with engine_on("float32", old) as engine:
        before = engine.generate([5, 6], SHORT)
        with pytest.raises(error, match="is gone"):
            engine.update_weights(failing(new, 1, error))  # before a group is whole
        assert engine.generate([5, 6], SHORT) == before
        with pytest.raises(error, match="is gone"):
            engine.update_weights(failing(new, 12, error))
        for request in engine.generate, engine.score, engine.logits:
            with pytest.raises(RuntimeError, match=r"failed part of the way.* 10 more"):
                request([5, 6])
        engine.update_weights({"model.embed_tokens.weight": old.model.embed_tokens.weight})
        with pytest.raises(RuntimeError, match=r"9 more .* model.layers.0.input_layernorm"):
            engine.generate([5, 6])
        engine.update_weights(old.model.layers[0].state_dict(prefix="model.layers.0."))
        assert engine.generate([5, 6], SHORT) == before
        assert (engine.stats().weights_version, engine.stats().fault) == (2, None)


@pytest.mark.parametrize("where", KERNELS)
def test_an_update_that_fails_while_it_packs_needs_all_tensors_again(where, monkeypatch):
    new, pack, calls = renewed("llama"), packing.pack, iter(range(3))

    def pack_a_few(*given):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError("no room to pack")
        return pack(*given)

    with engine_on(where, model_of("llama"), weight_format="packed") as engine:
        with monkeypatch.context() as patched:
            patched.setattr(packing, "pack", pack_a_few)
            with pytest.raises(torch.OutOfMemoryError, match="no room"):
                engine.update_weights(new.model.layers[1].state_dict(prefix="model.layers.1."))
        for name, tensor in new.named_parameters():
            with pytest.raises(RuntimeError, match="failed part of the way"):
                engine.generate([5])
            engine.update_weights({name: tensor})
        assert engine.generate([5, 6], SHORT) == answer_of(where, new, weight_format="packed")


def test_tied_tensors_that_differ_are_refused_even_far_apart():
    tensors = dict(renewed("llama").state_dict())
    tensors["lm_head.weight"] = tensors["lm_head.weight"].roll(1, 1)
    with engine_on("float32", model_of("llama")) as engine:
        with pytest.raises(ValueError, match=r"lm_head\.weight differs"):
            engine.update_weights(iter(tensors.items()))
        with pytest.raises(RuntimeError, match="failed part of the way"):
            engine.generate([5])


def test_a_request_waits_for_the_last_of_an_iterator_which_runs_in_its_own_thread():
    tensors, threads = list(model_of("llama").named_parameters()), set()
    with Engine(Ledger(), None) as engine, ThreadPoolExecutor() as others:
        later = []

        def pairs():
            yield from tensors[:12]
            threads.add(threading.current_thread())
            with pytest.raises(RuntimeError, match="cannot use the engine"):
                engine.generate([5])
            later.append(others.submit(engine.generate, [5], SHORT))
            eventually(lambda: len(engine._worker.policy.waiting) == 1)
            yield from tensors[12:]

        engine.update_weights(pairs())
        assert later[0].result() == engine.generate([5], SHORT)
        assert (later[0].result().weights_version, threads) == (1, {threading.current_thread()})


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
@pytest.mark.parametrize("kind", [dict, iter])
def test_the_prefixes_of_compile_and_ddp_are_ignored(prefix, kind):
    new = renewed("llama")
    with engine_on("float32", model_of("llama")) as engine:
        engine.update_weights(kind(new.state_dict(prefix=prefix).items()))
        assert engine.generate([5, 6], SHORT) == answer_of("float32", new)


@pytest.mark.parametrize("case", ["llama", "phi3"])
def test_a_peft_model_is_merged_and_left_unchanged(case):
    model = with_lora(case, target_modules="all-linear")
    expected = judged(model)
    with engine_on("float32", model_of(case)) as engine:
        for given in model, torch.compile(model):  # and merging twice adds nothing twice
            engine.update_weights(given)
            torch.testing.assert_close(engine.logits(IDS), expected, atol=2e-4, rtol=0)
        with model.disable_adapter():
            engine.update_weights(model)
        torch.testing.assert_close(engine.logits(IDS), judged(model_of(case)), atol=2e-4, rtol=0)
    assert torch.equal(judged(model), expected)


def test_an_adapter_that_unties_the_tables_needs_an_engine_that_was_loaded_from_it():
    model = with_lora("llama", target_modules=["lm_head"])
    with engine_on("float32", model_of("llama")) as engine, pytest.raises(ValueError, match="tied"):
        engine.update_weights(model)
    with engine_on("float32", model) as engine:
        model.base_model.model.lm_head.scaling["default"] *= 2
        engine.update_weights(model)
        torch.testing.assert_close(engine.logits(IDS), judged(model), atol=2e-4, rtol=0)


@pytest.mark.parametrize("is_own_thread", [True, False])
def test_a_close_does_not_wait_for_the_iterator_of_an_update(is_own_thread):
    """A signal's handler runs in the iterator's own thread."""
    tensors, engine = list(model_of("llama").named_parameters()), Engine(Ledger(), None)
    errors = SimpleQueue()

    def pairs():
        yield from tensors[:12]
        if is_own_thread:
            engine.close()
        else:
            (closer := threading.Thread(target=engine.close, daemon=True)).start()
            closer.join()
        yield from tensors[12:]

    def update():
        try:
            engine.update_weights(pairs())
        except RuntimeError as error:
            errors.put(str(error))

    threading.Thread(target=update, daemon=True).start()
    assert errors.get(timeout=60) == "the engine is closed"
    assert (engine.stats().weights_version, engine.stats().closed) == (0, True)


def test_a_module_that_only_holds_the_model_is_refused_by_name():
    with Engine(Ledger(), None) as engine, pytest.raises(TypeError, match="ModuleDict is not a"):
        engine.update_weights(torch.nn.ModuleDict({"policy": model_of("llama")}))
