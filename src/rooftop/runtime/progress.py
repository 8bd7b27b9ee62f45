"""A progress bar on standard error, where that is a terminal."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def with_progress(items: Sequence[T], label: str) -> Iterable[T]:
    from tqdm import tqdm

    shape = "{desc} {percentage:3.0f}%|{bar:30}| {elapsed}"
    return tqdm(items, desc=label, leave=False, disable=None, bar_format=shape)
