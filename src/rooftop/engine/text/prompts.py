"""The three kinds of prompt, as checked token ids."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...runtime.checks import integer

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

# Longer text cannot fit, and is refused without the cost of tokenising it.
MAX_CHARACTERS_PER_TOKEN = 256


class ContextError(ValueError):
    """A prompt does not fit `max_context`."""


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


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


def check_length(text: str, context: int) -> None:
    if len(text) > context * MAX_CHARACTERS_PER_TOKEN:
        raise ContextError(
            f"the prompt's {len(text)} characters cannot fit max_context={context} tokens"
        )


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
