"""What chats and completions share: their sampling fields, and the frame of a reply."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Protocol

from pydantic import Field

from ...engine import Piece, Sampling
from ...engine.text.replies import ReplyEvent
from ..errors import ApiError
from ..jobs import ServedModel, Usage
from ..protocol.fields import Positive, Sampled
from ..settings import MAX_CHOICES
from ..wire import Body, Json, Whole, event, to_json
from .logprobs import Tokens

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
DONE = event("[DONE]")

TopCount = Annotated[Whole, Field(ge=0, le=20)]


def error_fields(error: ApiError) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    fields = {"message": str(error), "type": "server_error" if error.status >= 500 else kind}
    return fields | {"param": error.field, "code": error.code}


def error_json(error: ApiError) -> str:
    return to_json({"error": error_fields(error)})


def describe_model(model: ServedModel) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "rooftop",
        "max_model_len": model.engine.max_context,
    }


class StreamOptions(Body):
    include_usage: bool | None = None


class Generating(Sampled):
    """Chats and completions have these fields too."""

    n: Annotated[Whole, Field(ge=1, le=MAX_CHOICES)] | None = None
    max_completion_tokens: Positive | None = None
    stop: Any = None
    include_stop_str_in_output: bool | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    def sampling(self, model: ServedModel, **more: Any) -> Sampling:
        more |= {"stop": self.stop, "include_stop": self.include_stop_str_in_output}
        if self.skip_special_tokens is False:
            more["show_special_tokens"] = True
        return super().sampling(model, **more)


class Choice(Protocol):
    """Gathers one choice's events until they are written."""

    @property
    def logprobs(self) -> Callable[[Tokens], Iterable[str]] | None:
        """Writes the log-probs of the choice's next tokens, if they were asked for."""

    def add(self, events: list[ReplyEvent]) -> None: ...

    def take(self, finish_reason: str | None) -> Json:
        """Gives the choice's own fields, for what was added since the last time."""


class ChoicesWriter:
    """Writes a reply that is a list of choices: in one object, or in a chunk for each piece."""

    kept_bytes = 0

    def __init__(
        self,
        body: Generating,
        head: Json,
        choices: Sequence[Choice],
        opening: Json | None = None,
    ) -> None:
        """Every chunk begins with `head`. Only the first has `opening` too."""
        self.streams = bool(body.stream)
        self._choices, self._opening = choices, opening
        self._reports_ids = body.return_token_ids
        self._reports_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = head
        self._chunk_head = _unclosed(head | {"usage": None} if self._reports_usage else head)
        self._tokens = [Tokens() for _ in choices]

    def begin(self) -> Iterator[str]:
        return iter(())

    def write(self, piece: Piece, events: list[ReplyEvent]) -> Iterator[str]:
        self._choices[piece.index].add(events)
        self._tokens[piece.index].add(piece)
        return self._chunk(piece.index) if self.streams else iter(())

    def end(self, usage: Usage) -> Iterator[str]:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        fields = self._head | {"usage": counts}
        if self.streams:
            yield (event(to_json(fields | {"choices": []})) if self._reports_usage else "") + DONE
            return
        yield f'{_unclosed(fields)}{self._take_opening()}"choices":['
        for index in range(len(self._choices)):
            yield "," * bool(index)
            yield from self._choice(index)
        yield "]}"

    def fail(self, error: ApiError) -> str:
        return event(error_json(error)) + DONE

    def _chunk(self, index: int) -> Iterator[str]:
        yield f'data: {self._chunk_head}{self._take_opening()}"choices":['
        yield from self._choice(index)
        yield "]}\n\n"

    def _choice(self, index: int) -> Iterator[str]:
        choice, tokens = self._choices[index], self._tokens[index]
        self._tokens[index] = Tokens()
        fields = {"index": index, **choice.take(tokens.finish_reason)}
        if self._reports_ids:
            fields["token_ids"] = tokens.ids
        if tokens.finish_reason:
            fields["seed"] = tokens.seed
        yield f'{_unclosed(fields)}"logprobs":'
        yield from choice.logprobs(tokens) if choice.logprobs else ["null"]
        yield "}"

    def _take_opening(self) -> str:
        opening, self._opening = self._opening, None
        return _unclosed(opening)[1:] if opening else ""


def reply_head(model: ServedModel, prefix: str, kind: str) -> Json:
    name = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model.name}


def _unclosed(fields: Json) -> str:
    """Writes an object up to where a further member may follow."""
    return to_json(fields)[:-1] + ","
