"""Decode speed through the public API, beside two baselines on the same weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import probes
from ..engine import Engine, Sampling
from ..engine.loading import has_kernel
from ..engine.models import describe
from ..engine.program import compile_program
from .cases import Case
from .graph_baseline import GreedyDecoder
from .shapes import SHAPES, random_model

Answers = dict[tuple[tuple[int, ...], Sampling], list[list[int]]]

GROUPS = tuple(SHAPES)
PROMPT_TOKENS = 128
TIMED_TOKENS = 128
MEAN_POSITION = PROMPT_TOKENS + TIMED_TOKENS // 2
GREEDY = Sampling(ignore_eos=True)
TOP_P = Sampling(ignore_eos=True, temperature=0.8, top_p=0.9, seed=0)
RUNS = {
    "batch 1": (1, GREEDY),
    "batch 8": (8, GREEDY),
    "batch 16": (16, GREEDY),
    "top-p": (1, TOP_P),
}
# Two bf16 runs of these models differ by a few percent; unrelated logits by 140%.
LOGIT_TOLERANCE = 0.15


def run(shape: str, device: torch.device, baselines: bool) -> Iterator[Case]:
    if not has_kernel(device):
        raise RuntimeError("bench engine needs a Hopper GPU (H100 or H200)")
    model = random_model(shape, device)
    generator = torch.Generator().manual_seed(0)
    size = 16, PROMPT_TOKENS
    prompts = torch.randint(model.config.vocab_size, size, generator=generator).tolist()

    with Engine.from_pretrained(model, device) as engine:
        answers: Answers = defaultdict(list)

        def generate(batch: int, sampling: Sampling, count: int) -> None:
            done = engine.generate_batch(prompts[:batch], replace(sampling, max_tokens=count))
            for prompt, completion in zip(prompts, done, strict=False):
                answers[tuple(prompt), sampling].append(completion.token_ids)

        timed = _first_and_further([partial(generate, *each) for each in RUNS.values()], 3)
        check(engine, model, answers)

    (first_token, one, _), peers = timed[0], {}
    if baselines:
        peers = {"CUDA graph": _graph(model), "transformers": _transformers(model, prompts[0])}
    bandwidth = probes.measure("memory").read_bandwidth
    for (name, (batch, _)), (_, seconds, spread) in zip(RUNS.items(), timed, strict=True):
        yield Case(
            group=shape,
            name=name,
            seconds=seconds,
            spread=spread,
            baselines=peers if name == "batch 1" else {"batch 1": one},
            share_of_roof=bandwidth and step_bytes(shape, batch) / bandwidth / seconds,
        )
    yield Case(
        group=shape,
        name="first token",
        seconds=first_token.median,
        spread=first_token.spread,
        baselines={},
        share_of_roof=bandwidth and step_bytes(shape, 0) / bandwidth / first_token.median,
    )


def step_bytes(shape: str, batch: int) -> int:
    """The weights and the KV that one step must read."""
    model = describe(SHAPES[shape], {})
    unread = 0 if model.tied else model.vocabulary * model.hidden  # the embedding
    weights = compile_program(model).parameters() - unread
    return 2 * (weights + batch * MEAN_POSITION * model.kv_elements_per_token())


def check(engine: Engine, model: Any, answers: Answers) -> None:
    """Each prompt always got one answer, which logits that transformers confirms allow."""
    for (prompt, sampling), repeats in answers.items():
        longest = max(repeats, key=len)
        if any(answer != longest[: len(answer)] for answer in repeats):
            raise RuntimeError("one prompt got different tokens in different timed runs")
        ids = [*prompt, *longest[:-1]]
        logits = engine.logits(ids)
        if not _allowed(logits[len(prompt) - 1 :], longest, sampling):
            raise RuntimeError("the timed tokens are not what the engine's own logits allow")
        expected = model(torch.tensor([ids], device=model.device)).logits[0].float()
        if not (error := (logits - expected).norm() / expected.norm()) <= LOGIT_TOLERANCE:
            raise RuntimeError(f"the logits differ from those of transformers by {error:.0%}")


def _allowed(logits: torch.Tensor, tokens: list[int], sampling: Sampling) -> bool:
    if not sampling.temperature:
        return logits.argmax(-1).tolist() == tokens
    chances = (logits.double() / sampling.temperature).softmax(-1)
    own = chances[range(len(tokens)), tokens][:, None]
    return bool((chances * (chances > own)).sum(-1).max() < sampling.top_p + 1e-3)


def _first_and_further(
    generators: Sequence[Callable[[int], object]], samples: int
) -> list[tuple[probes.Timing, float, float]]:
    """For each: the time to its first token, and the seconds and spread of each further one."""
    works = [partial(generate, count) for generate in generators for count in (1, 1 + TIMED_TOKENS)]
    timings = probes.time(works, wall=True, cold=False, samples=samples)
    return [
        (short, (long.median - short.median) / TIMED_TOKENS, long.spread)
        for short, long in zip(timings[::2], timings[1::2], strict=True)
    ]


@torch.no_grad()
def _graph(model: Any) -> float:
    decoder = GreedyDecoder(model, PROMPT_TOKENS + TIMED_TOKENS, compiled=True)
    decoder.position.fill_(MEAN_POSITION)
    return probes.time(decoder.step, graph=True, cold=False).median


def _transformers(model: Any, prompt: list[int]) -> float:
    ids = torch.tensor([prompt], device=model.device)

    def generate(count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)

    ((_, seconds, _),) = _first_and_further([generate], 1)
    return seconds
