"""The bodies of requests. Unknown fields are ignored; known ones are honoured or refused.

Only types are checked here. The ranges of the sampling fields are `Sampling`'s to check.
Every list fails fast, since pydantic holds the GIL while it builds an error for each bad item.
"""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..engine.options import MAX_TOP_LOGPROBS
from .errors import ApiError, bad_field, unsupported
from .settings import MAX_CHOICES

MAX_ITEMS = 8192  # messages, tools, or the calls of one message
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

CONSTRAINTS = (
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
)
# What each field asks for, and the values besides null with which it asks for nothing.
UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "response_format": ("JSON mode or schemas", ({"type": "text"},)),
    **dict.fromkeys(CONSTRAINTS, ("constrained output", ())),
    "tool_choice": ('a forced tool; use "auto" or "none"', ("auto", "none")),
    "functions": ("the older form of tools", ([],)),
    "function_call": ("the older form of tools", ("none",)),
    "modalities": ("output other than text", (["text"],)),
    "audio": ("audio", ()),
    "web_search_options": ("web search", ()),
    "reasoning_effort": ("levels of effort; see chat_template_kwargs", ()),
    "continue_final_message": ("continuing a message; use /v1/completions", (False,)),
    "suffix": ("inserting text", ("",)),
    "best_of": ("choosing among samples", (1,)),
    "use_beam_search": ("beam search", (False,)),
    "min_tokens": ("a least length", (0,)),
    "stop_token_ids": ("stop ids; give their text in stop", ([],)),
    "prompt_logprobs": ("this field; use echo and logprobs in /v1/completions", ()),
}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            path = "".join(f"[{p}]" if isinstance(p, int) else f".{p:.40}" for p in first["loc"])
            if not path:
                raise ApiError(400, f"the body must be a JSON object. {first['msg']}") from None
            raise bad_field(path[1:], first["msg"]) from None


class StreamOptions(Strict):
    include_usage: bool | None = None


class Generating(Strict):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None  # older pydantic cannot fail fast in a dict
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Any = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in UNSUPPORTED and value is not None:
                what, harmless = UNSUPPORTED[name]
                if value not in harmless:
                    raise unsupported(name, what)


class CompletionBody(Generating):
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopCount | None = None
    echo: bool | None = None


class CalledFunction(Strict):
    name: str
    arguments: Any = None


class ToolCall(Strict):
    id: str | None = None
    function: CalledFunction


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_ITEMS, fail_fast=True)] | None = None
    tool_call_id: str | None = None


class ChatBody(Generating):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    # Plain dicts, since a template prints them with their keys in the order they came.
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_ITEMS, fail_fast=True)] | None = (
        None
    )
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and (self.model_extra or {}).get("tool_choice") != "none"


class TokenizeBody(Strict):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Strict):
    tokens: Annotated[list[int], Field(fail_fast=True)]
