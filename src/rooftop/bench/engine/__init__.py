"""The engine's speed through the public API, on random weights."""

from ..shapes import plant_exceptions
from .groups import CASES, GROUPS, run

__all__ = ["CASES", "GROUPS", "plant_exceptions", "run"]
