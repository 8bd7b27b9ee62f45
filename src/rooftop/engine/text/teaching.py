"""Tools for a template that has none: they are described in words, and calls are only text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from .messages import Message
from .replies.formats import PHI_LIST, TAGGED_JSON, CallFormat

LESSON = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result comes back between <tool_response> tags. Once you know enough, answer the user."""

_dumps = partial(json.dumps, ensure_ascii=False)


def taught(messages: list[Message], tools: Sequence[Mapping[str, Any]] | None) -> list[Message]:
    """Recasts a chat into plain turns of the system, the user and the assistant."""
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        if is_result := message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": text}
        elif calls := message.get("tool_calls"):
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = with_calls(message["content"], TAGGED_JSON, calls)
        # Some templates insist that the roles take turns.
        if follows_result and message["role"] == "user" and "name" not in message:
            turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}\n{message['content']}"}
        else:
            turns.append(message)
        follows_result = is_result
    if not tools:
        return turns
    lesson = LESSON.format(tools="\n".join(_dumps(tool.get("function", tool)) for tool in tools))
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": lesson}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{lesson}".lstrip()}, *turns[1:]]


def repeated_tool(messages: Sequence[Message]) -> str | None:
    """Names the tool of a call that has just been made twice, with the same result.

    A model that was never trained on tools would go on copying that for ever.
    """
    if [message["role"] for message in messages[-4:]] != ["assistant", "tool"] * 2:
        return None
    earlier, latest = (
        ([call["function"] for call in said.get("tool_calls", ())], result["content"])
        for said, result in (messages[-4:-2], messages[-2:])
    )
    return latest[0][0]["name"] if latest == earlier and len(latest[0]) == 1 else None


def with_calls(content: str, format: CallFormat, calls: Iterable[Message]) -> str:
    """Writes calls after an answer's text, as the model would."""
    functions = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
    if format == PHI_LIST:
        lines = [format.open + _dumps(functions) + format.close]
    else:
        lines = [f"{format.open}\n{_dumps(each)}\n{format.close}" for each in functions]
    return "\n".join([content, *lines] if content else lines)
