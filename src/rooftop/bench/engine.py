"""Decode speed through the public API, beside two baselines on the same weights."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..engine import Engine, Sampling
from .graph_baseline import GreedyDecoder
from .shapes import random_model

PROMPT_TOKENS = 128
TIMED_TOKENS = 128
REPEATS = 5
GREEDY = Sampling(ignore_eos=True)
TOP_P = Sampling(ignore_eos=True, temperature=0.8, top_p=0.9, seed=0)
# Two bf16 runs of these models differ by a few percent; unrelated logits by 140%.
LOGIT_TOLERANCE = 0.15


@dataclass(frozen=True)
class Result:
    """Milliseconds. All but the first are per step."""

    shape: str
    first_token: float
    batch_1: float
    batch_8: float
    batch_16: float
    top_p: float
    graph_baseline: float | None
    transformers: float | None


def measure(shape: str, device: torch.device, baselines: bool) -> Result:
    model = random_model(shape, device)
    generator = torch.Generator().manual_seed(0)
    size = 16, PROMPT_TOKENS
    prompts = torch.randint(model.config.vocab_size, size, generator=generator).tolist()

    with Engine.from_pretrained(model, device) as engine:
        first_answers = []

        def ours(batch: int, sampling: Sampling) -> tuple[float, float]:
            def generate(count: int) -> None:
                done = engine.generate_batch(prompts[:batch], replace(sampling, max_tokens=count))
                if count > TIMED_TOKENS and sampling is GREEDY:
                    first_answers.append(done[0].token_ids)

            return _first_and_further(generate, REPEATS)

        first_token, batch_1 = ours(1, GREEDY)
        others = ours(8, GREEDY)[1], ours(16, GREEDY)[1], ours(1, TOP_P)[1]
        check(engine, model, prompts[0], first_answers)

    with torch.no_grad():
        graph = _graph_baseline(model) if baselines else None
        stock = _transformers_baseline(model, prompts[0]) if baselines else None
    return Result(shape, first_token, batch_1, *others, graph, stock)


def check(engine: Engine, model: Any, prompt: list[int], answers: list[list[int]]) -> None:
    """Every timed answer to the prompt is the greedy one, by logits that transformers confirms."""
    ids = prompt + answers[0][:-1]
    logits = engine.logits(ids)
    greedy = logits[len(prompt) - 1 :].argmax(-1).tolist()
    if any(answer != greedy for answer in answers):
        raise RuntimeError("the timed tokens are not the greedy tokens of the engine's own logits")
    expected = model(torch.tensor([ids], device=model.device)).logits[0].float()
    if not (error := (logits - expected).norm() / expected.norm()) <= LOGIT_TOLERANCE:
        raise RuntimeError(f"the engine's logits differ from those of transformers by {error:.0%}")


def _milliseconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def _first_and_further(generate: Callable[[int], object], repeats: int) -> tuple[float, float]:
    """The medians of the time to the first token, and of the time for each further one."""
    generate(2)
    pairs = [
        (_milliseconds(lambda: generate(1)), _milliseconds(lambda: generate(1 + TIMED_TOKENS)))
        for _ in range(repeats)
    ]
    short, long = map(statistics.median, zip(*pairs, strict=True))
    return short, (long - short) / TIMED_TOKENS


def _graph_baseline(model: Any) -> float:
    decoder = GreedyDecoder(model, PROMPT_TOKENS + TIMED_TOKENS, compiled=True)
    decoder.position.fill_(PROMPT_TOKENS + TIMED_TOKENS // 2)
    replay = decoder.as_graph()

    def replay_all() -> None:
        for _ in range(TIMED_TOKENS):
            replay()

    return statistics.median(_milliseconds(replay_all) for _ in range(3)) / TIMED_TOKENS


def _transformers_baseline(model: Any, prompt: list[int]) -> float:
    ids = torch.tensor([prompt], device=model.device)

    def generate(count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)

    generate(1 + TIMED_TOKENS)  # some of its kernels are chosen anew for each length
    return _first_and_further(generate, 1)[1]
