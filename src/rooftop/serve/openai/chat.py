"""POST /v1/chat/completions."""

import secrets
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from ...engine import Sampling
from ...engine.text.chats import Chat
from ...engine.text.constraints import Constraint
from ...engine.text.replies import Arguments, Call, CallEnd, Reasoning, ReplyEvent
from ..errors import BadField, Unsupported
from ..jobs import Job, ServedModel
from ..protocol.chats import Conversation, Effort, arguments_of, earlier_call
from ..protocol.fields import Limited, Objects, Positive, text_of
from ..protocol.forms import constraints_in
from ..protocol.refused import IN_CHATS, IN_FUNCTIONS, IN_MESSAGES, refuse
from ..settings import DEFAULT_LOGPROB_TOKENS
from ..wire import Body, Json
from .common import ChoicesWriter, Generating, TopCount, reply_head
from .logprobs import chat_logprobs

OF_THE_ASSISTANT = ("refusal", "reasoning", "reasoning_content", "tool_calls")
TEXT_PARTS = ("text", "refusal")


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


class ChatBody(Generating, Conversation):
    messages: Annotated[list[Message], Limited, Field(min_length=1)]
    max_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    # Plain dicts, since a template prints them with their keys in the order they came.
    tools: Objects | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None

    def chat(self, model: ServedModel) -> Chat:
        extra = self.model_extra or {}
        refuse(extra, IN_CHATS)
        constraints = constraints_in(extra)
        tools = [] if extra.get("tool_choice") == "none" else self.tools or []
        for number, tool in enumerate(tools):
            constraints += _checked_tool(f"tools[{number}]", tool)
        return Chat(
            messages=[_message(f"messages[{number}]", m) for number, m in enumerate(self.messages)],
            tools=tools,
            is_parallel=self.parallel_tool_calls is not False,
            constraints=constraints,
            variables=self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt is not False,
            add_special_tokens=bool(self.add_special_tokens),
        )


def read_chat(model: ServedModel, content: bytes) -> Job:
    body = ChatBody.parse(content)
    if body.top_logprobs and not body.logprobs:
        raise BadField("top_logprobs", "needs logprobs to be true")
    max_tokens, n = body.max_completion_tokens or body.max_tokens, body.n or 1
    if body.logprobs:  # a reply holds room for all that it could have, which a context would drain
        max_tokens = max_tokens or model.default_max_tokens or DEFAULT_LOGPROB_TOKENS

    def new_writer(prompt: list[int], sampling: Sampling) -> ChatWriter:
        head = reply_head(model, "chatcmpl", "chat.completion" + ".chunk" * bool(body.stream))
        opening = {"prompt_token_ids": prompt} if body.return_token_ids else None
        return ChatWriter(body, head, [ChatChoice(model, body) for _ in range(n)], opening)

    scores = {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
    return body.job(model, new_writer, max_tokens, n, **scores)


def _checked_tool(path: str, tool: Json) -> Iterator[Constraint]:
    """Yields the constraint that the tool asks for, if any."""
    if tool.get("type") != "function":
        raise Unsupported(f"{path}.type", 'tools other than "function"')
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadField(f"{path}.function", "must be an object with a name")
    for at, fields in ((path, tool), (f"{path}.function", function)):
        refuse(fields, IN_FUNCTIONS, f"{at}.")
        if fields.get("strict"):
            yield Constraint(f"{at}.strict", "strict", function["name"])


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
        "content": "" if is_silent else text_of(f"{path}.content", message.content, TEXT_PARTS),
        "refusal": message.refusal,
        "name": message.name,
        "reasoning_content": reasoning,
        "tool_calls": [_call(f"{path}.tool_calls[{number}]", call) for number, call in calls],
        "tool_call_id": message.tool_call_id,
    }


def _call(path: str, call: ToolCall) -> Json:
    arguments = arguments_of(f"{path}.function.arguments", call.function.arguments)
    return earlier_call(call.id, call.function.name, arguments)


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
        self._streams = bool(body.stream)
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []
        self._ended: list[bool] = []  # whether each call was whole
        self._has_begun = False

    def add(self, events: list[ReplyEvent]) -> None:
        for event in events:
            if isinstance(event, Call):
                place = {"index": len(self._ended)} if self._streams else {}
                call = {**place, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
                self._calls.append(call | {"function": {"name": event.name, "arguments": ""}})
            elif isinstance(event, Arguments):
                if not self._calls:  # the call began in an earlier chunk
                    self._calls.append({"index": len(self._ended), "function": {"arguments": ""}})
                self._calls[-1]["function"]["arguments"] += event.text
            elif isinstance(event, CallEnd):
                self._ended.append(event.is_whole)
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
        if self._ended and all(self._ended) and finish_reason == "stop":
            finish_reason = "tool_calls"
        return {"delta" if self._streams else "message": message, "finish_reason": finish_reason}
