"""Log-probs in the two shapes that OpenAI gives them, written a few at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...engine import Piece, Tokenizer
from ..wire import Json, json_array

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Entry = tuple[int, float, dict[int, float]]  # a token, its log-prob, and the likeliest ones


@dataclass
class Tokens:
    """Holds the tokens of a choice that have yet to be written."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    tops: list[dict[int, float]] = field(default_factory=list)
    scored_prompt: Piece | None = None  # the piece that has the prompt's log-probs
    finish_reason: str | None = None
    seed: int = 0

    def add(self, piece: Piece) -> None:
        self.ids += piece.token_ids
        self.logprobs += piece.logprobs or ()
        self.tops += piece.top_logprobs or ()
        self.finish_reason, self.seed = piece.finish_reason, piece.seed
        if piece.prompt_logprobs is not None:
            self.scored_prompt = piece


def chat_logprobs(tokenizer: Tokenizer, tokens: Tokens) -> Iterator[str]:
    def described(token: int, logprob: float) -> Json:
        return {
            "token": _token_text(tokenizer, token),
            "logprob": max(IMPOSSIBLE, logprob),
            "bytes": list(tokenizer.token_bytes(token)),
        }

    yield '{"refusal":null,"content":'
    yield from json_array(
        described(token, logprob) | {"top_logprobs": [described(*pair) for pair in top.items()]}
        for token, logprob, top in _entries(tokens.ids, tokens.logprobs, tokens.tops)
    )
    yield "}"


class CompletionLogprobs:
    """Writes one choice's log-probs. Offsets count the characters of the choice's text."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], echoed: str, shows_special_tokens: bool
    ) -> None:
        self._tokenizer, self._prompt, self._echoed = tokenizer, prompt, echoed
        self._shows_special_tokens = shows_special_tokens
        self._offset = len(echoed)

    def __call__(self, tokens: Tokens) -> Iterator[str]:
        scored, chain = tokens.scored_prompt, itertools.chain
        prompt, unscored = (self._prompt, [None]) if scored else ([], [])

        def entries() -> Iterator[Entry]:
            if scored:
                yield from _entries(prompt[1:], scored.prompt_logprobs, scored.prompt_top_logprobs)
            yield from _entries(tokens.ids, tokens.logprobs, tokens.tops)

        yield '{"tokens":'
        yield from json_array(_token_text(self._tokenizer, t) for t in chain(prompt, tokens.ids))
        yield ',"token_logprobs":'
        yield from json_array(
            chain(unscored, (max(IMPOSSIBLE, value) for _, value, _ in entries()))
        )
        yield ',"top_logprobs":'
        yield from json_array(chain(unscored, map(self._by_text, entries())))
        yield ',"text_offset":'
        yield from json_array(chain(self._prompt_offsets(prompt), self._offsets(tokens.ids)))
        yield "}"

    def _by_text(self, entry: Entry) -> dict[str, float]:
        """Maps the likeliest tokens and the chosen one. Of two alike, the likelier stays."""
        token, logprob, top = entry
        found: dict[str, float] = {}
        for other, value in (*top.items(), (token, logprob)):
            found.setdefault(_token_text(self._tokenizer, other), max(IMPOSSIBLE, value))
        return found

    def _prompt_offsets(self, prompt: list[int]) -> Iterator[int]:
        """Gives no room to what the tokenizer added to the text: a BOS, or a first space."""
        text, byte, offset = self._echoed.encode() if prompt else b"", 0, 0
        for token in prompt:
            yield offset
            whole = self._tokenizer.token_bytes(token)
            for spelling in (whole, whole.removeprefix(b" ")):
                if text.startswith(spelling, byte):
                    byte, offset = byte + len(spelling), offset + _characters(spelling)
                    break

    def _offsets(self, ids: list[int]) -> Iterator[int]:
        for token in ids:
            yield self._offset
            spelling = self._tokenizer.token_bytes(token)
            if (
                self._shows_special_tokens
                or not spelling.strip()
                or self._tokenizer.decode([token])
            ):
                self._offset += _characters(spelling)


def _entries(
    ids: list[int], logprobs: list[float] | None, tops: list[dict[int, float]] | None
) -> Iterator[Entry]:
    return zip(ids, logprobs or (), tops or [{}] * len(ids), strict=True)


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    spelling = tokenizer.token_bytes(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _characters(spelling: bytes) -> int:
    """Counts the characters that start within these bytes."""
    return sum(byte >> 6 != 0b10 for byte in spelling)
