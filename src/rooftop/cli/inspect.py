"""`rooftop inspect`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, cast, get_args

import torch
import typer
from typer import Option

from .. import probes
from ..bench.shapes import NAMED_SHAPES
from ..bench.units import quantity
from ..engine.capacity import Budget, choose_capacity
from ..engine.checkpoint import open_checkpoint
from ..engine.cuda.config import shape_of
from ..engine.cuda.memory import budget_of
from ..engine.models import Model, describe
from ..engine.models.drafters import describe_head
from ..engine.options import WeightFormat
from ..engine.program import Program, compile_program
from ..engine.reference.memory import state_bytes
from ..engine.weights.binding import choose_formats
from ..engine.weights.footprint import token_bytes, weight_bytes
from ..engine.weights.formats import BF16, PACKED
from ..runtime.card import Card, kernel_obstacle
from ..runtime.checks import one_of
from .gpu import Device, chosen_card
from .options import Adapter, ChatTemplate, Revision, read_template
from .terminal import write

FORMATS = get_args(WeightFormat)

Line = tuple[str, str]


def inspect(
    model: Annotated[
        str, typer.Argument(help=f"A hub id, a folder, or one of {', '.join(NAMED_SHAPES)}.")
    ],
    max_context: Annotated[int | None, Option(help="Default: the engine's.")] = None,
    weight_format: Annotated[str, Option(help=f"One of {', '.join(FORMATS)}.")] = "auto",
    roof: Annotated[
        Path | None, Option(help="A report of `rooftop probe --json`, in place of this card.")
    ] = None,
    device: Device = None,
    revision: Revision = None,
    adapter: Adapter = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Say whether a model runs, in how much memory and how fast, without its weights."""
    one_of("--weight-format", weight_format, FORMATS)
    if roof and device:
        raise ValueError("--roof stands in for a card, and takes no --device")
    if model in NAMED_SHAPES and not Path(model).is_dir():
        if revision or adapter or chat_template:
            raise ValueError(f"{model} is only a shape, with no revision, adapter or template")
        description, commit = describe(NAMED_SHAPES[model], {}), None
    else:
        template = read_template(chat_template)
        try:
            checkpoint = open_checkpoint(
                model, revision=revision, adapter=adapter, chat_template=template
            )
        except ValueError as refusal:
            _print([("supported", f"by neither executor: {refusal}")])
            raise typer.Exit(1) from None
        description, commit = checkpoint.model, checkpoint.revision
    has_card = device or (torch.cuda.is_available() and not roof)
    card = chosen_card("inspect", device) if has_card else None
    report = _report(description, cast(WeightFormat, weight_format), max_context, card, roof)
    _print([*([("commit", commit)] if commit else []), *report])


def _report(
    model: Model, asked: WeightFormat, max_context: int | None, card: Card | None, roof: Path | None
) -> Iterator[Line]:
    program = compile_program(model)
    formats, sizes = choose_formats(program, asked), [g.mixer.kv_bytes for g in program.caches]
    yield "model", f"{model.layers} layers, {program.parameters():,} parameters"
    if obstacle := _kernel_obstacle(program, card):
        formats = {name: BF16 if each == PACKED else each for name, each in formats.items()}
    states = state_bytes(program) * len(model.recurrent_layers)
    runs_on, unbounded = None if obstacle else card, Budget(sys.maxsize, sizes, lambda _: 0, states)
    budget = budget_of(program, formats, runs_on) if runs_on else unbounded
    capacity = choose_capacity(program, budget, max_context)
    start = capacity.start or capacity
    quantised = sorted({each.name for each in formats.values() if each.is_quantised})
    in_bf16 = weight_bytes(program, dict.fromkeys(formats, BF16))
    dequantised = f", with the weights dequantised to {_bytes(in_bf16)}"
    yield "kernel", f"no: {obstacle}" if obstacle else "supported"
    yield "PyTorch", "supported" + dequantised * bool(quantised)

    packing = f", packed to {PACKED.bits:.3g} bits" if PACKED in formats.values() else ""
    weights, pool = weight_bytes(program, formats), sum(start.layer_bytes(program, sizes))
    free = f"; {_bytes(card.free_bytes())} are free on {card.name}" if card else ""
    yield "weights", f"{_bytes(weights)} in {' and '.join(quantised) or BF16.name}{packing}"
    growth = f", and it can grow to {capacity.kv_tokens}" if runs_on else ""
    yield "KV pool", f"{_bytes(pool)} for {start.kv_tokens} tokens at first{growth}"
    if model.recurrence:
        state = budget.state_bytes
        pool += start.states * state
        most = f"; {capacity.sequences} sequences can run" if runs_on else ""
        yield (
            "states",
            f"{_bytes(state)} for each sequence or snapshot, {start.states} at first{most}",
        )
    yield "memory", f"{_bytes(weights + pool)} and some scratch{free}"
    if model.names.draft_head and not obstacle:
        headed = compile_program(replace(model, drafter=describe_head(model)))
        more = weight_bytes(headed, choose_formats(headed, asked)) - weights
        share = headed.kv_token_bytes / program.kv_token_bytes - 1
        yield "draft head", f"{_bytes(more)} and {share:.0%} of KV more, if it is there and fits"

    first, last = (token_bytes(program, formats, at) for at in (1, capacity.context))
    at_last = f"at position {capacity.context}"
    yield "a token reads", f"{_bytes(first)} at first, {_bytes(last)} {at_last}"
    if found := _bandwidth(card, roof):
        name, rate = found
        times = f"{quantity(first / rate, 's')} at first, {quantity(last / rate, 's')} {at_last}"
        yield "roof", f"{quantity(rate, 'B/s')} on {name}"
        yield "a token takes", f"at least {times}"
    else:
        yield "a token takes", "unknown: there is no GPU to measure, and no --roof"


def _kernel_obstacle(program: Program, card: Card | None) -> str | None:
    try:
        shape_of(program)
    except ValueError as refusal:
        return str(refusal)
    return kernel_obstacle(card.device) if card else None


def _bandwidth(card: Card | None, report: Path | None) -> tuple[str, float] | None:
    if report:
        roof = probes.Roof.load(report)
    elif card:
        roof = probes.measure("memory", device=card.device)
    else:
        return None
    name = str(roof.card.get("name", report))
    if not roof.read_bandwidth:
        raise ValueError(f"the roof of {name} lacks the read bandwidth, from the group memory")
    return name, roof.read_bandwidth


def _bytes(count: int) -> str:
    return quantity(count, "B")


def _print(lines: list[Line]) -> None:
    write("".join(f"{label:<15}{text}\n" for label, text in lines), sys.stdout)
