"""Log-probs in the two shapes that OpenAI gives them."""

from collections.abc import Iterator, Sequence

from ..engine import Piece
from ..engine.text.tokenizer import Tokenizer
from .wire import Json

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Entry = tuple[int, float, dict[int, float]]  # a token, its log-prob, and the likeliest ones


def token_text(tokenizer: Tokenizer, token: int) -> str:
    spelling = tokenizer.token_bytes(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def chat_logprobs(tokenizer: Tokenizer, piece: Piece) -> Json:
    def described(token: int, logprob: float) -> Json:
        return {
            "token": token_text(tokenizer, token),
            "logprob": _finite(logprob),
            "bytes": list(tokenizer.token_bytes(token)),
        }

    content = [
        described(token, logprob) | {"top_logprobs": [described(*pair) for pair in top.items()]}
        for token, logprob, top in _entries(piece.token_ids, piece.logprobs, piece.top_logprobs)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """One choice's. Offsets count the characters of the choice's text."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], echoed: str) -> None:
        self._tokenizer, self._prompt, self._echoed = tokenizer, prompt, echoed
        self._offset = len(echoed)

    def of(self, piece: Piece) -> Json:
        tokenizer, tokens, offsets = self._tokenizer, piece.token_ids, []
        entries = list(_entries(tokens, piece.logprobs, piece.top_logprobs))
        unscored: list[None] = []
        if piece.prompt_logprobs is not None:
            entries[:0] = _entries(
                self._prompt[1:], piece.prompt_logprobs, piece.prompt_top_logprobs
            )
            tokens, unscored, offsets = self._prompt + tokens, [None], list(self._prompt_offsets())
        for token in piece.token_ids:
            offsets.append(self._offset)
            spelling = tokenizer.token_bytes(token)
            is_hidden = spelling.strip() and not tokenizer.decode([token])
            self._offset += 0 if is_hidden else _characters(spelling)
        return {
            "tokens": [token_text(tokenizer, token) for token in tokens],
            "token_logprobs": [*unscored, *(_finite(logprob) for _, logprob, _ in entries)],
            "top_logprobs": [*unscored, *map(self._by_text, entries)],
            "text_offset": offsets,
        }

    def _by_text(self, entry: Entry) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        token, logprob, top = entry
        found: dict[str, float] = {}
        for other, value in (*top.items(), (token, logprob)):
            found.setdefault(token_text(self._tokenizer, other), _finite(value))
        return found

    def _prompt_offsets(self) -> Iterator[int]:
        """What the tokenizer added to the text, a BOS or a first space, takes no room."""
        text, byte, offset = self._echoed.encode(), 0, 0
        for token in self._prompt:
            yield offset
            whole = self._tokenizer.token_bytes(token)
            for spelling in (whole, whole.removeprefix(b" ")):
                if text.startswith(spelling, byte):
                    byte, offset = byte + len(spelling), offset + _characters(spelling)
                    break


def _entries(
    tokens: Sequence[int], logprobs: list[float] | None, tops: list[dict[int, float]] | None
) -> Iterator[Entry]:
    return zip(tokens, logprobs or (), tops or [{}] * len(tokens), strict=True)


def _finite(logprob: float) -> float:
    return max(IMPOSSIBLE, logprob)


def _characters(spelling: bytes) -> int:
    """Those that start within these bytes."""
    return sum(byte >> 6 != 0b10 for byte in spelling)
