"""The groups of `bench engine`: models, formats and workloads, with roofs and baselines."""

import functools
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ... import probes
from ...engine import Engine
from ...engine.checkpoint import open_checkpoint
from ...engine.loading import load
from ...engine.options import WeightFormat
from ...engine.program import Program, compile_program
from ...engine.weights.binding import choose_formats
from ...engine.weights.footprint import token_bytes, token_products, weight_bytes
from ...engine.weights.formats import Formats
from ...runtime.card import Card, require_kernels, shared_card
from ..cases import Case
from ..shapes import NAMED_SHAPES, SHAPES, plant_exceptions, random_model
from . import drafting, sharing, sleeping
from .checker import Checker
from .graph_baseline import GreedyDecoder
from .mixes import MIXES, formats_of, mixed, round_weights
from .workloads import (
    CONTEXT,
    NARROW,
    PROMPT_TOKENS,
    TIMED_TOKENS,
    WIDE,
    FirstToken,
    Step,
    Timer,
    Workload,
)

WIDE_KV_TOKENS = 300_000
SPARE_BYTES = 10 << 30  # for the engine's scratch memory, and the logits that are checked
TRANSFORMERS_TOKENS = 16  # the host bounds its steps, so more would say no more
UPDATE = "update_weights"


class Subject(NamedTuple):
    shape: str
    formats: tuple[WeightFormat, ...]
    is_wide: bool = False
    mix: str | None = None


LOSSLESS: tuple[WeightFormat, ...] = "bf16", "packed"
QUANTISED: tuple[WeightFormat, ...] = "fp8", "nf4", "int4", "nvfp4"
SUBJECTS = {
    **{shape: Subject(shape, LOSSLESS) for shape in NAMED_SHAPES},
    **{f"Llama-3.1-8B-{format}": Subject("Llama-3.1-8B", (format,)) for format in QUANTISED},
    "Qwen3.5-27B-fp8": Subject("Qwen3.5-27B", ("fp8",)),
    "Qwen3.5-27B-nvfp4": Subject("Qwen3.5-27B", ("nvfp4",)),
    "Qwen3.5-27B-nvidia": Subject("Qwen3.5-27B", ("auto",), mix="nvidia"),
    "gpt-oss-20b-mxfp4": Subject("gpt-oss-20b", ("auto",), mix="mxfp4"),
    "Qwen3.5-27B-fp8-wide": Subject("Qwen3.5-27B", ("fp8",), is_wide=True),
    "Qwen3.5-35B-A3B-fp8": Subject("Qwen3.5-35B-A3B", ("fp8",)),
    **{
        f"{shape}-wide": Subject(shape, ("auto",), is_wide=True)
        for shape in ("Qwen3-0.6B", "Llama-3.1-8B", "Qwen3-30B-A3B")
    },
}
GROUPS = (*SUBJECTS, sharing.GROUP, drafting.GROUP)
CASES = (*(NARROW | WIDE), UPDATE, *sleeping.CASES, *sharing.CASES, *drafting.CASES)


def run(
    group: str,
    device: torch.device,
    baselines: bool,
    names: Collection[str] = CASES,
    repeats: int | None = None,
) -> Iterator[Case]:
    """Yields those of a group's cases that are among `names`, each once it has been checked."""
    require_kernels(device)
    if group == sharing.GROUP:
        yield from sharing.run(device, names)
        return
    if group == drafting.GROUP:
        yield from drafting.run(Card(device), names)
        return
    shape, formats, is_wide, mix = SUBJECTS[group]
    context = min(CONTEXT, NAMED_SHAPES[shape]["max_position_embeddings"])
    offered = (WIDE if is_wide else NARROW).items()
    workloads = {name: w for name, w in offered if name in names and w.prompt < context}
    updates = UPDATE in names and shape in SHAPES and not is_wide
    sleeps = is_wide and any(name in names for name in sleeping.CASES)
    if not (workloads or updates or sleeps):
        return

    roof, model = _roof(device), plant_exceptions(random_model(shape, device))
    checkpoint, checker = open_checkpoint(model), Checker(model)
    program = compile_program(checkpoint.model)
    cases: list[Case] = []
    for format in formats:
        title = group if is_wide else f"{shape}, {mix or format}"
        held = formats_of(program, MIXES[mix]) if mix else choose_formats(program, format)
        pool = _wide_pool(program, held, device) if is_wide else None
        free = sleeping.free_bytes(device)
        source = mixed(checkpoint, MIXES[mix]) if mix else checkpoint
        with Engine(load(source, Card(device), context, pool, None, format), None, False) as engine:
            timer = Timer(engine.generate_batch, engine.vocab_size, title, repeats)
            if updates:
                yield _update(engine, model, title, roof)  # first, so that the checks cover it
            if sleeps:
                yield from sleeping.measure(engine, title, free)
            round_weights(model, program, held)
            for result in timer.measure(workloads):
                checker.check(engine, result)
                floor = _floor(result.workload, program, held, roof)
                share = floor and floor / result.case.seconds
                cases.append(replace(result.case, share_of_roof=share))
                yield cases[-1]

    if baselines and formats == LOSSLESS and "batch 1" in workloads:
        for peer, seconds in _baselines(model, is_dense=shape in SHAPES):
            yield replace(cases[0], name=f"batch 1 and {peer}", baselines={peer: seconds})


@functools.cache
def _roof(device: torch.device) -> probes.Roof:
    """Takes only the probes that can set the two rates, since their whole groups take seconds."""
    with torch.cuda.device(device):
        probes.clock_rate(20_000)  # wakes an idle card
        memory = probes.bandwidth("read"), probes.bulk_bandwidth()
        tensor = probes.cublas_rate(), probes.wgmma_rate()
    return probes.Roof(card={}, groups={"memory": memory, "tensor": tensor})


def _floor(
    workload: Workload, program: Program, formats: Formats, roof: probes.Roof
) -> float | None:
    """Returns the time that the card's roof allows."""
    bandwidth, rate = roof.read_bandwidth, roof.bf16_flops
    assert bandwidth is not None
    assert rate is not None
    match workload:
        case Step(batch=batch, prompt=prompt):
            return token_bytes(program, formats, batch * (prompt + TIMED_TOKENS // 2)) / bandwidth
        case FirstToken(prompt=prompt):
            width = sum(
                mixer.heads * mixer.head_size for mixer in program.model.attentions.values()
            )
            flops = 2 * prompt * (token_products(program) + prompt * width)
            return max(token_bytes(program, formats, 0) / bandwidth, flops / rate)
    return None


def _wide_pool(program: Program, formats: Formats, device: torch.device) -> int:
    room = shared_card(device.index).free_bytes() - weight_bytes(program, formats) - SPARE_BYTES
    return max(CONTEXT, min(WIDE_KV_TOKENS, room // program.kv_token_bytes))


def _update(engine: Engine, model: Any, group: str, roof: probes.Roof) -> Case:
    weights, start = model.state_dict(), time.perf_counter()
    engine.update_weights(weights)
    seconds, bandwidth = time.perf_counter() - start, roof.read_bandwidth
    share = bandwidth and 2 * model.num_parameters() / bandwidth / seconds
    return Case(
        group=group, name=UPDATE, seconds=seconds, spread=0, baselines={}, share_of_roof=share
    )


def _baselines(model: Any, is_dense: bool) -> Iterator[tuple[str, float]]:
    yield "transformers", _transformers(model)
    if is_dense:
        yield "CUDA graph", _graph(model)


@torch.no_grad()
def _graph(model: Any) -> float:
    decoder = GreedyDecoder(model, PROMPT_TOKENS + TIMED_TOKENS, compiled=True)
    decoder.position.fill_(PROMPT_TOKENS + TIMED_TOKENS // 2)
    return probes.time(decoder.step, graph=True, cold=False).median


def _transformers(model: Any) -> float:
    ids = torch.arange(PROMPT_TOKENS, device=model.device)[None]

    def generate(count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)

    works = [functools.partial(generate, 1 + more) for more in (0, TRANSFORMERS_TOKENS)]
    short, long = probes.time(works, wall=True, cold=False, samples=1)
    return (long.median - short.median) / TRANSFORMERS_TOKENS
