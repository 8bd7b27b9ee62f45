"""`rooftop bench`."""

import dataclasses
import enum
import json
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from ..bench import attnres, engine, moe, plots, qr, serve, tables
from ..probes.facts import describe_card
from ..serve import require_extra
from .gpu import Device, chosen_card
from .terminal import note, show

BENCHMARKS = {"engine": engine, "serve": serve, "moe": moe, "attnres": attnres, "qr": qr}
Subject = enum.StrEnum("Subject", list(BENCHMARKS))  # type: ignore[misc]


def bench(
    subject: Annotated[Subject | None, typer.Argument(help="Default: all.")] = None,
    only: Annotated[
        list[str] | None, Option(help="One group of cases, such as Qwen3-0.6B. May be repeated.")
    ] = None,
    baselines: Annotated[bool, Option(help="Time the baselines too; some take minutes.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
    plot: Annotated[Path | None, Option(help="Also draw the times, to a PNG, SVG or PDF.")] = None,
    device: Device = None,
) -> None:
    """Time Rooftop beside baselines from the same run, and against the card's roof."""
    chosen = [BENCHMARKS[subject.value]] if subject else BENCHMARKS.values()
    groups = {group: benchmark for benchmark in chosen for group in benchmark.GROUPS}
    if unknown := set(only or ()) - set(groups):
        raise ValueError(f"--only {min(unknown)} is not one of {', '.join(groups)}")
    figure = plot and plots.new_figure(plot)
    card = chosen_card("bench", device)
    if any(groups[group] is serve for group in only or groups):
        require_extra()  # now, and not after minutes of other cases

    cases = []
    with torch.cuda.device(card.device):
        for group in only or groups:
            note(f"Measuring {group}")
            cases += groups[group].run(group, card.device, baselines)

    if as_json:
        report = {"card": describe_card(card), "cases": list(map(dataclasses.asdict, cases))}
        print(json.dumps(report, indent=1))
    else:
        show(tables.case_table(cases, card.name))
    if figure:
        plots.draw_cases(figure, cases, card.name)
        figure.savefig(plot)
