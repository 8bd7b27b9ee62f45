"""Progress bars on standard error, where that is a terminal and the work takes a while."""

import contextlib
import functools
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

    shape, tokens = BAR + "{n}/{total}, {elapsed}{postfix}", 0
    how = QUIET if is_wanted else {"disable": True}
    with contextlib.ExitStack() as stack:

        @functools.cache
        def bar() -> Any:
            """Making it holds the GIL for 0.1 ms, which a short call should not wait for."""
            made = tqdm(total=total, desc="Generating", bar_format=shape, miniters=0, **how)
            return stack.enter_context(made)

        def report(ended: int, new_tokens: int) -> None:
            nonlocal tokens
            tokens += new_tokens
            if ended < total or bar.cache_info().currsize:
                bar().set_postfix_str(f"{tokens:,} tokens", refresh=False)
                bar().update(ended - bar().n)

        yield report
