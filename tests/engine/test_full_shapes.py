import multiprocessing

import pytest
import torch

from rooftop import Engine, Sampling
from rooftop.bench.engine import plant_exceptions
from rooftop.bench.shapes import SHAPES, random_model

from ..checkpoints import SMOLLM_EXCEPTIONS, random_ids
from .executors import executor_of, layers_of
from .judge import Judge

pytestmark = pytest.mark.large
DEVICE = torch.device("cuda", 0)


@pytest.mark.parametrize("shape", SHAPES)
def test_accuracy_and_same_bits(shape):
    model = random_model(shape, DEVICE)
    generator = torch.Generator(DEVICE).manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.normal_(1, 0.2, generator=generator)
    ids = random_ids(600, vocabulary=model.config.vocab_size)
    prompts = [ids[: 1 + 17 * i] for i in range(16)]
    sampling = Sampling(max_tokens=8, temperature=1, top_p=0.9, seed=0, logprobs=True)
    with Engine.from_pretrained(model) as engine:
        logits = engine.logits(ids)
        alone = [engine.generate(prompt, sampling) for prompt in prompts[::5]]
        assert engine.generate_batch(prompts, sampling)[::5] == alone
        assert torch.equal(engine.logits(ids[:257]), logits[:257])
    Judge(model, ids, in_place=True).check("gpu", logits)


def peak_beyond_the_kv_pages(folder):
    with Engine.from_pretrained(folder, weight_format="bf16") as engine:
        engine.generate_batch([random_ids(100)] * 16, Sampling(max_tokens=20, temperature=1))
        return torch.cuda.max_memory_reserved() - sum(map(len, layers_of(engine)))


def test_peak_memory_when_loading_from_files(tmp_path):
    """In float32, whose 1 GB embedding must be converted on the way."""
    model = random_model("Llama-3.2-1B", DEVICE)
    weight_bytes = 2 * model.num_parameters()
    model.model.embed_tokens.float()
    model.save_pretrained(tmp_path)
    # A fresh process, since this one's allocator has room left over from earlier tests.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        extra = pool.apply(peak_beyond_the_kv_pages, [tmp_path]) - weight_bytes
    print(f"{extra / 1e6:.0f} MB beyond the weights and the KV pages")
    assert 0 < extra < 0.5e9  # which leaves 1 GB for the CUDA context


def test_packed_weights_are_smaller_and_give_the_same_bits():
    model, ids = plant_exceptions(random_model("Llama-3.2-1B", DEVICE)), random_ids(300)
    sizes, results = [], []
    for weight_format in ("bf16", "packed"):
        with Engine.from_pretrained(model, weight_format=weight_format) as engine:
            matrices = executor_of(engine).memory.operands.matrices.values()
            sizes.append(sum(matrix.nbytes for matrix in matrices))
            answer = engine.generate(ids, max_tokens=20, logprobs=True, seed=0)
            results.append((engine.logits(ids), answer))
    assert sizes[1] <= 0.78 * sizes[0]
    assert sum(matrix.exceptions for matrix in matrices) >= SMOLLM_EXCEPTIONS * sizes[0] / 2
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_a_prompt_of_32768_tokens_needs_no_more_memory_than_one_of_2048():
    model, ids = random_model("Qwen3-0.6B", DEVICE), random_ids(32768, vocabulary=151936)
    with Engine.from_pretrained(model, max_context=32800, prefix_cache=False) as engine:
        peaks = []
        for prompt in (ids[:2048], ids):
            torch.cuda.reset_peak_memory_stats()
            answer = engine.generate(prompt, max_tokens=20, logprobs=True, ignore_eos=True)
            scores = engine.score(prompt + answer.token_ids)
            peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= peaks[0]
    assert scores[-20:] == answer.logprobs
    ids = torch.tensor([ids + answer.token_ids], device=DEVICE)
    judged = model(ids[:, :-1], logits_to_keep=200).logits[0].float().log_softmax(1)
    assert scores[-200:] == pytest.approx(judged[range(200), ids[0, -200:]].tolist(), abs=0.1)
