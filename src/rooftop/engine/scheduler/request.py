"""What waits in the queue: a sequence on its way through the engine, or a command."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple, Protocol

import torch

from ..executor import PROMISED, Executor, Progress, Sampled, Samples, Setup, Snapshot, Work
from ..options import Sampling
from ..results import FinishReason
from ..text.grammars import Matcher
from .pages import Table


class Event(NamedTuple):
    request: "Ticket"
    samples: Samples = Samples()
    finish_reason: FinishReason | None = None
    error: BaseException | None = None


class Listener(Protocol):
    def put(self, event: Event, /) -> None:
        """Runs in the worker's thread, so it must neither wait nor raise."""


@dataclass(eq=False, kw_only=True)
class Ticket:
    """Once a ticket is submitted only the worker's thread changes it, except by `cancel`."""

    events: Listener  # which the requests of one call share
    finished: bool = False
    cancelled: bool = False
    cancellations: "SimpleQueue[Ticket] | None" = None  # the policy's

    @property
    def is_over(self) -> bool:
        return self.finished or self.cancelled

    def cancel(self) -> None:
        """Takes no lock, so that a finaliser may call it in any thread."""
        was_over, self.cancelled = self.is_over, True
        if not was_over and self.cancellations is not None:
            self.cancellations.put(self)

    def finish(self, error: BaseException | None = None) -> None:
        if not self.finished:
            self.finished = True
            self.events.put(Event(self, finish_reason=None if error else "length", error=error))


@dataclass(eq=False, kw_only=True)
class Command(Ticket):
    """A command waits its turn like any request, and then has the executor to itself."""

    action: Callable[[Executor], None]
    break_off: Callable[[], None] = lambda: None  # ends an action that waits for its caller

    def cancel(self) -> None:
        super().cancel()
        self.break_off()


@dataclass(eq=False, kw_only=True)
class Request(Ticket):
    tokens: list[int]  # the prompt, and then what is generated
    max_length: int  # if it is the prompt's length, nothing is sampled
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    end_tokens: frozenset[int] = frozenset()
    matcher: Matcher | None = None
    cache_salt: str | None = None  # only requests with the same one share cached pages
    has_twins: bool = False  # other samples of its prompt, which share pages even without a cache
    logits: torch.Tensor | None = None  # if set, it is filled
    scores: list[Sampled] | None = None  # likewise, for each token of the prompt after the first
    tempers_scores: bool = False
    prompt_length: int = field(init=False)
    cached_tokens: int | None = None  # of the prompt, found in the cache when it first started
    weights_version: int = 0

    # While it runs.
    slot: int = -1
    setup: Setup = field(init=False)
    tables: list[Table] = field(default_factory=list)  # one for each cache group
    pages: list[list[int]] = field(default_factory=list)  # those of the tables
    held_pages: int = 0  # from its start, whether or not a window still sees them
    committed_pages: int = 0  # the leading ones, which are in the prefix cache
    position: int = 0  # tokens whose KV is in the pages, or is promised to be
    sound_tokens: int = 0  # those of them that a finite result has vouched for
    limit: int = 0  # the length to which its pages reach
    review_at: int = 0  # the length at which a plan must look at it again

    # Likewise, if the model is recurrent.
    state: int = 0
    origin: tuple[int, int] | None = None  # the position and the snapshot that it starts from
    snapshots: dict[int, int] = field(default_factory=dict)  # by position, until they are cached

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        """Counts its tokens, with those in flight."""
        return max(len(self.tokens), self.position + 1)

    @property
    def next_length(self) -> int:
        return min(self.length + 1, self.max_length)

    @property
    def unread(self) -> int:
        """A token in flight counts, unless it is the last."""
        return max(len(self.tokens) - self.position, self.position + 1 < self.max_length)

    @property
    def unscored(self) -> range:
        """The logits of these positions have yet to score the prompt's next token."""
        return range(0) if self.scores is None else range(len(self.scores), self.prompt_length - 1)

    @property
    def reusable_tokens(self) -> int:
        """These positions come before the first one whose logits it needs."""
        if self.logits is not None:
            return 0
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def take_slot(self, slot: int) -> None:
        self.slot = slot
        self.setup = Setup(
            sampling=self.sampling,
            seed=self.seed,
            end_tokens=self.end_tokens,
            prompt=self.tokens[: self.prompt_length],
            generated=self.tokens[self.prompt_length :],
            logits=self.logits,
            matcher=self.matcher,
            state=self.state,
            tempers_scores=self.tempers_scores,
        )
        if self.cached_tokens is None:
            self.cached_tokens = self.position

    def work(self, count: int, has_backlog: bool) -> Work:
        """Describes a run in which it reads `count` tokens, or fewer to leave each snapshot."""
        start, end, limit, scored = self.position, self.position + count, self.limit, range(0)
        copies, snapshot = list[tuple[int, int]](), None
        if self.origin or self.snapshots:
            # A run may be given up before it has begun, so these are repeated until it has moved.
            if self.origin and self.origin[0] == start:
                copies.append((self.origin[1], self.state))
            if start in self.snapshots:
                copies.append((self.state, self.snapshots[start]))
            if ahead := sorted(at for at in self.snapshots if start < at < end):
                snapshot = Snapshot(ahead[0], self.snapshots[ahead[0]])
            if len(ahead) > 1:
                end, has_backlog = ahead[1], True
        if has_backlog:  # so that the next chunk need not wait
            limit = min(limit, end + (end >= len(self.tokens)))
        if self.scores is not None:
            scored = range(max(start, self.unscored.start), min(end, self.unscored.stop))
        tokens = self.tokens[start:end] or [PROMISED]
        return Work(
            self.slot, self.setup, start, tokens, limit, self.pages, scored, tuple(copies), snapshot
        )

    def advance(self, progress: Progress) -> None:
        _, position, samples, scores, error = progress
        self.position = max(self.position, position)
        if scores and self.scores is not None:
            self.scores += scores
            if not (self.unscored or any(math.isnan(score.logprob) for score in self.scores)):
                self.sound_tokens = position
        if samples.tokens:
            self._append(samples)
        if error or position == self.max_length:
            self.finish(error)

    def _append(self, samples: Samples) -> None:
        """This is the host's stop test. An executor that runs on by itself applies the same."""
        self.tokens += samples.tokens
        self.sound_tokens = len(self.tokens) - 1
        reason: FinishReason | None = None
        if self.tokens[-1] in self.end_tokens:
            reason = "stop"
        elif len(self.tokens) == self.max_length:
            reason = "length"
        self.finished = reason is not None
        self.events.put(Event(self, samples, reason))
