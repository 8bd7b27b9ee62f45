"""`rooftop probe`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..bench import plots, tables
from ..probes import Roof, measure
from ..probes.suite import GROUPS
from ..runtime.checks import one_of
from .gpu import Device, chosen_card
from .terminal import show


def probe(
    groups: Annotated[
        list[str] | None,
        typer.Argument(metavar="[GROUP ...]", help=f"{', '.join(GROUPS)}. Default: all."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
    plot: Annotated[Path | None, Option(help="Also draw it, to a PNG, SVG or PDF.")] = None,
    load: Annotated[Path | None, Option(help="Show a saved report, and measure nothing.")] = None,
    compare: Annotated[
        tuple[Path, Path] | None,
        Option(metavar="A.json B.json", help="Show where two saved reports differ."),
    ] = None,
    device: Device = None,
) -> None:
    """Measure what the card can really do."""
    wanted = [one_of("GROUP", group, GROUPS) for group in groups or ()]

    def saved(path: Path) -> Roof:
        roof = Roof.load(path)
        if lacking := [group for group in wanted if group not in roof.groups]:
            raise ValueError(f"{path} does not have the group {lacking[0]}")
        return replace(roof, groups={group: roof.groups[group] for group in wanted or roof.groups})

    if compare:
        if as_json or plot or load:
            raise ValueError("--compare prints a table, and takes no --json, --plot or --load")
        show(tables.comparison_table(*map(saved, compare)))
        return

    figure = plot and plots.new_figure(plot)
    if load:
        roof = saved(load)
    else:
        roof = measure(wanted or None, device=chosen_card("probe", device).device, refresh=True)
    if as_json:
        print(roof.to_json())
    else:
        show(tables.roof_table(roof))
    if figure:
        plots.draw_roof(figure, roof)
        figure.savefig(plot)
