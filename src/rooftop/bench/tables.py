"""Tables of a roof, of two roofs, and of a benchmark."""

from rich import box
from rich.table import Table

from ..probes import Measurement, Roof
from . import units
from .cases import Case

LONG_SWEEP = 12  # of a longer one the table shows the powers of two
NOTICEABLE = 0.05


def _table(title: str, left: list[str], right: list[str]) -> Table:
    table = Table(*left, title=title, box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in right:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _value(measurement: Measurement) -> str:
    value = measurement.value
    return "unsupported" if value is None else units.quantity(value, measurement.unit)


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _describe(roof: Roof) -> str:
    card = dict(roof.card)
    if isinstance(clock := card.get("clock_hz"), float):
        card["clock_hz"] = units.quantity(clock, "Hz")
    parts = (("", "name"), ("", "clock_hz"), ("", "power_limit"), ("driver ", "driver"))
    return ", ".join(f"{label}{card[key]}" for label, key in parts if card.get(key))


def roof_table(roof: Roof) -> Table:
    table = _table(_describe(roof), ["probe", "setting"], ["value", "spread", "of limit"])
    for group, measurements in roof.groups.items():
        table.add_section()
        table.add_row(group.upper(), style="bold")
        for m in measurements:
            is_round = all(isinstance(x, int) and x.bit_count() == 1 for x in m.parameters.values())
            if is_round or len(m.parameters) > 1 or len(roof.series(m.name)) <= LONG_SWEEP:
                spread = "" if m.value is None else f"{m.spread:.1%}"
                cells = units.setting(m.parameters), _value(m), spread, _share(m.share_of_limit)
                table.add_row(m.name, *cells)
    return table


def comparison_table(a: Roof, b: Roof) -> Table:
    """The figures that differ by more than 5%, and by more than their spreads explain."""
    ours, theirs = (
        {(m.name, units.setting(m.parameters)): m for m in r.measurements()} for r in (a, b)
    )
    table = _table(
        f"A: {_describe(a)}\nB: {_describe(b)}", ["probe", "setting"], ["A", "B", "B / A"]
    )
    common = [key for key in ours if key in theirs]
    for key in common:
        x, y = ours[key], theirs[key]
        ratio = y.value / x.value if x.value and y.value else None
        noise = max(NOTICEABLE, 1.5 * (x.spread + y.spread))
        if x.value != y.value and (ratio is None or max(ratio, 1 / ratio) > 1 + noise):
            table.add_row(*key, _value(x), _value(y), "" if ratio is None else f"{ratio:.2f}")
    table.caption = f"{table.row_count} of {len(common)} figures differ"
    if lone := len(ours.keys() ^ theirs.keys()):
        table.caption += f"; {lone} more are in one report only"
    return table


def _verdict(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.2f}x faster" if theirs >= ours else f"{ours / theirs:.2f}x slower"


def case_line(case: Case) -> str:
    """Says in one line what the table will."""
    roof = case.share_of_roof and f"{_share(case.share_of_roof)} of the roof"
    peers = (
        f"{_verdict(case.seconds, seconds)} than {name} ({units.quantity(seconds, 's')})"
        for name, seconds in case.baselines.items()
    )
    parts = units.quantity(case.seconds, "s"), roof, *peers, case.note
    return f"{case.group}, {case.name}: {'; '.join(part for part in parts if part)}"


def case_table(cases: list[Case], title: str) -> Table:
    table = _table(title, ["case"], ["ours", "of roof", "baseline", "its time", "ours is"])
    for number, case in enumerate(cases):
        if number == 0 or case.group != cases[number - 1].group:
            table.add_section()
            table.add_row(case.group, style="bold")
        ours = [case.name, units.quantity(case.seconds, "s"), _share(case.share_of_roof)]
        if not case.baselines:
            table.add_row(*ours)
        for name, seconds in case.baselines.items():
            verdict = _verdict(case.seconds, seconds)
            table.add_row(*ours, name, units.quantity(seconds, "s"), verdict)
            ours = [""] * 3
        if case.note:
            table.add_row(f"  {case.note}", style="dim")
        saved = dict(case.saved_bytes)
        ours_saved = saved.pop("ours", 0)
        for name, size in saved.items():
            cells = units.size(ours_saved), "", name, units.size(size)
            table.add_row("saved for it", *cells, f"{ours_saved / size:.0%} of it")
    return table
