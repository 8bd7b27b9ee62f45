"""What passes between the scheduler, which decides, and an executor, which computes."""

import enum
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from .capacity import Capacity, Room
from .options import Sampling
from .program import Program
from .text.grammars import Matcher
from .weights.binding import Parts

SCORED_ROWS = 256  # the most logits that an executor holds at once for scoring
PROMISED = -1  # stands for a token that an executor has promised, and has yet to hand over


@dataclass(frozen=True, eq=False, kw_only=True)
class Setup:
    """A setup stays the same while a request holds a slot. Another one means another sequence."""

    sampling: Sampling
    seed: int
    end_tokens: frozenset[int]
    prompt: Sequence[int]
    generated: Sequence[int]  # before it was preempted
    logits: torch.Tensor | None  # if set, it takes those of every position
    matcher: Matcher | None = None  # of its constraint; it may lag behind `generated`
    state: int = 0  # the recurrent one that is its own
    tempers_scores: bool = False  # the prompt is scored as if drawn at `sampling`'s temperature


class Snapshot(NamedTuple):
    """A recurrent state is to keep a copy of a sequence's own, as that is before `position`."""

    position: int
    state: int


class Work(NamedTuple):
    """In a run a sequence reads `tokens`, and then samples until its length is `limit`."""

    slot: int
    setup: Setup
    position: int  # of the first of the tokens; the KV of all before it is in the pages
    tokens: list[int]
    limit: int
    # A table for each cache group, lent for this run only. In a window's, the entries before what
    # `position` sees may name anyone's pages.
    pages: Sequence[list[int]]
    scored: range  # the positions whose logits are to score the prompt's next token
    copies: tuple[tuple[int, int], ...] = ()  # from one recurrent state to another, before all else
    snapshot: Snapshot | None = None  # after some of `tokens`, but not after all

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def samples(self) -> bool:
        return self.end < self.limit

    def scored_pieces(self) -> list[range]:
        return [
            self.scored[at : at + SCORED_ROWS] for at in range(0, len(self.scored), SCORED_ROWS)
        ]


class Sampled(NamedTuple):
    token: int
    logprob: float = 0.0
    top_logprobs: dict[int, float] | None = None


class Samples(NamedTuple):
    """These are successive tokens. Tuples of numbers cost the garbage collector nothing."""

    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    rankings: tuple[dict[int, float], ...] = ()  # if top log-probs are wanted
    drafted: int = 0  # rows that the steps of these tokens gave to drafts
    accepted: int = 0  # the tokens that came from such rows


class Progress(NamedTuple):
    """A progress holds what is new for a sequence. An error follows the samples, and ends it."""

    work: Work
    position: int  # tokens whose KV is in the pages
    samples: Samples = Samples()
    scores: Sequence[Sampled] = ()  # of the prompt's tokens
    error: Exception | None = None


class Stop(enum.IntEnum):
    NO = 0
    SOON = enum.auto()  # the scheduler has a new plan to make
    NOW = enum.auto()  # nobody wants the results of the step under way


# Each is a slot, and the position that its queued work will reach unless it ends on the way.
Promises = Iterable[tuple[int, int]]
Plan = Callable[[Promises], list[Work]]


class Executor(Protocol):
    name: str
    device: torch.device
    program: Program
    capacity: Capacity
    page_tokens: int
    chunk: int  # the most tokens of one sequence that a run should be given

    @property
    def late_masks(self) -> int:
        """Counts the times that a sequence took a step again, because its mask came too late."""

    def run(
        self, work: list[Work], should_stop: Callable[[], Stop], plan: Plan
    ) -> Generator[Progress, None, None]:
        """Does some or all of the work, and ends early if `should_stop` says so.

        It may ask `plan` for the work that is to follow what it has queued, again and again. By the
        time that it returns, it has reported on all that it promised.
        """

    def grow(self, room: Room) -> bool:
        """Enlarges the pool with its contents, unless there is no memory. Nothing may be running.

        Either way it may forget its slots, so each sequence then needs a new setup.
        """

    def sleep(self, keeps_weights: bool) -> None:
        """Gives its device's memory back, and with it the KV. If it fails, nothing has changed."""

    def wake(self) -> None:
        """Takes the first room again. Discarded matrices are zero. If it fails, it sleeps on."""

    def update(self, parts: Parts) -> None:
        """Replaces some of the program's tensors, already checked. Nothing may be running.

        If it fails, any of the program's tensors may be lost.
        """


def no_token_error(setup: Setup) -> Exception:
    """Says why a row had no finite logit to choose."""
    if setup.matcher and setup.matcher.error:
        return setup.matcher.error
    error = not_finite_error()
    if setup.matcher:
        error.add_note("Or else the constraint allows only tokens that the model suppresses.")
    return error


def not_finite_error() -> RuntimeError:
    return RuntimeError(
        "the logits are NaN or infinite: the weights hold such a value, or an activation overflowed"
    )
