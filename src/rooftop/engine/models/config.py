"""Reads the values of a config.json, each as its type."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn


class Config:
    """A key that is absent, or null, takes the default that the reader gives."""

    owner = "the config's"  # for errors

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def with_defaults(self, **defaults: object) -> "Config":
        """Fills absent keys only: to transformers a stated null is not the family's default."""
        return type(self)({**defaults, **self.values})

    def overridden(self, **values: object) -> "Config":
        return type(self)({**self.values, **values})

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, low: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not low <= value < 2**31:
            self.reject(key, f"a whole number of at least {low}")
        return value

    def counts(self, key: str) -> list[int]:
        values = self.get(key, [])
        if not isinstance(values, list | tuple):
            self.reject(key, "a list of whole numbers")
        return [type(self)({key: value}).count(key, low=0) for value in values]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.reject(key, "a positive number")
        return float(value)

    def number_if_any(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self.get(key)
        if not isinstance(values, list | tuple) or len(values) != length:
            self.reject(key, f"a list of {length} numbers")
        return tuple(type(self)({key: value}).number(key) for value in values)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.reject(key, "true or false")
        return bool(value)

    def token_ids(self, key: str) -> frozenset[int]:
        value = self.get(key, [])
        values = value if isinstance(value, list | tuple) else [value]
        return frozenset(type(self)({key: v}).count(key, low=-1) for v in values if v is not None)

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            self.reject(key, "an object")
        return type(self)(value)

    def reject(self, key: str, expected: str) -> NoReturn:
        found = f"it is {self.values[key]!r:.60}" if key in self.values else "it is missing"
        raise ValueError(f"{self.owner} {key} must be {expected}, but {found}")


def refuse(key: str, value: object, remark: str = "") -> NoReturn:
    """Refuses a feature that changes the mathematics and is not implemented."""
    raise ValueError(f"the config has {key} = {value!r:.80}, which is not supported{remark}")
