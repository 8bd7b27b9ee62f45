"""The public surface."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from rooftop import Engine, Launch, Sampling

from ..checkpoints import byte_tokenizer, model_of
from ..emulator import GPU
from .executors import engine_on, free_pages

HOT = Sampling(temperature=2, seed=4, max_tokens=40, ignore_eos=True)


@pytest.fixture(scope="module", params=["float32", GPU])
def engine(request, saved_llama):
    with engine_on(request.param, saved_llama) as engine:
        yield engine


def test_a_stream_joins_to_the_completion(engine):
    done = engine.generate("the fox", HOT, logprobs=True)
    assert (len(done.token_ids), done.finish_reason, done.seed) == (40, "length", 4)
    assert done.text == byte_tokenizer().decode(done.token_ids, skip_special_tokens=True)
    pieces = list(engine.stream("the fox", HOT, logprobs=True))
    assert "".join(piece.text for piece in pieces) == done.text
    assert [token for piece in pieces for token in piece.token_ids] == done.token_ids
    assert [value for piece in pieces for value in piece.logprobs] == done.logprobs
    assert [piece.finish_reason for piece in pieces] == [None] * 39 + ["length"]
    assert engine.generate("the fox", HOT).logprobs is None


def test_a_stop_string_spans_tokens_and_ignores_the_prompt(engine):
    pages, whole = free_pages(engine), engine.generate("the lazy dog", HOT)
    texts = [piece.text for piece in engine.stream("the lazy dog", HOT)]
    at = next(i for i in range(5, 39) if all(t and t.isascii() for t in texts[i : i + 2]))
    stop = texts[at][-1] + texts[at + 1]
    done = engine.generate("the lazy dog", HOT, stop=["lazy dog", stop])
    assert (done.text, done.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert done.token_ids == whole.token_ids[: at + 2]
    assert free_pages(engine) == pages


def test_a_batch_keeps_its_order_and_mixes_kinds_of_prompt(engine):
    prompts = ["the fox", [{"role": "user", "content": "hi"}], np.array([4, 5]), torch.tensor([6])]
    samplings = [Sampling(max_tokens=9 - 2 * i, seed=i, temperature=1) for i in range(4)]
    assert engine.generate_batch(prompts, samplings) == list(
        map(engine.generate, prompts, samplings)
    )
    assert engine.generate_batch([]) == []


def test_bad_calls_are_explained_before_anything_runs(engine):
    for call, error, named in (
        (lambda: engine.generate_batch("text"), TypeError, "use generate"),
        (lambda: engine.generate_batch([[1], [-1]]), ValueError, "prompt 1: .* not -1"),
        (lambda: engine.generate_batch([[1]], [HOT, HOT]), ValueError, "1 prompts but 2"),
        (lambda: engine.generate([1], {"seed": 1}), TypeError, "rooftop.Sampling"),
        (lambda: engine.generate([1], max_new_tokens=1), TypeError, "max_new_tokens"),
        (lambda: engine.stream([]), ValueError, "empty"),
        (lambda: engine.logits("text"), TypeError, "token ids"),
    ):
        with pytest.raises(error, match=named):
            call()
    assert len(engine.generate([1], HOT).token_ids) == 40


def test_without_a_tokenizer_ids_still_work():
    with Engine.from_pretrained(model_of("llama"), "cpu") as engine:
        done = engine.generate([3], HOT, max_tokens=3)
        assert (len(done.token_ids), done.text) == (3, "")
        for prompt, stop in (("text", ()), ([3], "end")):
            with pytest.raises(ValueError, match="tokenizer"):
                engine.generate(prompt, stop=stop)


def test_the_pytorch_executor_says_that_it_serves(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with Engine.from_pretrained(model_of("llama")) as engine:
        assert engine.executor == "PyTorch on cpu"
    assert "No CUDA GPU was found" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0),
        ("max_tokens", 1.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", "1"),
        ("top_k", -2),
        ("top_p", 1.1),
        ("min_p", -0.1),
        ("seed", 2**64),
        ("seed", -1),
        ("stop", ""),
        ("stop", ["a", ""]),
        ("stop", [2]),
        pytest.param("stop", "a" * 1025, id="long-stop"),
        ("logprobs", 5),
        ("top_logprobs", 21),
        ("prompt_logprobs", 1),
        ("repetition_penalty", 0),
        ("frequency_penalty", -2.5),
        ("logit_bias", [1]),
        ("logit_bias", {"1": 1}),
        ("logit_bias", {1: float("-inf")}),
    ],
)
def test_a_bad_sampling_field_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        Sampling(**{name: value})


def test_one_stop_string_is_not_taken_for_its_letters():
    assert Sampling(stop="end") == Sampling(stop=["end"])
    assert Sampling(stop="end").stop == ("end",)


@pytest.mark.parametrize(
    "options",
    [{"device": "tpu"}, {"device": "cuda:99"}, {"max_context": 1}, {"kv_tokens": 0}, {"launch": 4}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} "):
        Engine.from_pretrained(model_of("llama"), **options)


@pytest.mark.parametrize("field", [{"steps": 0}, {"chunk": 2049}, {"blocks": -1}], ids=str)
def test_a_bad_launch_is_named(field):
    with pytest.raises(ValueError, match=f"^{next(iter(field))} must be"):
        Launch(**field)


def test_importing_has_no_side_effects():
    program = """
import sys, torch
before = set(sys.modules), torch.get_num_threads(), torch.is_grad_enabled()
import rooftop
new = {name.split(".")[0] for name in set(sys.modules) - before[0]}
assert not new & {"transformers", "triton", "cuda", "huggingface_hub"}, new
assert not torch.cuda.is_initialized()
assert before[1:] == (torch.get_num_threads(), torch.is_grad_enabled())
print("clean")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "clean\n", done.stderr
