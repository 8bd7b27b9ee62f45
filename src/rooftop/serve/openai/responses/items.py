"""Turns the items of a conversation into chat messages."""

import itertools
from collections.abc import Iterable
from typing import Any, Literal

from ...errors import Unsupported
from ...protocol.chats import arguments_of, earlier_call, turn_of
from ...protocol.fields import text_of
from ...wire import Body, Json

TEXT_PARTS = ("input_text", "output_text", "text", "refusal")


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class Thought(Body):
    content: Any = None
    summary: Any = None


class FunctionCall(Body):
    call_id: str
    name: str
    arguments: str


class FunctionOutput(Body):
    call_id: str | None = None
    name: str | None = None
    output: Any


def messages_of(instructions: str | None, items: Iterable[tuple[str, Json]]) -> list[Json]:
    """Joins the items of each answer, and the rules at the start. Items come with their paths."""
    turns: list[list[Json]] = (
        [[{"role": "system", "content": instructions}]] if instructions else []
    )
    keys: set[str] = set()  # of the last turn's parts
    for part in itertools.starmap(_message, items):
        is_new_answer = "content" in keys and "call" not in keys and "call" not in part
        joins = {"system": len(turns) == 1, "assistant": not is_new_answer}.get(part["role"])
        if not (joins and turns and turns[-1][0]["role"] == part["role"]):
            turns.append([])
            keys.clear()
        turns[-1].append(part)
        keys.update(part)
    return [turn_of(parts, "\n\n") for parts in turns]


def _message(path: str, item: Json) -> Json:
    match kind := item.get("type") or "message":
        case "message":
            message = Message.at(path, item)
            text = text_of(f"{path}.content", message.content, TEXT_PARTS)
            role = "system" if message.role == "developer" else message.role
            return {"role": role, "content": text}
        case "reasoning":
            thought = Thought.at(path, item)
            text = text_of(f"{path}.content", thought.content or "", ("reasoning_text",))
            summary = text_of(f"{path}.summary", thought.summary or "", ("summary_text",), "\n\n")
            return {"role": "assistant", "reasoning_content": text or summary}
        case "function_call":
            call = FunctionCall.at(path, item)
            arguments = arguments_of(f"{path}.arguments", call.arguments)
            return {"role": "assistant", "call": earlier_call(call.call_id, call.name, arguments)}
        case "function_call_output":
            output = FunctionOutput.at(path, item)
            text = text_of(f"{path}.output", output.output, TEXT_PARTS)
            named = {"tool_call_id": output.call_id, "name": output.name}
            return {"role": "tool", "content": text, **named}
    raise Unsupported(f"{path}.type", f"items of type {kind!r:.40}")
