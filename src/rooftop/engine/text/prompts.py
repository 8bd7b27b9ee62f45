"""Turns the three kinds of prompt into checked token ids."""

import sys
import threading
from array import array
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...runtime.checks import integer

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

CACHE_BYTES = 32 << 20
ENTRY_BYTES = 200  # what a dict and an array take for themselves


class ContextError(ValueError):
    """A prompt does not fit `max_context`."""


class FieldError(ValueError):
    """One field of a request is wrong, or asks for something that is `unsupported`."""

    def __init__(self, field: str, problem: str = "", *, unsupported: str = "") -> None:
        super().__init__(f"{field}: {problem or f'Rooftop does not support {unsupported}'}")
        self.field, self.problem, self.unsupported = field, problem, unsupported


class ChatTokenCache:
    """Keeps the ids of recent turns. With its KV cached, tokenising is most of a turn's cost."""

    def __init__(self) -> None:
        self._ids: dict[str, Sequence[int]] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, turn: str) -> Sequence[int] | None:
        return self._ids.get(turn)

    def keep(self, turns: Mapping[str, Sequence[int]]) -> None:
        size = sum(sys.getsizeof(turn) + 4 * len(ids) + ENTRY_BYTES for turn, ids in turns.items())
        if size > CACHE_BYTES:
            return
        with self._lock:
            if self._bytes + size > CACHE_BYTES:
                self._ids, self._bytes = {}, 0
            self._ids.update((turn, array("I", ids)) for turn, ids in turns.items())
            self._bytes += size


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def is_many(given: Any) -> bool:
    """Tells a list of texts or of lists of ids from one of them."""
    if hasattr(given, "ndim"):
        return bool(given.ndim == 2)
    first = given[0] if isinstance(given, list | tuple) and given else 0
    return isinstance(first, Sequence) or getattr(first, "ndim", 0) > 0


def prompt_ids(
    prompt: Any, tokenizer: "Tokenizer | None", vocabulary: int, context: int
) -> list[int]:
    chat = is_chat(prompt)
    if chat or isinstance(prompt, str):
        if tokenizer is None:
            raise ValueError("this model came without a tokenizer, so a prompt must be token ids")
        encode = tokenizer.encode_chat if chat else tokenizer.encode
        prompt = encode(prompt, context=context)
    return checked_ids(prompt, vocabulary, context)


def checked_ids(ids: Any, vocabulary: int, context: int) -> list[int]:
    if getattr(ids, "ndim", None) == 1:
        ids = ids.tolist()
    if isinstance(ids, str | bytes | bytearray) or not isinstance(ids, Sequence):
        raise TypeError(f"expected a flat list of token ids, not {ids!r:.60}")
    if not ids:
        raise ValueError("the prompt is empty")
    if len(ids) > context:
        raise ContextError(f"the prompt's {len(ids)} tokens exceed max_context={context}")
    return [
        token
        if type(token) is int and 0 <= token < vocabulary
        else integer(f"the token id at position {at}", token, 0, vocabulary - 1)
        for at, token in enumerate(ids)
    ]
