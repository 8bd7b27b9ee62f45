"""What a request asks of the model, in the terms of no protocol: its defaults and its limits."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from ..engine import ContextError, Engine, Piece, Sampling
from ..engine.options import SEED_BITS, seed_of_sample
from ..engine.text.chats import Chats
from ..engine.text.replies import ReplyEvent, ReplyFormat, ReplyParser
from ..runtime.checks import integer
from .errors import ApiError, BadField, blaming
from .settings import MAX_LOGPROBS
from .wire import whole

INHERITED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass
class Usage:
    """Counts a job's tokens. A prompt counts once, however many samples it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    generated_tokens: int = 0


class Writer(Protocol):
    """Turns a job's reply into the text of a response, which it yields in short ASCII fragments.

    Others are served between fragments, so the work of making each must be left until it is due.
    """

    @property
    def streams(self) -> bool:
        """Says whether the text is server-sent events, or else one JSON object."""

    @property
    def kept_bytes(self) -> int:
        """Counts what it holds of the request."""

    def begin(self) -> Iterator[str]: ...

    def write(self, piece: Piece, events: list[ReplyEvent]) -> Iterator[str]:
        """Takes a piece of the choice `piece.index`, with the events that its text completed."""

    def end(self, usage: Usage) -> Iterator[str]: ...

    def fail(self, error: ApiError) -> str:
        """Ends a stream that has begun."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job is ready to run. It has `n` choices for each prompt, one prompt after another."""

    prompts: Sequence[list[int]]
    n: int
    samplings: Sequence[Sampling]  # of each choice
    writer: Writer
    is_chat: bool = False
    new_parser: Callable[[], ReplyParser] = lambda: ReplyParser(ReplyFormat())

    def __post_init__(self) -> None:
        if (count := self.logprobs) > MAX_LOGPROBS:
            problem = f"the reply could hold {count}, and the limit is {MAX_LOGPROBS}"
            raise BadField("logprobs", f"{problem}; lower max_tokens")

    def prompt_of(self, choice: int) -> list[int]:
        return self.prompts[choice // self.n]

    @property
    def logprobs(self) -> int:
        """Counts the most log-probs that the reply could hold."""
        return sum(
            ((s.max_tokens or 0) + s.prompt_logprobs * len(self.prompt_of(i)))
            * (1 + s.top_logprobs)
            for i, s in enumerate(self.samplings)
            if s.logprobs
        )


class Heavier(NamedTuple):
    """Stands for a job that takes more to read than its body's size has let on."""

    size: int
    read: Callable[[], Job]


class ServedModel:
    """Holds an engine under its name, and the defaults that its checkpoint gives to requests."""

    def __init__(self, engine: Engine, name: str) -> None:
        if engine.tokenizer is None:
            raise ValueError(f"{name} has no tokenizer files, so it cannot be served")
        self.engine, self.tokenizer, self.name = engine, engine.tokenizer, name
        self.chats = Chats(engine.tokenizer)
        self._defaults, self.default_max_tokens = checkpoint_defaults(engine.generation_config)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"the model {name!r:.120} is not served here; {self.name!r} is"
            raise ApiError(404, message, code="model_not_found", field="model")

    def sampling(self, **fields: Any) -> Sampling:
        """Sets the fields that are not None over the defaults."""
        given: dict[str, Any] = {"seed": secrets.randbits(SEED_BITS)}
        given |= {name: value for name, value in fields.items() if value is not None}
        try:
            return replace(self._defaults, **given)
        except (TypeError, ValueError):
            sampling = self._defaults
            for name, value in given.items():  # again in turn, to find the one at fault
                with blaming(name):
                    sampling = replace(sampling, **{name: value})
            raise

    def choices(self, prompt: list[int], sampling: Sampling, n: int) -> list[Sampling]:
        """Gives each sample its seed, and ends it where the context or the KV pool does."""
        seed = sampling.seed
        assert seed is not None
        limits = {"max_context": self.engine.max_context, "kv_tokens": self.engine.kv_tokens}
        name = min(limits, key=limits.__getitem__)
        room, most = limits[name] - len(prompt), sampling.max_tokens
        if room < (most != 0):
            raise ContextError(
                f"the prompt's {len(prompt)} tokens leave no room in {name}={limits[name]}"
            )
        most = room if most is None else min(most, room)
        sampling = replace(sampling, max_tokens=most, min_tokens=min(sampling.min_tokens, most))
        return [replace(sampling, seed=seed_of_sample(seed, i)) for i in range(n)]


def checkpoint_defaults(generation_config: Mapping[str, Any]) -> tuple[Sampling, int | None]:
    """Gives the sampling, and the `max_tokens` if any, for a request that leaves them out."""
    given = {key: whole(value) for key, value in generation_config.items() if value is not None}
    fields = {key: given[key] for key in INHERITED if key in given}
    fields.setdefault("temperature", 1)  # as OpenAI does
    if given.get("do_sample") is False:
        fields["temperature"] = 0
    max_tokens = given.get("max_new_tokens")
    try:
        checked = None if max_tokens is None else integer("max_new_tokens", max_tokens, 1)
        return Sampling(**fields), checked
    except (TypeError, ValueError) as error:
        raise ValueError(f"generation_config.json: {error}") from None
