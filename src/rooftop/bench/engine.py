"""The engine's speed through the public API, beside two baselines on the same weights."""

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

LOSSLESS: tuple[WeightFormat, ...] = "bf16", "packed"
SUBJECTS: dict[str, tuple[str, tuple[WeightFormat, ...]]] = {
    **{shape: (shape, LOSSLESS) for shape in NAMED_SHAPES},
    "Llama-3.1-8B-fp8": ("Llama-3.1-8B", ("fp8",)),
    "Llama-3.1-8B-nf4": ("Llama-3.1-8B", ("nf4",)),
}
GROUPS = tuple(SUBJECTS)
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


def run(group: str, device: torch.device, baselines: bool) -> Iterator[Case]:
    require_kernels(device)
    (shape, formats), roof = SUBJECTS[group], probes.measure(["memory", "tensor"])
    model = plant_exceptions(random_model(shape, device))
    generator, size = torch.Generator().manual_seed(0), (16, LONG_CONTEXT)
    prompts = torch.randint(model.config.vocab_size, size, generator=generator).tolist()
    context = min(LONG_CONTEXT + 2 * TIMED_TOKENS, model.config.max_position_embeddings)
    answers: Answers = defaultdict(list)  # shared, so that both formats must give the same tokens
    cases: list[Case] = []
    program = compile_program(open_checkpoint(model).model)  # whose bytes and products set the roof
    for format in formats:
        options: dict[str, Any] = {"weight_format": format, "prefix_cache": False}
        with Engine.from_pretrained(model, device, context, **options) as engine:
            bench = Bench(engine, program, f"{shape}, {format}", format, roof, answers)
            cases += [*bench.steps(prompts), *bench.first_tokens(prompts[0])]
            if shape in SHAPES:
                cases.append(bench.update(model))
            if (held := NAMED_FORMATS[format]).is_quantised:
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

    def steps(self, prompts: list[list[int]]) -> Iterator[Case]:
        runs = {name: run for name, run in RUNS.items() if run.prompt < self._engine.max_context}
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

    def first_tokens(self, prompt: list[int]) -> Iterator[Case]:
        model, size = self._program.model, token_bytes(self._program, self._formats, 0)
        for length in FIRST_TOKENS:
            work = partial(self._generate, [prompt[:length]], GREEDY, 1)
            timing = probes.time(work, wall=True, cold=False, samples=7)
            attention = length * sum(
                layer.mixer.heads * layer.mixer.head_size for layer in model.stack
            )
            flops = 2 * length * (token_products(self._program) + attention)
            yield self._case(f"first token of {length}", timing.median, timing.spread, size, flops)

    def update(self, model: Any) -> Case:
        """With the same weights, which the check then finds in place."""
        work = partial(self._engine.update_weights, model.state_dict())
        timing = probes.time(work, wall=True, cold=False, samples=1)
        return self._case(
            "update_weights", timing.median, timing.spread, 2 * model.num_parameters()
        )

    def _generate(self, batch: list[list[int]], sampling: Sampling, count: int) -> None:
        done = self._engine.generate_batch(batch, replace(sampling, max_tokens=count))
        for prompt, completion in zip(batch, done, strict=True):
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
    ids = torch.tensor([prompt], device=model.device)

    def generate(count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)

    ((seconds, _),) = _further_tokens([generate], 1)
    return seconds
