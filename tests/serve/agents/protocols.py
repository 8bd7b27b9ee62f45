"""One conversation in each protocol's words, and an engine with a real template."""

import json

from rooftop import Engine

from ...engine.executors import Ledger
from ...engine.text.templates import tokenizer_of
from ..servers import CHAT

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Today's"}
CHAT_TOOL = {"type": "function", "function": WEATHER | {"parameters": SCHEMA}}
RESPONSES_TOOL = {"type": "function", **WEATHER, "parameters": SCHEMA}
MESSAGES_TOOL = WEATHER | {"input_schema": SCHEMA}
TOOL_OF = {RESPONSES: RESPONSES_TOOL, MESSAGES: MESSAGES_TOOL, COUNT: MESSAGES_TOOL}


def qwen_engine(template="qwen3", context=4096):
    ledger = Ledger(context=context, kv_tokens=8192, vocabulary=400)
    ledger.chunk = 2048
    return Engine(ledger, tokenizer_of(template))


def asking(path, text="hello", max_tokens=400, **fields):
    if path == RESPONSES:
        return {"model": "test", "input": text, "max_output_tokens": max_tokens, **fields}
    messages = [{"role": "user", "content": text}]
    return {"model": "test", "messages": messages, "max_tokens": max_tokens, **fields}


def offering(path, **fields):
    return asking(path, tools=[TOOL_OF.get(path, CHAT_TOOL)], **fields)


def prompts_of(server, monkeypatch):
    """Gives a list that gains the text of each prompt which reaches the engine."""
    seen, submit = [], server.engine.submit

    def recording(prompts, *rest, **options):
        seen.append(server.engine.tokenizer.decode(prompts[0], special_tokens=True))
        return submit(prompts, *rest, **options)

    monkeypatch.setattr(server.engine, "submit", recording)
    return seen


def typed_events(text):
    *frames, rest = text.split("\n\n")
    assert rest == ""
    events = []
    for name, data in (frame.split("\n") for frame in frames):
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def chat_of_two_calls(*calls):
    """Gives the chat route's body for the turn after `THOUGHT_AND_CALLS`."""
    made = [{"id": n, "function": {"name": n, "arguments": arguments}} for n, arguments in calls]
    answer = {"content": "I will look.", "reasoning_content": "Two cities.", "tool_calls": made}
    body = offering(CHAT)
    body["messages"] = [
        {"role": "system", "content": "Be brief."},
        *body["messages"],
        {"role": "assistant", **answer},
        *({"role": "tool", "content": text} for text in ("rain", "sun")),
    ]
    return body
