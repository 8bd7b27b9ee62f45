"""What an engine returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class _Result:
    text: str
    content: str = ""  # the text, without the thinking and the calls of a chat
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float] | None = None  # of each token of the prompt after the first
    prompt_top_logprobs: list[dict[int, float]] | None = None
    seed: int
    cached_tokens: int = field(default=0, compare=False)  # it changes the speed, not the result
    weights_version: int = field(default=0, compare=False)  # the updates that came before it
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)  # of those; each has saved a step


@dataclass(frozen=True, kw_only=True)
class Piece(_Result):
    """Holds a part of a stream. The first has the prompt's log-probs, the last a `finish_reason`.

    `text` is empty while the newest characters are incomplete or could become a stop string.
    """

    index: int = 0  # of its answer, among those that were submitted together
    finish_reason: FinishReason | None


@dataclass(frozen=True, kw_only=True)
class Completion(_Result):
    """`token_ids` includes a final end token; `text` leaves out that token and the stop string."""

    finish_reason: FinishReason


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Describes an engine at a glance, taken without stopping it."""

    running: int  # sequences
    waiting: int
    preemptions: int  # since the engine was made
    late_masks: int = 0  # steps that a constrained sequence had to take again
    free_pages: int
    cached_pages: int  # which only the prefix cache holds
    used_pages: int
    fault: str | None  # why the last step failed, if it did
    closed: bool
    asleep: bool = False
    weights_version: int = 0


def join(pieces: list[Piece]) -> Completion:
    first, last = pieces[0], pieces[-1]
    assert last.finish_reason is not None
    logprobs = [logprob for piece in pieces for logprob in piece.logprobs or ()]
    top_logprobs = [top for piece in pieces for top in piece.top_logprobs or ()]
    return Completion(
        text="".join(piece.text for piece in pieces),
        content="".join(piece.content for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=[call for piece in pieces for call in piece.tool_calls],
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None if last.logprobs is None else logprobs,
        top_logprobs=None if last.top_logprobs is None else top_logprobs,
        prompt_logprobs=first.prompt_logprobs,
        prompt_top_logprobs=first.prompt_top_logprobs,
        finish_reason=last.finish_reason,
        seed=last.seed,
        cached_tokens=last.cached_tokens,
        weights_version=last.weights_version,
        drafted_tokens=sum(piece.drafted_tokens for piece in pieces),
        accepted_tokens=sum(piece.accepted_tokens for piece in pieces),
    )
