"""One sequence on its way through the engine."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from ..options import Sampling
from ..reference.sampling import NOT_FINITE, sample
from ..results import FinishReason
from ..scores import Scores


def not_finite_error() -> RuntimeError:
    return RuntimeError(
        "the logits are NaN or infinite: the weights hold such a value, or an activation overflowed"
    )


class Event(NamedTuple):
    request: "Request"
    token: int = -1
    logprob: float = 0.0
    top_logprobs: dict[int, float] | None = None
    finish_reason: FinishReason | None = None
    error: BaseException | None = None


class Listener(Protocol):
    def put(self, event: Event, /) -> None:
        """Runs in the scheduler's thread, so it must neither wait nor raise."""


@dataclass(eq=False, kw_only=True)
class Request:
    """Once it is submitted only the scheduler's thread changes it, except for `cancelled`."""

    tokens: list[int]  # the prompt, and then what is generated
    limit: int  # the length that an executor may reach; if that is the prompt's, nothing is sampled
    events: Listener
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    end_tokens: frozenset[int] = frozenset()
    cache_salt: str | None = None  # only requests with the same one share cached pages
    logits: torch.Tensor | None = None  # if set, it is filled
    scores: Scores | None = None  # likewise
    position: int = 0  # tokens whose KV is in the pages
    pages: list[int] = field(default_factory=list)
    finished: bool = False
    cancelled: bool = False  # a plain flag, since a finaliser may set it in any thread
    # The scheduler keeps `limit` within the request's pages, and raises it up to `max_length`.
    max_length: int = field(init=False)
    prompt_length: int = field(init=False)
    shared_pages: int = 0  # the leading pages, which are in the prefix cache
    cached_tokens: int | None = None  # of the prompt, found there when it first started

    def __post_init__(self) -> None:
        self.max_length, self.prompt_length = self.limit, len(self.tokens)

    @property
    def is_over(self) -> bool:
        return self.finished or self.cancelled

    @property
    def reusable_tokens(self) -> int:
        """The positions before the first one whose logits it needs."""
        if self.logits is not None:
            return 0
        if self.scores is not None and not self.scores.is_complete:
            return len(self.scores.logprobs)
        return len(self.tokens) - 1

    @property
    def sound_tokens(self) -> int:
        """The positions that a finite result vouches for. In a chunk a NaN spreads backwards."""
        if len(self.tokens) > self.prompt_length:
            return min(self.position, len(self.tokens) - 1)
        scores = self.scores
        if scores is None or not scores.is_complete or any(map(math.isnan, scores.logprobs)):
            return 0
        return self.position

    def split_tokens(self) -> tuple[list[int], list[int]]:
        """The prompt, and what has been generated."""
        return self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]

    def sample_from(self, logits: torch.Tensor) -> None:
        """For an executor that does not sample by itself."""
        self.append(*sample(logits, self.sampling, self.seed, *self.split_tokens()))

    def append(self, token: int, logprob: float, top: dict[int, float] | None = None) -> None:
        """The host's stop test. The kernel applies the same one by itself."""
        if token == NOT_FINITE:
            self.fail(not_finite_error())
            return
        self.tokens.append(token)
        reason: FinishReason | None = None
        if token in self.end_tokens:
            reason = "stop"
        elif len(self.tokens) == self.max_length:
            reason = "length"
        self.finished = reason is not None
        self.events.put(Event(self, token, logprob, top, reason))

    def reach(self, position: int) -> None:
        """To be called once the results up to `position` are in memory."""
        self.position = position
        if position == self.max_length and not self.finished:
            self.finished = True
            self.events.put(Event(self, finish_reason="length"))

    def fail(self, error: BaseException) -> None:
        if not self.finished:
            self.finished = True
            self.events.put(Event(self, error=error))
