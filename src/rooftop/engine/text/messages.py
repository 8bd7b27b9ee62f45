"""The one place where a chat's messages are checked and put into the form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]


def clean_messages(messages: Sequence[object]) -> list[Message]:
    """Each content becomes one string. Templates test for keys, so none stays without a value."""
    if not messages:
        raise ValueError("the chat has no messages")
    return [_message(number, message) for number, message in enumerate(messages)]


def clean_tools(tools: Sequence[object] | None) -> list[Mapping[str, Any]] | None:
    """An empty list becomes None, since templates take any list as an offer of tools."""
    return [_function(f"tool {n}", tool)[0] for n, tool in enumerate(tools or ())] or None


def _message(number: int, message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"message {number} must be a dict with a role and a content")
    clean = {key: value for key, value in message.items() if value not in (None, "", [])}
    clean["role"] = "system" if message["role"] == "developer" else message["role"]
    content = message.get("content")
    if content is None and clean["role"] == "assistant":
        content = ""
    clean["content"] = _text(number, content) + _text(number, clean.pop("refusal", ""))
    if not isinstance(name := clean.get("name", ""), str):
        raise ValueError(f"the name of message {number} must be text, not {name!r:.40}")
    if "reasoning" in clean:
        clean.setdefault("reasoning_content", clean["reasoning"])
    if calls := clean.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"the tool_calls of message {number} must be a list")
        clean["tool_calls"] = [
            _call(f"call {i} of message {number}", c) for i, c in enumerate(calls)
        ]
    return clean


def _text(number: int, content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content):
        texts = [p.get("refusal" if p.get("type") == "refusal" else "text") for p in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(texts)
    raise ValueError(f"the content of message {number} must be text, not {content!r:.40}")


def _call(which: str, call: object) -> dict[str, Any]:
    call, function = _function(which, call)
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of {which} must be an object, or the JSON of one")
    rest = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return {"type": "function", **rest, "function": {**function, "arguments": arguments}}


def _function(which: str, holder: object) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Returns a tool or a call, and its function, which it may hold or be."""
    if isinstance(holder, Mapping):
        function = holder.get("function", holder)
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            return holder, function
    raise ValueError(f"{which} must have a function with a name")
