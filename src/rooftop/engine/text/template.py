"""What a chat template does with a request, learnt by rendering and never from its source."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .controls import secret_digits
from .messages import Message

Tools = Sequence[Mapping[str, Any]] | None
Render = Callable[[list[Message], Tools], str]

_QUESTION: Message = {"role": "user", "content": "Why?"}
_FUNCTION = {"name": "look", "arguments": {"at": "it"}}
_CALL = {"id": "123456789", "type": "function", "function": _FUNCTION}
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "What."}}}
TRIAL_TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "description": "Looks.", "parameters": _PARAMETERS},
    }
]
# A chat for each role, which needs only the roles before it.
TRIALS: dict[str, list[Message]] = {
    "user": [_QUESTION],
    "assistant": [_QUESTION, {"role": "assistant", "content": "So."}, _QUESTION],
    "system": [{"role": "system", "content": "Answer."}, _QUESTION],
    "tool": [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "Seen.", "tool_call_id": _CALL["id"], "name": "look"},
    ],
}


class Habits:
    """This is the form in which one template wants its messages, and what it writes around them."""

    def __init__(self, render: Render, tools: Tools) -> None:
        self.markup = ""
        self._wants_parts: set[str] = set()  # the roles whose content must be a list
        self._wants_calls_alone = False

        def shows(text: str, chat: list[Message]) -> bool:
            with contextlib.suppress(ValueError):
                self.markup += (prompt := render(self.fitted(chat), tools))
                return text in prompt
            return False

        for role, chat in TRIALS.items():
            text = next(message["content"] for message in chat if message["role"] == role)
            if not shows(text, chat):
                self._wants_parts.add(role)
                if not shows(text, chat):
                    self._wants_parts.remove(role)
        question, call, result = TRIALS["tool"]
        self._wants_calls_alone = not shows(
            "Wait.", [question, call | {"content": "Wait."}, result]
        )

    def fitted(self, messages: list[Message]) -> list[Message]:
        if self._wants_calls_alone:
            messages = [each for message in messages for each in _text_then_calls(message)]
        return [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if message["role"] in self._wants_parts
            else message
            for message in messages
        ]


def _text_then_calls(message: Message) -> list[Message]:
    """Llama 3's template, for one, shows either a message's text or its calls."""
    if "tool_calls" not in message or not message["content"].strip():
        return [message]
    return [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]


def check_shown(render: Render, messages: list[Message], tools: Tools) -> None:
    """Renders the request with a tag on each thing that it holds, and refuses if one is lost."""
    tags = _Tags()
    tagged_tools = tools and [tags.on_tool(number, tool) for number, tool in enumerate(tools)]
    tagged = [tags.on_message(number, message) for number, message in enumerate(messages)]
    if lost := tags.first_lost(render(tagged, tagged_tools)):
        raise ValueError(f"the model's chat template would leave {lost} out of the prompt")


class _Tags:
    def __init__(self) -> None:
        self._secret = secret_digits()
        self._wanted: list[tuple[str, int]] = []  # what each tag is on, and how often it must show

    def on_tool(self, number: int, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        function = tool.get("function", tool)
        tag = self._new(f"tool {number} of the tools")
        tagged = {**function, "name": function["name"] + tag}
        return tagged if function is tool else {**tool, "function": tagged}

    def on_message(self, number: int, message: Message) -> Message:
        role, tagged = message["role"], dict(message)
        which = f"message {number} (role {role!r:.40})"
        if message["content"].strip():
            # Templates cut the old thinking off the start of an answer on purpose.
            tag = self._new(f"the text of {which}", times=1 if role == "assistant" else 2)
            tagged["content"] = tag + message["content"] + tag
        if "name" in message and role != "tool":  # a result's name only repeats that of its call
            tagged["name"] = f"{message['name']}{self._new(f'the name of {which}')}"
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [
                self._on_call(f"call {i} of {which}", call) for i, call in enumerate(calls)
            ]
        return tagged

    def first_lost(self, prompt: str) -> str | None:
        shown = Counter(map(int, re.findall(self._secret + r"(\d{8})", prompt)))
        return next(
            (what for n, (what, times) in enumerate(self._wanted) if shown[n] < times), None
        )

    def _on_call(self, which: str, call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = call["function"]
        name = function["name"] + self._new(which)
        arguments = {
            key: value + self._new(f"an argument of {which}") if isinstance(value, str) else value
            for key, value in function["arguments"].items()
        }
        return {**call, "function": {**function, "name": name, "arguments": arguments}}

    def _new(self, what: str, times: int = 1) -> str:
        self._wanted.append((what, times))
        return f"{self._secret}{len(self._wanted) - 1:08}"
