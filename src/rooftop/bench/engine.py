"""The engine's speed through the public API, beside two baselines on the same weights."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import probes
from ..engine import Engine, Sampling
from ..engine.cuda.matrix import UNIT_BYTES, Format
from ..engine.loading import has_kernel
from ..engine.models import describe
from ..engine.options import WeightFormat
from ..engine.program import compile_program
from .cases import Case
from .graph_baseline import GreedyDecoder
from .shapes import SHAPES, random_model

Answers = dict[tuple[tuple[int, ...], Sampling], list[list[int]]]

GROUPS = tuple(SHAPES)
FORMATS: dict[WeightFormat, Format] = {"bf16": Format.BF16, "packed": Format.PACKED}
PROMPT_TOKENS = 128
TIMED_TOKENS = 128
MEAN_POSITION = PROMPT_TOKENS + TIMED_TOKENS // 2
LONG_CONTEXT = 8192
FIRST_TOKENS = 128, 2048
GREEDY = Sampling(ignore_eos=True)
TOP_P = Sampling(ignore_eos=True, temperature=0.8, top_p=0.9, seed=0)
# Two bf16 runs of these models differ by a few percent; unrelated logits by 140%.
LOGIT_TOLERANCE = 0.15
CHECKED_ROWS = 256
# Normal weights hold 0.008% of exceptions to packing. With these they pass SmolLM2's worst matrix.
PLANTED_EXCEPTIONS = 0.012e-2


class Run(NamedTuple):
    batch: int
    sampling: Sampling
    prompt: int = PROMPT_TOKENS


RUNS = {
    "batch 1": Run(1, GREEDY),
    "batch 8": Run(8, GREEDY),
    "batch 16": Run(16, GREEDY),
    "top-p": Run(1, TOP_P),
    f"context {LONG_CONTEXT}": Run(1, GREEDY, LONG_CONTEXT),
}


def run(shape: str, device: torch.device, baselines: bool) -> Iterator[Case]:
    if not has_kernel(device):
        raise RuntimeError("bench engine needs a Hopper GPU (H100 or H200)")
    model = plant_exceptions(random_model(shape, device))
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(
        model.config.vocab_size, (16, LONG_CONTEXT), generator=generator
    ).tolist()
    answers: Answers = defaultdict(list)  # shared, so that both formats must give the same tokens
    cases: list[Case] = []
    for weight_format, format in FORMATS.items():
        context = LONG_CONTEXT + 2 * TIMED_TOKENS
        with Engine.from_pretrained(model, device, context, weight_format=weight_format) as engine:
            cases += _cases(engine, shape, format, prompts, answers)
            if format is Format.PACKED:
                check(engine, model, answers)
    if baselines:
        peers = {"CUDA graph": _graph(model), "transformers": _transformers(model, prompts[0])}
        cases[0] = replace(cases[0], baselines=peers)
    yield from cases


def plant_exceptions(model: Any) -> Any:
    generator = torch.Generator(model.device).manual_seed(0)
    for weights in (p.view(-1) for p in model.parameters() if p.ndim == 2):
        count = round(PLANTED_EXCEPTIONS * len(weights))
        weights[torch.randint(len(weights), (count,), generator=generator, device=model.device)] = (
            1e-9
        )
    return model


def _cases(
    engine: Engine, shape: str, format: Format, prompts: list[list[int]], answers: Answers
) -> Iterator[Case]:
    def generate(batch: list[list[int]], sampling: Sampling, count: int) -> None:
        done = engine.generate_batch(batch, replace(sampling, max_tokens=count))
        for prompt, completion in zip(batch, done, strict=True):
            answers[tuple(prompt), sampling].append(completion.token_ids)

    starts = itertools.count()

    def first_token(length: int) -> None:
        """Of a prompt that no cache has seen."""
        generate([[next(starts), *prompts[0][1:length]]], GREEDY, 1)

    roof, model = probes.measure(["memory", "tensor"]), describe(SHAPES[shape], {})
    head = model.vocabulary * model.hidden
    weights = compile_program(model).parameters() - (0 if model.tied else head)  # that a step reads
    weight_bytes = 2 * weights * UNIT_BYTES[format] / UNIT_BYTES[Format.BF16]
    group = f"{shape}, {format.name.lower()}"

    def share(seconds: float, kv_tokens: int, flops: float = 0) -> float | None:
        if not roof.read_bandwidth or not roof.bf16_flops:
            return None
        size = weight_bytes + 2 * kv_tokens * model.kv_elements_per_token()
        return max(size / roof.read_bandwidth, flops / roof.bf16_flops) / seconds

    batches = [[prompt[: run.prompt] for prompt in prompts[: run.batch]] for run in RUNS.values()]
    runs = [
        partial(generate, b, run.sampling) for b, run in zip(batches, RUNS.values(), strict=True)
    ]
    timed = _further_tokens(runs, 3)
    for (name, run), (seconds, spread) in zip(RUNS.items(), timed, strict=True):
        yield Case(
            group=group,
            name=name,
            seconds=seconds,
            spread=spread,
            baselines={} if name == "batch 1" else {"batch 1": timed[0][0]},
            share_of_roof=share(seconds, run.batch * (run.prompt + TIMED_TOKENS // 2)),
        )
    for length in FIRST_TOKENS:
        timing = probes.time(partial(first_token, length), wall=True, cold=False, samples=7)
        attention = 2 * length**2 * model.layers * model.heads * model.head_size
        yield Case(
            group=group,
            name=f"first token of {length}",
            seconds=timing.median,
            spread=timing.spread,
            baselines={},
            share_of_roof=share(timing.median, 0, 2 * length * (weights - head) + attention),
        )


def check(engine: Engine, model: Any, answers: Answers) -> None:
    """Each prompt always got one answer, which logits that transformers confirms allow."""
    for (prompt, sampling), repeats in answers.items():
        longest = max(repeats, key=len)
        if any(answer != longest[: len(answer)] for answer in repeats):
            raise RuntimeError("one prompt got different tokens in different timed runs")
        ids = [*prompt, *longest[:-1]]
        logits = engine.logits(ids)[-CHECKED_ROWS:]
        if not _allowed(logits[-len(longest) :], longest, sampling):
            raise RuntimeError("the timed tokens are not what the engine's own logits allow")
        outputs = model(torch.tensor([ids], device=model.device), logits_to_keep=CHECKED_ROWS)
        expected = outputs.logits[0].float()
        if not (error := (logits - expected).norm() / expected.norm()) <= LOGIT_TOLERANCE:
            raise RuntimeError(f"the logits differ from those of transformers by {error:.0%}")


def _allowed(logits: torch.Tensor, tokens: list[int], sampling: Sampling) -> bool:
    if not sampling.temperature:
        return logits.argmax(-1).tolist() == tokens
    chances = (logits.double() / sampling.temperature).softmax(-1)
    own = chances[range(len(tokens)), tokens][:, None]
    return bool((chances * (chances > own)).sum(-1).max() < sampling.top_p + 1e-3)


def _further_tokens(
    generators: Sequence[Callable[[int], object]], samples: int
) -> list[tuple[float, float]]:
    """For each: the seconds of a token after the first, and their spread."""
    works = [partial(generate, count) for generate in generators for count in (1, 1 + TIMED_TOKENS)]
    timings = probes.time(works, wall=True, cold=False, samples=samples)
    return [
        ((long.median - short.median) / TIMED_TOKENS, long.spread)
        for short, long in zip(timings[::2], timings[1::2], strict=True)
    ]


@torch.no_grad()
def _graph(model: Any) -> float:
    decoder = GreedyDecoder(model, PROMPT_TOKENS + TIMED_TOKENS, compiled=True)
    decoder.position.fill_(MEAN_POSITION)
    return probes.time(decoder.step, graph=True, cold=False).median


def _transformers(model: Any, prompt: list[int]) -> float:
    ids = torch.tensor([prompt[:PROMPT_TOKENS]], device=model.device)

    def generate(count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)

    ((seconds, _),) = _further_tokens([generate], 1)
    return seconds
