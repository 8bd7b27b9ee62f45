"""OpenAI's messages and tools in the form that chat templates expect."""

import json

from ..engine.text.tokenizer import Tokenizer
from .bodies import ChatBody, Message, ToolCall
from .errors import bad_field, unsupported
from .wire import Json


def chat_of(body: ChatBody, tokenizer: Tokenizer) -> tuple[list[Json], list[Json] | None, Json]:
    variables = body.chat_template_kwargs or {}
    if variables and (reserved := variables.keys() & tokenizer.reserved_variables()):
        raise bad_field("chat_template_kwargs", f"{min(reserved)} is not a template's variable")
    tools = body.tools if body.offers_tools else None
    for number, tool in enumerate(tools or ()):
        _check_tool(f"tools[{number}]", tool)
    messages = [_message(f"messages[{number}]", m) for number, m in enumerate(body.messages)]
    return messages, tools, variables


def _check_tool(path: str, tool: Json) -> None:
    if tool.get("type") != "function":
        raise unsupported(f"{path}.type", 'tools other than "function"')
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise bad_field(f"{path}.function", "must be an object with a name")
    if function.get("strict"):
        raise unsupported(f"{path}.function.strict", "holding arguments to a schema")


def _message(path: str, message: Message) -> Json:
    """Templates ask whether a key is present, so none is there without a value."""
    is_silent = message.role == "assistant" and message.content is None
    plain: Json = {
        "role": "system" if message.role == "developer" else message.role,
        "content": "" if is_silent else _text(f"{path}.content", message.content),
    }
    calls = [_call(f"{path}.tool_calls[{i}]", c) for i, c in enumerate(message.tool_calls or ())]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return plain | {key: value for key, value in optional.items() if value}


def _text(path: str, content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise bad_field(path, "must be a string or a list of text parts")
    for number, part in enumerate(content):
        if isinstance(part, dict) and part.get("type", "text") != "text":
            raise unsupported(f"{path}[{number}]", f"parts of type {part['type']!r:.40}")
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise bad_field(f"{path}[{number}]", 'must be {"type": "text", "text": a string}')
    return "".join(part["text"] for part in content)


def _call(path: str, call: ToolCall) -> Json:
    arguments = call.function.arguments or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise bad_field(f"{path}.function.arguments", "must be the JSON of an object")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}
