"""Pictures of a roof and of a benchmark. They need the extra `plot`."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ..probes import Roof
from . import units
from .cases import Case


def new_figure(path: Path) -> Any:
    """Called before measuring, so that a picture that cannot be saved costs no wait."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
        from matplotlib.figure import Figure
    except ImportError:
        raise RuntimeError("--plot needs matplotlib: install Rooftop's extra, plot") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot {path} must end in a picture's suffix: .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--plot {path}: there is no folder {path.parent}")
    return Figure(layout="constrained", dpi=110)


def draw_roof(figure: Any, roof: Roof) -> None:
    figure.set_size_inches(11, 8)
    figure.suptitle(str(roof.card.get("name", "")), parse_math=False, fontweight="bold")
    latency, bandwidth, banks, roofline = panels = figure.subplots(2, 2).flatten()
    _by_footprint(latency, roof, "global latency", 1)
    latency.set(title="Latency of a dependent load", ylabel="cycles")
    _by_footprint(bandwidth, roof, "repeated read", 1e12)
    bandwidth.set(title="Bandwidth of repeated reads", ylabel="TB/s")
    if conflicts := _points(roof, "bank conflicts", "stride"):
        banks.bar(*conflicts)
    banks.set(title="Bank conflicts", xlabel="stride, words", ylabel="cycles for a warp's read")
    _roofline(roofline, roof)
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
        if not panel.has_data():
            panel.text(0.5, 0.5, "not measured", ha="center", transform=panel.transAxes)


def _points(roof: Roof, name: str, parameter: str) -> list[Any]:
    pairs = [(m.parameters.get(parameter), m.value) for m in roof.series(name)]
    return [np.array(axis) for axis in zip(*(p for p in pairs if type(p[0]) is int), strict=True)]


def _by_footprint(panel: Any, roof: Roof, name: str, scale: float) -> None:
    if not (points := _points(roof, name, "size")):
        return
    panel.plot(points[0], points[1] / scale, marker="o", markersize=4)
    panel.set_xscale("log", base=2)
    ticks = [1 << shift for shift in range(14, 33, 3) if 1 << shift <= points[0].max()]
    panel.set_xticks(ticks, list(map(units.size, ticks)))
    panel.set(xlabel="footprint", ylim=(0, None))
    if isinstance(l2 := roof.card.get("l2_bytes"), int):
        panel.axvline(l2, color="grey", linestyle=":", label=f"L2, {units.size(l2)}")
        panel.legend()


def _roofline(panel: Any, roof: Roof) -> None:
    panel.set(title="Roofline", xlabel="operations per byte", ylabel="TFLOP/s")
    if not (slope := roof.read_bandwidth):
        return
    for precision in ("fp8", "bf16", "tf32", "fp32"):
        if peak := roof.flops(precision):
            intensity = np.array([0.5, peak / slope, 4096])
            label = (
                f"{precision}: {units.quantity(peak, 'FLOP/s')} from {peak / slope:.0f} per byte"
            )
            panel.loglog(intensity, np.minimum(intensity * slope, peak) / 1e12, label=label)
    if panel.has_data():
        panel.legend(title=f"memory: {units.quantity(slope, 'B/s')}", loc="lower right")


def draw_cases(figure: Any, cases: list[Case], title: str) -> None:
    """A row for each case, with a dot for each time."""
    figure.set_size_inches(10, 1.5 + 0.32 * len(cases))
    panel = figure.subplots()
    rows = [{"Rooftop": case.seconds, **case.baselines} for case in cases]
    for case, times in zip(cases, rows, strict=True):
        if case.share_of_roof:
            times["the roof"] = case.seconds * case.share_of_roof
    for at, times in enumerate(rows):
        panel.hlines(
            at, 1e3 * min(times.values()), 1e3 * max(times.values()), "lightgrey", zorder=1
        )
    for name in dict.fromkeys(name for times in rows for name in times):
        points = [(1e3 * times[name], at) for at, times in enumerate(rows) if name in times]
        panel.scatter(*zip(*points, strict=True), label=name, zorder=3 if name == "Rooftop" else 2)
    panel.set_yticks(range(len(cases)), [f"{case.group}, {case.name}" for case in cases])
    panel.invert_yaxis()
    panel.set(title=title, xscale="log", xlabel="milliseconds")
    panel.xaxis.set_major_formatter("{x:g}")
    panel.grid(axis="x", alpha=0.25, which="both")
    figure.legend(loc="outside right upper")


def draw_steps(figure: Any, cases: list[Case], library: str, title: str) -> None:
    """Draws a token's time against the batch size: a panel a group, and a line an engine."""
    groups: dict[str, dict[str, dict[int, float]]] = {}
    for case in cases:
        if batch := re.fullmatch(r"batch (\d+)", case.name):
            for name, seconds in {library: case.seconds, **case.baselines}.items():
                groups.setdefault(case.group, {}).setdefault(name, {})[int(batch[1])] = seconds
    if not groups:
        raise ValueError("--plot draws the steps of `bench engine`, and these reports have none")
    names = list(dict.fromkeys(name for lines in groups.values() for name in lines))
    figure.set_size_inches(max(6, 3.7 * len(groups)), 3.8)
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, len(groups), squeeze=False)[0]
    for panel, (group, lines) in zip(panels, groups.items(), strict=True):
        for name, times in lines.items():
            sizes, colour = sorted(times), f"C{names.index(name)}"
            panel.plot(sizes, [1e3 * times[size] for size in sizes], ".-", c=colour, label=name)
        panel.set(title=group.removesuffix("-wide"), xlabel="sequences", ylim=(0, None))
        panel.xaxis.get_major_locator().set_params(steps=[1, 1.6, 3.2, 6.4], nbins=5)
        panel.grid(alpha=0.25)
        panel.legend(loc="lower right")
    panels[0].set_ylabel("milliseconds a token")
