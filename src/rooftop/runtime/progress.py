"""Progress bars on standard error, where that is a terminal and the work takes a while."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

QUIET: dict[str, Any] = {"leave": False, "disable": None, "delay": 0.5}
BAR = "{desc} {percentage:3.0f}%|{bar:30}| "


def with_progress(items: Sequence[T], label: str) -> Iterable[T]:
    from tqdm import tqdm

    return tqdm(items, desc=label, bar_format=BAR + "{elapsed}", **QUIET)


@contextlib.contextmanager
def counting_answers(total: int, is_wanted: bool) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the answers that have ended, and the tokens that are new."""
    from tqdm import tqdm

    shape, tokens, bar = BAR + "{n}/{total}, {elapsed}{postfix}", 0, None
    how = QUIET if is_wanted else {"disable": True}

    def report(ended: int, new_tokens: int) -> None:
        nonlocal tokens, bar
        tokens += new_tokens
        if bar is None and ended < total:  # making it takes 0.1 ms, which a short call is spared
            bar = tqdm(total=total, desc="Generating", bar_format=shape, miniters=0, **how)
        if bar is not None:
            bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
            bar.update(ended - bar.n)

    try:
        yield report
    finally:
        if bar is not None:
            bar.close()
