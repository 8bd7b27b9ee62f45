"""Figures as people read them."""

import math
from collections.abc import Mapping

PREFIXES = dict(zip(range(-9, 16, 3), ("n", "u", "m", "", "k", "M", "G", "T", "P"), strict=True))
SIZES = ("size", "shared")


def quantity(value: float, unit: str) -> str:
    """Three or four digits, with a prefix where the unit takes one."""
    if not unit:
        return f"{value:.2g}"
    if unit in ("cycles", "blocks") or value <= 0:
        return f"{value:.1f} {unit}".replace(".0 ", " ")
    largest = 12 if unit.endswith("OP/s") else 15  # data sheets stay in teraflops
    power = min(max(3 * math.floor(math.log10(value) / 3), -9), largest)
    scaled = value / 10**power
    return f"{scaled:.{0 if scaled >= 100 else 1 if scaled >= 10 else 2}f} {PREFIXES[power]}{unit}"


def size(count: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.4g} {unit}"
    return f"{count} B"


def setting(parameters: Mapping[str, int | str]) -> str:
    def one(name: str, value: int | str) -> str:
        if name in SIZES and isinstance(value, int):
            return size(value) if name == "size" else f"{name} {size(value)}"
        return f"{name} {value}"

    return ", ".join(one(*item) for item in parameters.items())
