"""The body of POST /v1/messages, and of its /count_tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ...engine import Sampling
from ...engine.text.chats import Chat
from ...engine.text.constraints import Constraint
from ..errors import BadField, Unsupported, blaming
from ..jobs import Job, ServedModel
from ..protocol.chats import Conversation, earlier_call, function_tool, turn_of
from ..protocol.fields import MAX_ITEMS, Limited, Objects, Positive, text_of, text_part
from ..protocol.forms import constraints_in, of_format
from ..protocol.refused import BEYOND_CHATS, Refusals, each, refuse
from ..wire import Body, Json, to_json
from .reply import MessageWriter

GAP = "\n\n"  # between the blocks of a text that the model did not write
DEFAULT_EFFORT = "high"

REFUSED: Refusals = {
    **BEYOND_CHATS,
    **each("containers", container=()),
    **each("MCP servers", mcp_servers=[]),
    **each("this name of a field; use output_config", output_format=()),
    **each("this name of a field; use system", instructions=""),
}
IN_TOOLS: Refusals = {
    **each("loading a tool later", defer_loading=False),
    **each("calls from code", allowed_callers=["direct"]),
    **each("examples; put them in the description", input_examples=[]),
}


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Any


class Thought(Body):
    thinking: str


class ToolUse(Body):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Body):
    tool_use_id: str
    content: Any = None
    is_error: bool | None = None


class Tool(Body):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class ToolChoice(Body):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Positive | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: dict[str, Any] | None = None


class CountedBody(Conversation):
    PATHS: ClassVar[Mapping[str, str]] = {"reasoning_effort": "thinking"}

    messages: Annotated[list[Message], Limited, Field(min_length=1)]
    system: Any = None
    tools: Objects | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    def chat(self, model: ServedModel) -> Chat:
        refuse(self.model_extra, REFUSED)
        if self.messages[-1].role == "assistant":
            raise Unsupported(f"messages[{len(self.messages) - 1}]", "continuing an answer")
        choice, config = self.tool_choice or ToolChoice(type="auto"), self.output_config
        constraints, tools = constraints_in(self.model_extra), []
        constraints += of_format("output_config.format", config and config.format)
        if choice.type == "tool" and choice.name is None:
            raise BadField("tool_choice.name", "is required")
        if choice.type in ("any", "tool"):
            name = choice.name if choice.type == "tool" else None
            constraints.append(Constraint("tool_choice", "forced", name))
        for number, given in enumerate(() if choice.type == "none" else self.tools or ()):
            tool = _tool(path := f"tools[{number}]", given)
            tools.append(function_tool(tool.name, tool.description, tool.input_schema))
            if tool.strict:
                constraints.append(Constraint(f"{path}.strict", "strict", tool.name))
        return Chat(
            messages=self._messages(),
            tools=tools,
            is_parallel=not choice.disable_parallel_tool_use,
            constraints=constraints,
            variables=self.chat_template_kwargs or {},
            reasoning_effort=self._effort(model.chats.can_think),
        )

    def _messages(self) -> list[Json]:
        """Neighbours of one role are a single turn, as Anthropic takes them."""
        rule = "" if self.system is None else text_of("system", self.system, gap=GAP)
        turns = [[{"role": "system", "content": rule}]] if rule else []
        room = MAX_ITEMS
        for number, message in enumerate(self.messages):
            for part in _parts(f"messages[{number}].content", message):
                if turns and turns[-1][0]["role"] == part["role"] != "tool":
                    turns[-1].append(part)
                elif (room := room - 1) < 0:
                    raise BadField("messages", f"may hold {MAX_ITEMS} turns and results at most")
                else:
                    turns.append([part])
        return [turn_of(parts, GAP) for parts in turns]

    def _effort(self, can_think: bool) -> str | None:
        mode = self.thinking.type if self.thinking else None
        level = self.output_config.effort if self.output_config else None
        if mode == "disabled":
            return "none"
        if can_think or mode == "enabled":
            return level or (mode and "any")
        if level not in (None, DEFAULT_EFFORT):
            raise Unsupported("output_config.effort", "thinking with this model's template")
        return None


class MessagesBody(CountedBody):
    max_tokens: Positive
    stop_sequences: Annotated[list[str], Limited] | None = None

    def chat(self, model: ServedModel) -> Chat:
        chat, thinking = super().chat(model), self.thinking
        budget = thinking.budget_tokens if thinking and thinking.type == "enabled" else None
        if budget is None or budget >= min(self.max_tokens, model.engine.max_context):
            return chat
        bound = Constraint("thinking.budget_tokens", "budget", budget)
        return replace(chat, constraints=[*chat.constraints, bound])


def read_message(model: ServedModel, content: bytes) -> Job:
    body = MessagesBody.parse(content)
    with blaming("stop_sequences"):
        stop = Sampling(stop=body.stop_sequences or ()).stop
    shows_thinking = not (body.thinking and body.thinking.display == "omitted")
    new_writer = partial(MessageWriter, model, bool(body.stream), body.max_tokens, shows_thinking)
    return body.job(model, new_writer, body.max_tokens, stop=stop)


def count_tokens(model: ServedModel, limit: int, content: bytes) -> str:
    return to_json({"input_tokens": len(CountedBody.parse(content).prompt(model, limit).ids)})


def _tool(path: str, given: Json) -> Tool:
    if given.get("type") not in (None, "custom"):
        raise Unsupported(f"{path}.type", "Anthropic's own tools; give an input_schema")
    refuse(given, IN_TOOLS, f"{path}.")
    return Tool.at(path, given)


def _parts(path: str, message: Message) -> Iterator[Json]:
    """Makes a message of each block."""
    role, content = message.role, message.content
    if isinstance(content, str) or content == []:
        yield {"role": role, "content": content or ""}
        return
    if not isinstance(content, list) or len(content) > MAX_ITEMS:
        raise BadField(path, f"must be a string or a list of at most {MAX_ITEMS} blocks")
    for number, block in enumerate(content):
        at = f"{path}[{number}]"
        match role, block.get("type") if isinstance(block, dict) else None:
            case "assistant", "thinking":
                yield {"role": role, "reasoning_content": Thought.at(at, block).thinking}
            case "assistant", "tool_use":
                use = ToolUse.at(at, block)
                yield {"role": role, "call": earlier_call(use.id, use.name, use.input)}
            case "user", "tool_result":
                result = ToolResult.at(at, block)
                given = "" if result.content is None else result.content
                text = "Error: " * bool(result.is_error) + text_of(f"{at}.content", given, gap=GAP)
                yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
            case _:
                yield {"role": role, "content": text_part(at, block)}
