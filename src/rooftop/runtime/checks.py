"""Checks of arguments, whose errors name the argument."""

import math
import numbers
from collections.abc import Collection
from typing import TypeVar

T = TypeVar("T")


def integer(name: str, value: object, low: int, high: float = math.inf, multiple: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r:.40}")
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    if int(value) % multiple:
        raise ValueError(f"{name} must be a multiple of {multiple}, not {value}")
    return int(value)


def one_of(name: str, value: T, choices: Collection[T]) -> T:
    for choice in choices:
        if type(value) is type(choice) and value == choice:
            return value
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.40}")
