"""POST /v1/messages, held to the types of Anthropic's SDK."""

import json
import re

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent, message_create_params
from pydantic import TypeAdapter

from ...engine.text.test_replies import NICE, THOUGHT_AND_CALLS, TROMSO, tagged
from ..servers import CHAT, served
from .protocols import (
    COUNT,
    MESSAGES,
    MESSAGES_TOOL,
    asking,
    chat_of_two_calls,
    offering,
    qwen_engine,
    typed_events,
)
from .sdk import anthropic_client

EVENT = TypeAdapter(RawMessageStreamEvent)
ORDER = "message_start (content_block_start (content_block_delta )*content_block_stop )+"
# These say nothing about the answer.
IGNORED = {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"}
IGNORED |= {"user_profile_id", "workspace_id"}


def said(message):
    return [
        (b.name, json.dumps(b.input, ensure_ascii=False))
        if b.type == "tool_use"
        else getattr(b, b.type)
        for b in message.content
    ]


def whole(server, body):
    return Message.model_validate(server.post(MESSAGES, **body), strict=True)


def streamed(server, body):
    text = server.http.post(MESSAGES, json=body | {"stream": True}).text
    kinds = " ".join(EVENT.validate_python(event).type for event in typed_events(text))
    assert re.fullmatch(f"{ORDER}message_delta message_stop", kinds)
    with anthropic_client(server.url) as client, client.messages.stream(**body) as stream:
        return stream.get_final_message()


def cause_of(response):
    assert response.status_code == 400, response.text
    error = ErrorResponse.model_validate(response.json()).error
    assert error.type == "invalid_request_error"
    return error.message


@pytest.mark.parametrize("ask", [whole, streamed])
def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(server, prompts, ask):
    server.says(THOUGHT_AND_CALLS)
    rule = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    first = ask(server, body := offering(MESSAGES, system=rule))
    assert said(first) == ["Two cities.", "I will look.", TROMSO, NICE]
    assert (first.stop_reason, first.content[0].signature != "") == ("tool_use", True)
    assert first.usage.output_tokens == len(server.executor.script)
    assert first.content[2].id != first.content[3].id
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert said(ask(server, body | {"tool_choice": single}))[2:] == [TROMSO]
    assert ask(server, body | {"tool_choice": {"type": "none"}}).stop_reason == "end_turn"

    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": content}
        for use, content in zip(
            first.content[2:], ("rain", [{"type": "text", "text": "sun"}]), strict=True
        )
    ]
    answer = {"role": "assistant", "content": [block.to_dict() for block in first.content]}
    body["messages"] += answer, {"role": "user", "content": results}
    server.says("Yes.")
    usage = ask(server, body).usage
    total = server.post(CHAT, **chat_of_two_calls(TROMSO, NICE))["usage"]["prompt_tokens"]
    assert prompts[-2] == prompts[-1]
    assert usage.input_tokens == total - usage.cache_read_input_tokens < total
    del body["max_tokens"]
    with anthropic_client(server.url) as client:
        assert client.messages.count_tokens(**body).input_tokens == total


@pytest.mark.parametrize("ask", [whole, streamed])
def test_why_a_message_stopped(server, ask):
    def stop(**fields):
        message = ask(server, asking(MESSAGES, **fields))
        return *said(message), message.stop_reason, message.stop_sequence

    server.says("the fox ☕! Go")
    assert stop(stop_sequences=["never", "s>"]) == ("the fox ☕! Go", "end_turn", None)
    assert stop(stop_sequences=["Go", "x ☕!"]) == ("the fo", "stop_sequence", "x ☕!")
    assert stop(max_tokens=1) == ("the", "max_tokens", None)
    server.says("q" * 400)
    assert stop(text="q" * 4000)[1] == "model_context_window_exceeded"


def test_a_streamed_call_that_breaks_off_is_no_reason_to_use_a_tool(server):
    server.says(tagged(TROMSO) + (rest := tagged(NICE).replace('"Nice"', "Nice")))
    assert said(whole(server, offering(MESSAGES))) == [TROMSO, rest]
    message = streamed(server, offering(MESSAGES))
    assert (said(message), message.stop_reason) == ([TROMSO, ("weather", "{}"), rest], "end_turn")


def test_neighbours_are_one_turn_and_a_failed_result_says_so(server, prompts):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    failure = {"type": "tool_result", "tool_use_id": "a", "content": "D", "is_error": True}
    contents = "A", "B", [use], [failure, {"type": "text", "text": "E"}]
    roles = "user", "user", "assistant", "user"
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
    whole(server, offering(MESSAGES, messages=messages))
    assert re.search(r"user\nA\n\nB<.*response>\nError: D\n.*user\nE<", prompts[0], re.DOTALL)


def test_thinking_sets_the_switch_and_may_be_left_out(server, prompts):
    for thinking in ({"type": "disabled"}, {"type": "enabled", "budget_tokens": 1024}):
        whole(server, asking(MESSAGES, thinking=thinking, output_config={"effort": "low"}))
    assert [prompt.endswith("</think>\n\n") for prompt in prompts] == [True, False]
    server.says("<think>Hm.</think>Yes.")
    hidden = asking(MESSAGES, thinking={"type": "adaptive", "display": "omitted"})
    assert said(whole(server, hidden)) == said(streamed(server, hidden)) == ["", "Yes."]


def test_a_model_that_cannot_think_is_refused_only_if_it_must():
    with served(qwen_engine("qwen2_5")) as server:
        server.post(COUNT, **asking(COUNT, thinking={"type": "adaptive"}))
        server.post(COUNT, **asking(COUNT, output_config={"effort": "high"}))
        for fields in ({"thinking": {"type": "enabled"}}, {"output_config": {"effort": "low"}}):
            response = server.http.post(COUNT, json=asking(COUNT, **fields))
            assert cause_of(response).startswith(*fields)


def test_a_bad_field_is_named(server):
    def user(*blocks):
        return {"messages": [{"role": "user", "content": list(blocks)}]}

    result = {"type": "tool_result", "tool_use_id": "a"}
    for fields, named in (
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "assistant", "content": "{"}]}, "messages[0]"),
        ({"messages": user(*[result] * 5000)["messages"] * 2}, "messages"),
        (user({"type": "image", "source": {}}), "messages[0].content[0]"),
        (user({"type": "thinking", "thinking": "a"}), "messages[0].content[0]"),
        (user({"type": "tool_result"}), "messages[0].content[0].tool_use_id"),
        (user(result | {"content": [{"type": "image"}]}), "messages[0].content[0].content[0]"),
        ({"system": 7}, "system"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tools": [MESSAGES_TOOL | {"defer_loading": True}]}, "tools[0].defer_loading"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"stop": "a"}, "stop"),
        ({"temperature": -1}, "temperature"),
    ):
        cause = cause_of(server.http.post(MESSAGES, json=asking(MESSAGES) | fields))
        assert re.match(rf"{re.escape(named)}[: ]", cause), cause


def test_no_field_of_the_sdk_goes_unread(server):
    fields = message_create_params.MessageCreateParamsStreaming.__annotations__
    for name in sorted(fields.keys() - IGNORED):
        response = server.http.post(MESSAGES, json=asking(MESSAGES) | {name: [[{"?": 1}]]})
        assert cause_of(response).startswith(name)


def test_the_sdk_raises_for_a_fault_in_a_stream(server):
    server.executor.before_step = lambda: 1 / 0
    with anthropic_client(server.url) as client:
        events = client.messages.create(**asking(MESSAGES), stream=True)
        with pytest.raises(anthropic.APIStatusError, match="by zero"):
            list(events)
