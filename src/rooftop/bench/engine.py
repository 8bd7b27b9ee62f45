"""The engine's speed through the public API, beside two baselines on the same weights."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import probes
from ..engine import Engine, Sampling
from ..engine.checkpoint import open_checkpoint
from ..engine.options import WeightFormat
from ..engine.program import Program, compile_program
from ..engine.weights.binding import choose_formats
from ..engine.weights.footprint import token_bytes, token_products
from ..engine.weights.formats import NAMED_FORMATS, quantise
from ..runtime.card import require_kernels
from .cases import Case
from .graph_baseline import GreedyDecoder
from .shapes import NAMED_SHAPES, SHAPES, random_model

Answers = dict[tuple[tuple[int, ...], Sampling], list[list[int]]]

PROMPT_TOKENS = 128
TIMED_TOKENS = 128
MEAN_POSITION = PROMPT_TOKENS + TIMED_TOKENS // 2
LONG_CONTEXT = 8192
ROLLOUT_LENGTHS = 100, 1000  # of each prompt, and of each answer
ROLLOUT_KV_TOKENS = 300_000
GREEDY = Sampling(ignore_eos=True)
TOP_P = Sampling(ignore_eos=True, temperature=0.8, top_p=0.9, seed=0)
# Two bf16 runs of these models differ by a few percent; unrelated logits by 140%.
LOGIT_TOLERANCE = 0.15
CHECKED_ROWS = 256
CHECKED_PROMPTS = 16  # of a batch
# Normal weights hold 0.008% of exceptions to packing. With these they pass SmolLM2's worst matrix.
PLANTED_EXCEPTIONS = 0.012e-2


class Run(NamedTuple):
    batch: int
    sampling: Sampling
    prompt: int = PROMPT_TOKENS


class Subject(NamedTuple):
    shape: str
    formats: tuple[WeightFormat, ...]
    is_wide: bool = False  # it has large batches, a long prompt and a rollout


NARROW_RUNS = {
    **{f"batch {size}": Run(size, GREEDY) for size in (1, 8, 16)},
    "top-p": Run(1, TOP_P),
    f"context {LONG_CONTEXT}": Run(1, GREEDY, LONG_CONTEXT),
}
WIDE_RUNS = {f"batch {size}": Run(size, GREEDY) for size in (1, 16, 64, 256)}
LOSSLESS: tuple[WeightFormat, ...] = "bf16", "packed"
SUBJECTS = {
    **{shape: Subject(shape, LOSSLESS) for shape in NAMED_SHAPES},
    "Llama-3.1-8B-fp8": Subject("Llama-3.1-8B", ("fp8",)),
    "Llama-3.1-8B-nf4": Subject("Llama-3.1-8B", ("nf4",)),
    **{
        f"{shape}-wide": Subject(shape, ("auto",), is_wide=True)
        for shape in ("Qwen3-0.6B", "Llama-3.1-8B", "Qwen3-30B-A3B")
    },
}
GROUPS = tuple(SUBJECTS)


def run(group: str, device: torch.device, baselines: bool) -> Iterator[Case]:
    require_kernels(device)
    (shape, formats, is_wide), roof = SUBJECTS[group], probes.measure(["memory", "tensor"])
    model = plant_exceptions(random_model(shape, device))
    generator, size = torch.Generator().manual_seed(0), (256, LONG_CONTEXT)
    prompts = torch.randint(model.config.vocab_size, size, generator=generator).tolist()
    context = min(LONG_CONTEXT + 2 * TIMED_TOKENS, model.config.max_position_embeddings)
    answers: Answers = defaultdict(list)  # shared, so that both formats must give the same tokens
    cases: list[Case] = []
    program = compile_program(open_checkpoint(model).model)  # whose bytes and products set the roof
    for format in formats:
        options: dict[str, Any] = {"weight_format": format, "prefix_cache": False}
        options["kv_tokens"] = ROLLOUT_KV_TOKENS if is_wide else None
        with Engine.from_pretrained(model, device, context, **options) as engine:
            bench = Bench(engine, program, f"{shape}, {format}", format, roof, answers)
            cases += bench.steps(prompts, WIDE_RUNS if is_wide else NARROW_RUNS)
            cases += bench.first_tokens(prompts[0], [128, 2048] + [LONG_CONTEXT] * is_wide)
            if is_wide:
                cases.append(bench.rollout(prompts))
            elif shape in SHAPES:
                cases.append(bench.update(model))
            if (held := NAMED_FORMATS.get(format)) and held.is_quantised:
                for weight in (p for p in model.model.layers.parameters() if p.ndim == 2):
                    weight.copy_(quantise(weight, held).dequantise())
            if format == formats[-1]:
                check(engine, model, answers)
    if baselines and formats == LOSSLESS:
        peers = {"CUDA graph": _graph(model)} if shape in SHAPES else {}
        peers["transformers"] = _transformers(model, prompts[0][:PROMPT_TOKENS])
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


class Bench:
    def __init__(
        self,
        engine: Engine,
        program: Program,
        group: str,
        format: WeightFormat,
        roof: probes.Roof,
        answers: Answers,
    ) -> None:
        self._engine, self._group, self._roof, self._answers = engine, group, roof, answers
        self._program = program
        self._formats = choose_formats(program, format)

    def steps(self, prompts: list[list[int]], runs: dict[str, Run]) -> Iterator[Case]:
        runs = {name: run for name, run in runs.items() if run.prompt < self._engine.max_context}
        generators = [
            partial(self._generate, [prompt[:length] for prompt in prompts[:batch]], sampling)
            for batch, sampling, length in runs.values()
        ]
        timed = _further_tokens(generators, 3)
        for (name, run), (seconds, spread) in zip(runs.items(), timed, strict=True):
            position = run.prompt + TIMED_TOKENS // 2
            size = token_bytes(self._program, self._formats, run.batch * position)
            peers = {} if name == "batch 1" else {"batch 1": timed[0][0]}
            yield self._case(name, seconds, spread, size, baselines=peers)

    def first_tokens(self, prompt: list[int], lengths: list[int]) -> Iterator[Case]:
        model, size = self._program.model, token_bytes(self._program, self._formats, 0)
        for length in lengths:
            work = partial(self._generate, [prompt[:length]], GREEDY, 1)
            timing = probes.time(work, wall=True, cold=False, samples=7)
            attention = length * sum(
                layer.mixer.heads * layer.mixer.head_size for layer in model.stack
            )
            flops = 2 * length * (token_products(self._program) + attention)
            yield self._case(f"first token of {length}", timing.median, timing.spread, size, flops)

    def rollout(self, prompts: list[list[int]]) -> Case:
        """Times one round of seeded samples, over all its new tokens. Some are repeated alone."""
        length = partial(random.Random(0).randint, *ROLLOUT_LENGTHS)
        requests = [
            (prompt[: length()], replace(GREEDY, temperature=1, seed=seed, max_tokens=length()))
            for seed, prompt in enumerate(prompts)
        ]
        start = time.perf_counter()
        done = self._engine.generate_batch(*zip(*requests, strict=True))
        seconds = time.perf_counter() - start
        for request, completion in zip(requests[::100], done[::100], strict=True):
            if self._engine.generate(*request) != completion:
                raise RuntimeError("a request of the rollout got another answer alone")
        tokens = sum(len(completion.token_ids) for completion in done)
        return Case(
            group=self._group,
            name="token of a rollout",
            seconds=seconds / tokens,
            spread=0,
            baselines={},
            share_of_roof=None,
        )

    def update(self, model: Any) -> Case:
        """Times an update with the same weights, which the check then finds in place."""
        work = partial(self._engine.update_weights, model.state_dict())
        timing = probes.time(work, wall=True, cold=False, samples=1)
        return self._case(
            "update_weights", timing.median, timing.spread, 2 * model.num_parameters()
        )

    def _generate(self, batch: list[list[int]], sampling: Sampling, count: int) -> None:
        done = self._engine.generate_batch(batch, replace(sampling, max_tokens=count))
        for prompt, completion in zip(batch, done[:CHECKED_PROMPTS], strict=False):
            self._answers[tuple(prompt), sampling].append(completion.token_ids)

    def _case(
        self,
        name: str,
        seconds: float,
        spread: float,
        size: int,
        flops: int = 0,
        baselines: dict[str, float] | None = None,
    ) -> Case:
        bandwidth, rate = self._roof.read_bandwidth, self._roof.bf16_flops
        return Case(
            group=self._group,
            name=name,
            seconds=seconds,
            spread=spread,
            baselines=baselines or {},
            share_of_roof=bandwidth and rate and max(size / bandwidth, flops / rate) / seconds,
        )


def check(engine: Engine, model: Any, answers: Answers) -> None:
    """Each prompt must always get one answer, allowed by logits that transformers confirms."""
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
    """Returns for each the seconds of a token after the first, and their spread."""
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
    ids = torch.tensor([prompt], device=model.device)

    def generate(count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)

    ((seconds, _),) = _further_tokens([generate], 1)
    return seconds
