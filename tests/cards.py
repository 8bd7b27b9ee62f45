"""The cards that kernels are compiled for where there is none, with the facts of `Card`."""

from typing import NamedTuple

import pytest


class Facts(NamedTuple):
    architecture: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int

    @property
    def is_portable(self):
        return self.architecture != "sm_90a"


H100 = Facts("sm_90a", (9, 0), 132, 227 * 1024)
CARDS = {
    "A100": Facts("sm_80", (8, 0), 108, 163 * 1024),
    "RTX 3070": Facts("sm_86", (8, 6), 46, 99 * 1024),
    "L4": Facts("sm_89", (8, 9), 58, 99 * 1024),
    "H100": H100,
    "portable H100": Facts("sm_90", (9, 0), 46, 99 * 1024),
    "B200": Facts("sm_100", (10, 0), 148, 227 * 1024),
    "RTX 5090": Facts("sm_120", (12, 0), 170, 99 * 1024),
}
# What `make test` compiles each package for. Together they cover every architecture.
COVERING = {
    "attnres": ("H100", "A100", "RTX 5090"),
    "linalg": ("H100", "B200"),
    "moe": ("H100", "L4"),
    "probes": ("H100", "RTX 3070"),
}


def on_every_card(package):
    """Parametrises `card`. Those outside the package's share are slow."""
    cards = [
        pytest.param(facts, id=name, marks=() if name in COVERING[package] else pytest.mark.slow)
        for name, facts in CARDS.items()
    ]
    return pytest.mark.parametrize("card", cards)
