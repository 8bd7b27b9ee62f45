"""POST /v1/chat/completions."""

import json
import secrets
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from ...engine.text.replies import Call, Reasoning, ReplyEvent
from ..chats import Chat, Chats
from ..errors import BadField, Unsupported, blaming
from ..jobs import Job, ServedModel
from ..settings import DEFAULT_LOGPROB_TOKENS
from ..wire import Body, Json, Whole
from .common import ChoicesWriter, Generating, TopCount, reply_head
from .logprobs import chat_logprobs
from .refused import IN_CHATS, IN_FUNCTIONS, IN_MESSAGES, refuse

MAX_ITEMS = 8192  # messages, tools, or the calls of one message
OF_THE_ASSISTANT = ("refusal", "reasoning", "reasoning_content", "tool_calls")

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Limited = Field(max_length=MAX_ITEMS, fail_fast=True)


class CalledFunction(Body):
    name: str
    arguments: Any = None


class ToolCall(Body):
    id: str | None = None
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    refusal: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Limited] | None = None
    tool_call_id: str | None = None


class ChatBody(Generating):
    messages: Annotated[list[Message], Limited, Field(min_length=1)]
    max_tokens: Annotated[Whole, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    # Plain dicts, since a template prints them with their keys in the order they came.
    tools: Annotated[list[dict[str, Any]], Limited] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None


def read_chat(model: ServedModel, chats: Chats, content: bytes) -> Job:
    body = ChatBody.parse(content)
    model.check_name(body.model)
    refuse(body.model_extra, IN_CHATS)
    if body.top_logprobs and not body.logprobs:
        raise BadField("top_logprobs", "needs logprobs to be true")
    prompt, n = chats.prompt(_chat(body)), body.n or 1
    max_tokens = body.max_completion_tokens or body.max_tokens or model.default_max_tokens
    # A reply holds room for all the log-probs that it could have, which a long context would drain.
    unbounded = DEFAULT_LOGPROB_TOKENS if body.logprobs else model.engine.max_context
    sampling = body.sampling(
        model,
        max_tokens=max_tokens or unbounded,
        logprobs=body.logprobs,
        top_logprobs=body.top_logprobs,
        show_special_tokens=prompt.markers or None,
    )
    with blaming("messages"):
        ids = model.engine.encode(prompt.ids)
        samplings = model.choices(ids, sampling, n)
    head = reply_head(model, "chatcmpl", "chat.completion" + ".chunk" * bool(body.stream))
    opening = {"prompt_token_ids": ids} if body.return_token_ids else None
    return Job(
        prompts=[ids],
        n=n,
        samplings=samplings,
        writer=ChatWriter(body, head, [ChatChoice(model, body) for _ in range(n)], opening),
        is_chat=True,
        new_parser=prompt.new_parser,
    )


def _chat(body: ChatBody) -> Chat:
    tools = [] if (body.model_extra or {}).get("tool_choice") == "none" else body.tools or []
    for number, tool in enumerate(tools):
        _check_tool(f"tools[{number}]", tool)
    return Chat(
        messages=[_message(f"messages[{number}]", m) for number, m in enumerate(body.messages)],
        tools=tools,
        variables=body.chat_template_kwargs or {},
        reasoning_effort=body.reasoning_effort,
        add_generation_prompt=body.add_generation_prompt is not False,
        add_special_tokens=bool(body.add_special_tokens),
    )


def _check_tool(path: str, tool: Json) -> None:
    if tool.get("type") != "function":
        raise Unsupported(f"{path}.type", 'tools other than "function"')
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadField(f"{path}.function", "must be an object with a name")
    refuse(tool, IN_FUNCTIONS, f"{path}.")
    refuse(function, IN_FUNCTIONS, f"{path}.function.")


def _message(path: str, message: Message) -> Json:
    """Checks a message, so that an error names its field. The chat encoder does the cleaning."""
    refuse(message.model_extra, IN_MESSAGES, f"{path}.")
    reasoning = message.reasoning_content or message.reasoning
    if message.reasoning and message.reasoning != reasoning:
        raise BadField(f"{path}.reasoning", "differs from reasoning_content")
    for name in () if message.role == "assistant" else OF_THE_ASSISTANT:
        if getattr(message, name):
            raise BadField(f"{path}.{name}", "belongs only in a message of the assistant")
    is_silent = message.role == "assistant" and message.content is None
    calls = enumerate(message.tool_calls or ())
    return {
        "role": message.role,
        "content": "" if is_silent else _text(f"{path}.content", message.content),
        "refusal": message.refusal,
        "name": message.name,
        "reasoning_content": reasoning,
        "tool_calls": [_call(f"{path}.tool_calls[{number}]", call) for number, call in calls],
        "tool_call_id": message.tool_call_id,
    }


def _text(path: str, content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadField(path, "must be a string or a list of text parts")
    return "".join(_part(f"{path}[{number}]", part) for number, part in enumerate(content))


def _part(path: str, part: object) -> str:
    kind = part.get("type", "text") if isinstance(part, dict) else "text"
    if kind not in ("text", "refusal"):
        raise Unsupported(path, f"parts of type {kind!r:.40}")
    if not isinstance(part, dict) or not isinstance(text := part.get(kind), str):
        raise BadField(path, f'must be {{"type": "{kind}", "{kind}": a string}}')
    return text


def _call(path: str, call: ToolCall) -> Json:
    arguments = {} if call.function.arguments in (None, "") else call.function.arguments
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise BadField(f"{path}.function.arguments", "must be the JSON of an object")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}


class ChatWriter(ChoicesWriter):
    def begin(self) -> Iterator[str]:
        """Opens each of several streamed choices with an empty chunk.

        OpenAI's SDK needs them to begin in order, and counts a later one's first log-probs twice.
        """
        if self.streams and len(self._choices) > 1:
            for index in range(len(self._choices)):
                yield from self._chunk(index)


class ChatChoice:
    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        self.logprobs = partial(chat_logprobs, model.tokenizer) if body.logprobs else None
        self._streams, self._is_parallel = bool(body.stream), body.parallel_tool_calls is not False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []
        self._call_count = 0
        self._has_begun = False

    def add(self, events: list[ReplyEvent]) -> None:
        for event in events:
            if isinstance(event, Call):
                self._add_call(event)
            else:
                texts = self._reasoning if isinstance(event, Reasoning) else self._content
                texts.append(event.text)

    def take(self, finish_reason: str | None) -> Json:
        message: Json = {}
        if not self._has_begun:
            message = {"role": "assistant", "content": None if self._calls else ""}
        if self._content:
            message["content"] = "".join(self._content)
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message["tool_calls"] = self._calls
        self._content, self._reasoning, self._calls, self._has_begun = [], [], [], True
        if self._call_count and finish_reason == "stop":
            finish_reason = "tool_calls"
        return {"delta" if self._streams else "message": message, "finish_reason": finish_reason}

    def _add_call(self, call: Call) -> None:
        if self._is_parallel or not self._call_count:
            place = {"index": self._call_count} if self._streams else {}
            name = f"call_{secrets.token_hex(12)}"
            self._calls.append({**place, "id": name, "type": "function", "function": vars(call)})
            self._call_count += 1
