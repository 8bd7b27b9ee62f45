"""One sequence on its way through the engine."""

from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

import torch

from .options import Sampling
from .results import FinishReason
from .sampling import NOT_FINITE, sample
from .scores import Scores


def not_finite_error() -> RuntimeError:
    return RuntimeError(
        "the logits are NaN or infinite: the weights hold such a value, or an activation overflowed"
    )


class Event(NamedTuple):
    request: "Request"
    token: int = -1
    logprob: float = 0.0
    finish_reason: FinishReason | None = None
    error: BaseException | None = None


@dataclass(eq=False, kw_only=True)
class Request:
    """Once it is submitted only the scheduler's thread changes it, except for `cancelled`."""

    tokens: list[int]  # the prompt, and then what is generated
    limit: int  # the length at which it ends; if that is the prompt's, nothing is sampled
    events: SimpleQueue[Event]
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    end_tokens: frozenset[int] = frozenset()
    continues_text: bool = False  # unlike the answer in a chat
    logits: torch.Tensor | None = None  # if set, it is filled
    scores: Scores | None = None  # likewise
    position: int = 0  # tokens whose KV is in the pages
    pages: list[int] = field(default_factory=list)
    finished: bool = False
    cancelled: bool = False  # a plain flag, since a finaliser may set it in any thread

    def sample_from(self, logits: torch.Tensor) -> None:
        """For an executor that does not sample by itself."""
        self.append(*sample(logits, self.sampling, self.seed, len(self.tokens) - 1))

    def append(self, token: int, logprob: float) -> None:
        """The host's stop test. The kernel applies the same one by itself."""
        if token == NOT_FINITE:
            self.fail(not_finite_error())
            return
        self.tokens.append(token)
        reason: FinishReason | None = None
        if token in self.end_tokens:
            reason = "stop"
        elif len(self.tokens) == self.limit:
            reason = "length"
        self.finished = reason is not None
        self.events.put(Event(self, token, logprob, reason))

    def reach(self, position: int) -> None:
        """To be called once the results up to `position` are in memory."""
        self.position = position
        if position == self.limit:
            self.finished = True
            self.events.put(Event(self, finish_reason="length"))

    def fail(self, error: BaseException) -> None:
        if not self.finished:
            self.finished = True
            self.events.put(Event(self, error=error))
