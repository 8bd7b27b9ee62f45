"""The body of POST /v1/responses."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PrivateAttr

from ....engine import Sampling
from ....engine.text.chats import Chat
from ....engine.text.constraints import Constraint
from ...errors import ApiError, BadField, Unsupported
from ...jobs import Heavier, Job, ServedModel
from ...protocol.chats import Conversation, Effort, function_tool
from ...protocol.fields import MAX_ITEMS, Limited, Objects, Positive
from ...protocol.forms import constraints_in, of_format
from ...protocol.refused import BEYOND_CHATS, Refusals, each, refuse
from ...settings import MAX_BODY_BYTES
from ...wire import Body, Json, from_json, to_utf8
from .items import messages_of
from .reply import ResponseWriter
from .store import Store

LOGPROBS = "message.output_text.logprobs"

REFUSED: Refusals = {
    **BEYOND_CHATS,
    **each("this name of a field; use max_output_tokens", max_tokens=()),
    **each("this name of a field; use input", messages=[]),
    **each("this name of a field; use instructions", system=("", [])),
    **each("responses in the background", background=False, background_options={}),
    **each("stored conversations; use previous_response_id", conversation=()),
    **each("stored prompts", prompt=()),
    **each("cutting a prompt short", truncation="disabled", context_management=[]),
    **each("output other than text", image={}),
}
IN_FUNCTIONS: Refusals = {
    **each("loading a tool later", defer_loading=False),
    **each("calls other than direct ones", allowed_callers=["direct"], **{"async": False}),
}


class Function(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ReasoningOptions(Body):
    effort: Effort | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class TextOptions(Body):
    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(Conversation):
    PATHS: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "reasoning_effort": "reasoning.effort",
    }

    input: Any = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Positive | None = None
    tools: Objects | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: Annotated[list[str], Limited] | None = None
    metadata: Annotated[dict[str, Any], Field(max_length=16)] | None = None

    _earlier: list[Json] = PrivateAttr(default_factory=list)  # of `previous_response_id`

    def follow(self, earlier: bytes) -> None:
        self._earlier = from_json(b"[%s]" % earlier)

    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [*self._earlier, {"role": "user", "content": self.input}]
        given = [] if self.input is None else self.input
        if not isinstance(given, list) or len(self._earlier) + len(given) > MAX_ITEMS:
            raise BadField("input", f"must be a string, or at most {MAX_ITEMS} items in all")
        for number, item in enumerate(given):
            if not isinstance(item, dict):
                raise BadField(f"input[{number}]", "must be an object")
        return self._earlier + given

    def functions(self) -> Iterator[tuple[str, Function]]:
        """Skips the other types of tool, which agents offer in case the server has them."""
        for number, tool in enumerate(self.tools or ()):
            if not isinstance(tool.get("type"), str):
                raise BadField(f"tools[{number}].type", "must be a string")
            if tool["type"] == "function":
                refuse(tool, IN_FUNCTIONS, f"tools[{number}].")
                yield f"tools[{number}]", Function.at(f"tools[{number}]", tool)

    def chat(self, model: ServedModel) -> Chat:
        refuse(self.model_extra, REFUSED)
        if LOGPROBS in (self.include or ()):
            raise Unsupported("include", "log-probs here; use /v1/chat/completions")
        functions = [] if self.tool_choice == "none" else list(self.functions())
        constraints = constraints_in({**(self.model_extra or {}), "tool_choice": self.tool_choice})
        constraints += of_format("text.format", self.text and self.text.format)
        constraints += (
            Constraint(f"{at}.strict", "strict", f.name) for at, f in functions if f.strict
        )
        numbered = enumerate(self.items(), -len(self._earlier))
        return Chat(
            messages=messages_of(self.instructions, ((f"input[{n}]", i) for n, i in numbered)),
            tools=[function_tool(f.name, f.description, f.parameters) for _, f in functions],
            tool_paths=[at for at, _ in functions],
            is_parallel=self.parallel_tool_calls is not False,
            constraints=constraints,
            variables=self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )

    def echo(self, sampling: Sampling) -> Json:
        """Gives the fields that a response repeats. Its tools are those that were not skipped."""
        own = set(Function.model_fields)
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store is not False,
            "max_output_tokens": self.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": [
                {"type": "function", **f.model_dump(include=own)} for _, f in self.functions()
            ],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": self.reasoning and self.reasoning.effort, "summary": None},
            "text": {"format": (self.text and self.text.format) or {"type": "text"}},
            "truncation": "disabled",
            "metadata": self.metadata or {},
        }


def read_response(model: ServedModel, store: Store, content: bytes) -> Job | Heavier:
    body = ResponsesBody.parse(content)
    if body.previous_response_id is None:
        return _job(model, store, body)
    if (size := len(content) + len(store.get(body.previous_response_id))) > MAX_BODY_BYTES:
        problem = f"the body and the responses before it are over {MAX_BODY_BYTES} bytes"
        raise ApiError(413, problem, code="body_too_large", field="previous_response_id")
    return Heavier(size, partial(_continued, model, store, content))


def _continued(model: ServedModel, store: Store, content: bytes) -> Job:
    """Reads the body anew, so that a request holds nothing else while it waits for a thread."""
    body = ResponsesBody.parse(content)
    assert body.previous_response_id is not None
    body.follow(store.get(body.previous_response_id))
    return _job(model, store, body)


def _job(model: ServedModel, store: Store, body: ResponsesBody) -> Job:
    for key, value in (body.metadata or {}).items():
        if not isinstance(value, str):
            raise BadField(f"metadata.{key:.40}", "must be a string")

    def new_writer(prompt: list[int], sampling: Sampling) -> ResponseWriter:
        history = None if body.store is False else to_utf8(body.items())[1:-1]
        return ResponseWriter(model, bool(body.stream), body.echo(sampling), store, history)

    return body.job(model, new_writer, body.max_output_tokens)
