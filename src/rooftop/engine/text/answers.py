"""What the engine's own methods need for tools and thinking: a call's options, and its answers."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from .chats import Chat, ChatPrompt
from .constraints import Constraint, forced
from .detokenizer import TextStream
from .grammars import may_start_blank
from .messages import clean_tools
from .replies import Arguments, Call, Reasoning, Text


class ChatOptions(TypedDict, total=False):
    """These are as in a request to the server's chat route."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None


class Parts(TypedDict):
    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]


def chat_of(options: ChatOptions) -> Chat:
    """Checks the options, and gives a chat that only lacks its messages."""
    tools, choice = options.get("tools"), options.get("tool_choice")
    variables = options.get("chat_template_kwargs")
    if not isinstance(tools, list | tuple | None):
        raise TypeError(f"tools must be a list, not {tools!r:.40}")
    if not isinstance(variables, Mapping | None):
        raise TypeError(f"chat_template_kwargs must be a dict, not {variables!r:.40}")
    constraints = forced(choice)
    offered = [] if choice == "none" else clean_tools(tools) or []
    for number, tool in enumerate(offered):
        if tool.get("strict") or tool.get("function", tool).get("strict"):
            name = tool.get("function", tool)["name"]
            constraints.append(Constraint(f"tools[{number}].strict", "strict", name))
    return Chat(
        messages=(),
        tools=offered,
        constraints=constraints,
        variables=variables or {},
        has_raw_answers=True,
    )


class Splitter:
    """Splits one answer. `marked` decodes it a second time, if its own text hides markers."""

    def __init__(
        self, prompt: ChatPrompt, more: Sequence[Constraint], marked: TextStream | None
    ) -> None:
        keeps_blanks = may_start_blank([*prompt.grammar.constraints, *more])
        self._parser, self._marked = prompt.new_parser(keeps_blanks=keeps_blanks), marked
        self._prompt_tokens, self._calls = len(prompt.ids), 0

    def split(self, tokens: list[int], text: str, is_last: bool) -> Parts:
        if self._marked is not None:
            text = self._marked.extend(tokens)[0] + (self._marked.flush() if is_last else "")
        parts = Parts(content="", reasoning="", tool_calls=[])
        for event in self._parser.feed(text, is_last):
            match event:
                case Text(said):
                    parts["content"] += said
                case Reasoning(thought):
                    parts["reasoning"] += thought
                case Call(name):
                    # The id is unique in its conversation, and equal answers stay equal.
                    id, self._calls = f"call_{self._prompt_tokens}_{self._calls}", self._calls + 1
                    call = {"id": id, "type": "function", "function": {"name": name}}
                    parts["tool_calls"].append(call)
                case Arguments(whole):
                    parts["tool_calls"][-1]["function"]["arguments"] = json.loads(whole)
        return parts
