"""`rooftop bench`."""

import enum
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from ..bench import attnres, batch, engine, moe, plots, qr, serve, tables
from ..bench.report import Report, side_by_side
from ..probes.facts import describe_card
from ..serve import require_extra
from ..version import __version__
from .gpu import Device, chosen_card
from .terminal import note, show

BENCHMARKS = {
    "engine": engine,
    "serve": serve,
    "batch": batch,
    "moe": moe,
    "attnres": attnres,
    "qr": qr,
}
Subject = enum.StrEnum("Subject", list(BENCHMARKS))  # type: ignore[misc]


def bench(
    subject: Annotated[Subject | None, typer.Argument(help="Default: all.")] = None,
    only: Annotated[
        list[str] | None, Option(help="One group of cases, such as Qwen3-0.6B. May be repeated.")
    ] = None,
    case: Annotated[
        list[str] | None, Option(help="One case of engine, such as 'batch 64'. May be repeated.")
    ] = None,
    repeats: Annotated[
        int | None, Option(min=1, help="The most runs of a case of engine. Default: 3 or 5.")
    ] = None,
    baselines: Annotated[bool, Option(help="Time the baselines too; some take minutes.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
    out: Annotated[Path | None, Option(help="Also save the JSON, after every case.")] = None,
    compare: Annotated[
        list[Path] | None,
        Option(help="Show a saved report beside others, and measure nothing. May be repeated."),
    ] = None,
    plot: Annotated[Path | None, Option(help="Also draw the times, to a PNG, SVG or PDF.")] = None,
    device: Device = None,
) -> None:
    """Time Rooftop beside baselines from the same run, and against the card's roof."""
    if compare:
        if subject or only or case or repeats or as_json or out:
            raise ValueError("--compare shows whole reports, and takes no other option but --plot")
        _compare(compare, plot)
        return
    if (case or repeats) and subject != "engine":
        raise ValueError("--case and --repeats are for `bench engine`")
    chosen = [BENCHMARKS[subject.value]] if subject else BENCHMARKS.values()
    groups = {group: benchmark for benchmark in chosen for group in benchmark.GROUPS}
    for option, given, known in ("--only", only, groups), ("--case", case, engine.CASES):
        if unknown := set(given or ()) - set(known):
            raise ValueError(f"{option} {min(unknown)} is not one of {', '.join(map(repr, known))}")
    figure = plot and plots.new_figure(plot)
    card = chosen_card("bench", device)
    if any(groups[group] in (serve, batch) for group in only or groups):
        require_extra()  # now, and not after minutes of other cases

    own = {engine: (case or engine.CASES, repeats)}  # options that only one benchmark takes
    report, failed = Report(library=f"Rooftop {__version__}", card=describe_card(card)), []
    if out:
        report.save(out)  # so that a file that cannot be written costs no wait
    with torch.cuda.device(card.device):
        for group in only or groups:
            note(f"Measuring {group}")
            benchmark = groups[group]
            try:
                for measured in benchmark.run(
                    group, card.device, baselines, *own.get(benchmark, ())
                ):
                    note(tables.case_line(measured))
                    report.cases.append(measured)
                    if out:
                        report.save(out)
            except RuntimeError as error:  # a wrong result or too little memory spares the rest
                note(f"{group} failed: {error}")
                failed.append(group)

    if as_json:
        print(report.to_json())
    else:
        show(tables.case_table(report.cases, card.name))
    if failed:
        raise RuntimeError(f"{', '.join(failed)} failed")
    if figure:
        plots.draw_cases(figure, report.cases, card.name)
        figure.savefig(plot)


def _compare(paths: list[Path], plot: Path | None) -> None:
    figure = plot and plots.new_figure(plot)
    reports = list(map(Report.load, paths))
    cases = side_by_side(reports)
    cards = " and ".join(dict.fromkeys(str(report.card.get("name")) for report in reports))
    show(tables.case_table(cases, f"{reports[0].library} on {cards}"))
    if figure:
        plots.draw_steps(figure, cases, reports[0].library, cards)
        figure.savefig(plot)
