"""Work that depends only on a call's layouts and numbers, done once for all calls like it."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
MOST_KEPT = 2048


class Memo(Generic[T]):
    """`prepare` must raise for bad arguments, and keep no tensor."""

    def __init__(self, prepare: Callable[[Any, Any], T]) -> None:
        self._prepare = prepare
        self._kept: dict[object, T] = {}

    def __call__(self, tensors: Any, numbers: tuple[Any, ...]) -> T:
        try:
            layouts = [
                x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in tensors
            ]
            key = (*layouts, *numbers, *map(type, numbers))  # since 1 == 1.0 == True
            found = self._kept.get(key)
        except (AttributeError, RuntimeError, TypeError):
            return self._prepare(tensors, numbers)  # whose error names the argument
        if found is None:
            if len(self._kept) >= MOST_KEPT:
                self._kept.clear()
            found = self._kept[key] = self._prepare(tensors, numbers)
        return found
