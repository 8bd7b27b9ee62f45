"""What is recorded with every result: the card, its clocks and power limit, and the versions."""

import datetime
import functools
import subprocess

import torch

from ..runtime import driver
from ..runtime.card import Card
from ..version import __version__
from . import limits


@functools.cache
def driver_version(card: Card) -> str:
    cuda = driver.call("cuDriverGetVersion")
    return f"{_ask(card, 'driver_version') or 'unknown'} (CUDA {cuda // 1000}.{cuda % 1000 // 10})"


def _ask(card: Card, field: str) -> str | None:
    """Asks nvidia-smi for one of the few facts that the CUDA driver does not give."""
    query = f"--id=GPU-{card.uuid}", f"--query-gpu={field}", "--format=csv,noheader"
    try:
        answer = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.strip()


def describe_card(card: Card) -> dict[str, str | float | None]:
    return {
        "name": card.name,
        "capability": ".".join(map(str, card.capability)),
        "multiprocessors": card.multiprocessors,
        "l2_bytes": card.l2_bytes,
        "clock_hz": limits.clock(card),
        "memory_clock_hz": limits.memory_clock(card),
        "power_limit": _ask(card, "power.limit"),
        "driver": driver_version(card),
        "torch": str(torch.__version__),
        "rooftop": __version__,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }
