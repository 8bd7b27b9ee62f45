"""POST /v1/responses, held to the types of OpenAI's SDK."""

import itertools
import json
import threading

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent, response_create_params
from pydantic import TypeAdapter

from rooftop.serve.openai.responses import request, store

from ...engine.text.test_replies import NICE, THOUGHT_AND_CALLS, TROMSO, tagged
from ..sdk import sdk_client
from ..servers import CHAT, served
from .protocols import (
    RESPONSES,
    RESPONSES_TOOL,
    asking,
    chat_of_two_calls,
    offering,
    qwen_engine,
    typed_events,
)

EVENT = TypeAdapter(ResponseStreamEvent)
# These say nothing about the answer. The last limits only the tools that are skipped.
IGNORED = {"user", "service_tier", "safety_identifier", "storage_routing", "access_programs"}
IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
IGNORED |= {"stream_options", "max_tool_calls"}


def said(response):
    return [
        (item.name, item.arguments) if item.type == "function_call" else item.content[0].text
        for item in response.output
    ]


def whole(server, body):
    return Response.model_validate(server.post(RESPONSES, **body), strict=True)


def streamed(server, body):
    """Gives the last response, once the events before it have been seen to add up to it."""
    text = server.http.post(RESPONSES, json=body | {"stream": True}).text
    events = [EVENT.validate_python(event) for event in typed_events(text)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    (created, progress, *inner, last), expected = events, []
    assert (created.type, progress.type) == ("response.created", "response.in_progress")
    assert last.type == f"response.{last.response.status}"
    for index, (item, text) in enumerate(
        zip(last.response.output, said(last.response), strict=True)
    ):
        own = [event for event in inner if event.output_index == index]
        deltas = "".join(event.delta for event in own if event.type.endswith(".delta"))
        assert (own[-1].item, deltas) == (item, text if isinstance(text, str) else text[1])
        assert {event.item_id for event in own[1:-1]} == {own[0].item.id}
        name = "function_call_arguments" if item.type == "function_call" else item.content[0].type
        steps = [f"{name}.delta"] * bool(deltas) + [f"{name}.done"]
        if item.type != "function_call":
            steps = ["content_part.added", *steps, "content_part.done"]
        expected += "output_item.added", *steps, "output_item.done"
    kinds = itertools.groupby(event.type.removeprefix("response.") for event in inner)
    assert [kind for kind, _ in kinds] == expected
    return last.response


@pytest.mark.parametrize("ask", [whole, streamed])
def test_thinking_text_and_calls_are_items(server, ask):
    server.says(THOUGHT_AND_CALLS)
    hosted = [{"type": "web_search"}, {"type": "custom", "name": "patch"}]
    response = ask(server, asking(RESPONSES, tools=[*hosted, RESPONSES_TOOL], metadata={"a": "b"}))
    assert said(response) == ["Two cities.", "I will look.", TROMSO, NICE]
    assert [item.type for item in response.output[:2]] == ["reasoning", "message"]
    assert len({item.call_id for item in response.output[2:]}) == 2
    assert (response.status, response.metadata) == ("completed", {"a": "b"})
    assert [tool.name for tool in response.tools] == ["weather"]
    usage, thought = response.usage, "<think>\nTwo cities.\n</think>"
    assert usage.output_tokens == len(server.executor.script)
    assert usage.output_tokens_details.reasoning_tokens == len(
        server.engine.tokenizer.encode(thought, special_tokens=False)
    )
    assert said(ask(server, offering(RESPONSES, parallel_tool_calls=False)))[2:] == [TROMSO]
    assert len(ask(server, offering(RESPONSES, tool_choice="none")).output) == 2


@pytest.mark.parametrize("ask", [whole, streamed])
def test_an_answer_that_is_cut_off_or_empty(server, ask):
    response = ask(server, asking(RESPONSES, max_tokens=2))
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.output_tokens_details.reasoning_tokens == 0
    server.says("")
    assert said(ask(server, asking(RESPONSES))) == [""]


def test_a_streamed_call_that_breaks_off_is_incomplete_and_can_be_sent_back(server, prompts):
    server.says(text := tagged(NICE).partition("ce")[0])
    assert said(whole(server, offering(RESPONSES))) == [text]
    response = streamed(server, offering(RESPONSES))
    assert said(response) == [("weather", '{"city": "Ni'), text]
    assert response.output[0].status == "incomplete"
    whole(server, offering(RESPONSES, previous_response_id=response.id))
    assert json.dumps({"invalid_json": '{"city": "Ni'}) in prompts[-1]


def test_the_sdk_continues_by_items_or_by_id_with_the_prompt_of_a_chat(server, prompts):
    server.says(THOUGHT_AND_CALLS)
    ask = {"model": "test", "instructions": "Be brief.", "tools": [RESPONSES_TOOL]}
    with sdk_client(server.url) as client:
        with client.responses.stream(**ask, input="hello") as stream:
            first = stream.get_final_response()
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": output}
            for call, output in zip(
                first.output[2:], ("rain", [{"type": "input_text", "text": "sun"}]), strict=True
            )
        ]
        server.says("Yes.")
        question = {"role": "user", "content": [{"type": "input_text", "text": "hello"}]}
        items = [item.to_dict() for item in first.output]
        client.responses.create(**ask, input=[question, *items, *results])
        second = client.responses.create(**ask, input=results, previous_response_id=first.id)
        assert second.output_text == "Yes."
        assert second.usage.input_tokens_details.cached_tokens > 0
        server.post(CHAT, **chat_of_two_calls(TROMSO, NICE))
        assert prompts[1] == prompts[2] == prompts[3]

        client.responses.create(model="test", input="Why?", previous_response_id=second.id)
    assert all(text in prompts[-1] for text in ("hello", "Tromsø", "sun", "Yes.", "Why?"))
    assert "Be brief." not in prompts[-1]  # instructions hold for one response


def test_the_first_rules_are_one_message_and_two_answers_stay_two(server, prompts):
    roles = "developer", "user", "assistant", "assistant", "developer"
    items = [{"role": role, "content": text} for role, text in zip(roles, "BCDEF", strict=True)]
    server.post(RESPONSES, instructions="A", input=items)
    assert prompts[0].startswith("<|im_start|>system\nA\n\nB<|im_end|>")
    assert (prompts[0].count("system"), prompts[0].count("assistant")) == (2, 3)


def test_the_store_forgets_the_least_recently_used_and_what_is_not_to_be_stored(monkeypatch):
    monkeypatch.setattr(store, "STORE_BYTES", 2500)
    with served(qwen_engine()) as server, sdk_client(server.url) as client:

        def create(**fields):
            return client.responses.create(**asking(RESPONSES, "a" * 500, 1, **fields)).id

        used, unused = create(), create()
        unstored = create(previous_response_id=used, store=False)
        create()
        create(previous_response_id=used, store=False)
        for id in (unused, unstored, "resp_other"):
            with pytest.raises(openai.BadRequestError) as caught:
                create(previous_response_id=id)
            error = caught.value
            assert (error.code, error.param) == (
                "previous_response_not_found",
                "previous_response_id",
            )


def test_what_an_id_stands_for_counts_as_part_of_the_body(server, monkeypatch):
    """The template drops old thinking, so only these limits bound it."""
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a" * 5 * 10**6}]}
    items = [thought, {"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
    first = server.post(RESPONSES, input=items)["id"]
    again = server.http.post(RESPONSES, json={"input": items, "previous_response_id": first})
    assert (again.status_code, again.json()["error"]["param"]) == (413, "previous_response_id")

    threads, make = [], request._job
    monkeypatch.setattr(
        request, "_job", lambda *a: threads.append(threading.get_ident()) or make(*a)
    )
    server.post(RESPONSES, input=items)
    server.post(RESPONSES, input="c", previous_response_id=first)
    server.post(RESPONSES, input="c")
    assert threads[0] == threads[1] != threads[2]


def test_a_bad_field_is_named(server):
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "[]"}
    for fields, named in (
        ({"input": None}, "input"),
        ({"input": [7]}, "input[0]"),
        ({"input": [{"role": "user", "content": ""}] * 8193}, "input"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role"),
        ({"input": image}, "input[0].content[0]"),
        ({"input": [call]}, "input[0].arguments"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [RESPONSES_TOOL | {"parameters": {"a": float("nan")}}]}, "tools"),
        ({"metadata": {"a": 1}}, "metadata.a"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"max_tokens": 3}, "max_tokens"),
        ({"top_p": 2}, "top_p"),
    ):
        response = server.http.post(RESPONSES, content=json.dumps({"input": "a"} | fields))
        assert (response.status_code, response.json()["error"]["param"]) == (400, named)


def test_no_field_of_the_sdk_goes_unread(server):
    fields = response_create_params.ResponseCreateParamsStreaming.__annotations__
    for name in sorted(fields.keys() - IGNORED):
        assert server.refusal(RESPONSES, **{"input": "a", name: [[{"?": 1}]]}).startswith(name)


def test_the_effort_sets_the_switch(server, prompts):
    server.post(RESPONSES, input="a", reasoning={"effort": "none", "summary": "auto"})
    assert prompts[0].endswith("</think>\n\n")
    torn = {"reasoning": {"effort": "low"}, "chat_template_kwargs": {"enable_thinking": False}}
    assert server.refusal(RESPONSES, input="a", **torn) == "reasoning.effort"


def test_the_sdk_raises_for_a_fault_in_a_stream(server):
    server.executor.before_step = lambda: 1 / 0
    body = asking(RESPONSES, stream=True)
    assert EVENT.validate_python(typed_events(server.http.post(RESPONSES, json=body).text)[-1])
    with sdk_client(server.url) as client, pytest.raises(openai.APIError, match="by zero"):
        list(client.responses.create(**body))
