"""`rooftop bench`."""

import dataclasses
import enum
import json
from importlib import metadata
from typing import Annotated

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from typer import Option

from ..bench.engine import Result, measure
from ..bench.shapes import SHAPES
from .generate import Device
from .gpu import kernel_backend
from .terminal import note


class Subject(enum.StrEnum):
    ENGINE = "engine"


def bench(
    subject: Annotated[Subject, typer.Argument(help="What to measure.")],
    shape: Annotated[
        list[str] | None, Option(help=f"{', '.join(SHAPES)}. May be repeated. Default: all.")
    ] = None,
    baselines: Annotated[bool, Option(help="Time the baselines too; they compile slowly.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
    device: Device = None,
) -> None:
    """Measure speed on random weights of real shapes, beside baselines from the same run."""
    if unknown := set(shape or ()) - set(SHAPES):
        raise ValueError(f"--shape {min(unknown)} is not one of {', '.join(SHAPES)}")
    card = kernel_backend("bench", device).card
    results = []
    with torch.cuda.device(card.device):
        for name in shape or SHAPES:
            note(f"Measuring {name}")
            results.append(measure(name, card.device, baselines))

    if as_json:
        report = {
            "subject": subject,
            "card": card.name,
            "versions": {
                "torch": torch.__version__,
                "transformers": metadata.version("transformers"),
            },
            "unit": "ms",
            "results": [dataclasses.asdict(result) for result in results],
        }
        print(json.dumps(report, indent=2))
    else:
        Console(markup=False).print(table_of(results, card.name))


def table_of(results: list[Result], card: str) -> Table:
    table = Table("ms per step", title=f"Decoding in bf16 on {card}", box=box.SIMPLE_HEAD)
    for result in results:
        table.add_column(result.shape, justify="right")

    def add_ratios(label: str, field: str) -> None:
        times = [(getattr(result, field), result.batch_1) for result in results]
        if all(ms is not None for ms, _ in times):
            table.add_row(label, *(f"{ms:.3f} ({ms / base:.2f}x)" for ms, base in times))

    table.add_row("batch 1", *(f"{r.batch_1:.3f}" for r in results), style="bold")
    add_ratios("graph baseline", "graph_baseline")
    add_ratios("transformers", "transformers")
    add_ratios("batch 8", "batch_8")
    add_ratios("batch 16", "batch_16")
    table.add_row("top-p adds", *(f"{r.top_p - r.batch_1:.3f}" for r in results))
    table.add_row("first token", *(f"{r.first_token:.1f}" for r in results))
    return table
