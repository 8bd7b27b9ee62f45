"""What generation returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Piece:
    """A part of a stream. The last one has a `finish_reason`.

    `text` is empty while the newest characters are incomplete or could become a stop string.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason | None
    seed: int


@dataclass(frozen=True, kw_only=True)
class Completion:
    """`token_ids` includes a final end token; `text` leaves out that token and the stop string."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason
    seed: int


def join(pieces: list[Piece]) -> Completion:
    last = pieces[-1]
    assert last.finish_reason is not None
    logprobs = [logprob for piece in pieces for logprob in piece.logprobs or ()]
    return Completion(
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None if last.logprobs is None else logprobs,
        finish_reason=last.finish_reason,
        seed=last.seed,
    )
