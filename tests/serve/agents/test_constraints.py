"""Constraints through every route, on a random model that only they can make sense of."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from rooftop.engine.text.grammars import Compiler
from rooftop.engine.text.replies import values

from ...engine.test_masks import engine_on
from ...engine.test_sampling import wide_model
from ...engine.text.templates import tokenizer_of
from ...engine.text.test_grammars import NUMBER
from ..servers import CHAT, TEXT, served
from .protocols import MESSAGES, RESPONSES, asking
from .test_every_route import GENERATING, refusal

UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def server():
    with served(engine_on("torch", wide_model(400), tokenizer_of("qwen3"))) as server:
        yield server


def token_of(server, text):
    return str(*server.engine.tokenizer.encode(text, special_tokens=False))


def tool(path, schema=NUMBER, name="get", **more):
    if path == MESSAGES:
        return {"name": name, "input_schema": schema, **more}
    function = {"name": name, "parameters": schema, **more}
    return {"type": "function", **(function if path == RESPONSES else {"function": function})}


def choosing(path, name=None):
    if path == MESSAGES:
        return {"type": "tool", "name": name} if name else {"type": "any"}
    named = {"name": name} if path == RESPONSES else {"function": {"name": name}}
    return {"type": "function", **named} if name else "required"


def formatted(path, schema):
    format = {"type": "json_schema", "name": "out", "schema": schema}
    if path == CHAT:
        return {"response_format": {"type": "json_schema", "json_schema": format}}
    return {"text" if path == RESPONSES else "output_config": {"format": format}}


def said(server, path, **fields):
    """Gives the text and the calls of a reply that has ended by itself."""
    reply = server.post(path, **asking(path, max_tokens=1000, seed=0, **NO_THINKING) | fields)
    if path == CHAT:
        (choice,) = ChatCompletion.model_validate(reply).choices
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        return choice.message.content or "", [(name, json.loads(given)) for name, given in calls]
    if path == RESPONSES:
        response = Response.model_validate(reply)
        assert response.status == "completed"
        calls = [item for item in response.output if item.type == "function_call"]
        return response.output_text, [(call.name, json.loads(call.arguments)) for call in calls]
    message = Message.model_validate(reply)
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    return "".join(block.text for block in message.content if block.type == "text"), calls


@pytest.mark.parametrize("path", GENERATING)
def test_a_format_a_forced_tool_and_a_strict_one(server, path):
    text, calls = said(server, path, **formatted(path, NUMBER))
    jsonschema.validate(json.loads(text), NUMBER)
    tools = [tool(path, strict=True), tool(path, name="put")]
    text, calls = said(server, path, tools=tools, tool_choice=choosing(path, "put"))
    assert (text, [name for name, _ in calls]) == ("", ["put"])
    eager = {"logit_bias": {token_of(server, "<tool_call>"): 60}, "frequency_penalty": 2}
    eager["logit_bias"]["1"] = 57  # the end token, once the penalty has told
    for fields in ({"tools": tools, "tool_choice": choosing(path)}, {"tools": tools[:1]}):
        calls = said(server, path, **fields, **eager)[1]
        assert calls
        for _, arguments in calls:
            jsonschema.validate(arguments, NUMBER)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": {"enum": [17, 25]}},
        {"guided_json": '{"enum": [17, 25]}'},
        {"json_schema": {"enum": [17, 25]}},
        {"guided_regex": "17|25"},
        {"regex": "17|25"},
        {"guided_choice": ["17", "25"]},
        {"guided_grammar": 'start: "17" | "25"'},
        {"grammar": 'start: "17" | "25"'},
        {"structured_outputs": {"json": {"enum": [17, 25]}, "disable_fallback": False}},
        {"structured_outputs": {"regex": "17|25", "json": None}},
        {"structured_outputs": {"choice": ["17", "25"]}},
        {"structured_outputs": {"grammar": 'start: "17" | "25"'}},
    ],
    ids=str,
)
def test_the_fields_of_other_servers(server, fields):
    assert said(server, CHAT, **fields)[0] in ("17", "25")
    chunks = server.post(TEXT, prompt="a", n=8, seed=0, **fields)["choices"]
    assert {choice["text"] for choice in chunks} == {"17", "25"}


def test_json_mode_gives_an_object(server):
    closing = {"logit_bias": {token_of(server, "}"): 100}}
    assert said(server, CHAT, response_format={"type": "json_object"}, **closing)[0] == "{}"


def test_budget_tokens_ends_the_thinking(server):
    biases = {token_of(server, "<think>"): 100, token_of(server, "q"): 90}
    thinking = {"type": "enabled", "budget_tokens": 7}
    body = asking(MESSAGES, max_tokens=12, thinking=thinking, logit_bias=biases)
    thought, text = server.post(MESSAGES, **body)["content"]
    assert (thought["thinking"], text["text"]) == ("q" * 7, "qqq")


@pytest.mark.parametrize("path", GENERATING)
def test_what_cannot_be_enforced_gets_a_400_that_names_it(server, path):
    def message(**fields):
        return refusal(server, path, 400, asking(path, stream=True) | fields)

    field = {CHAT: "response_format", RESPONSES: "text.format", MESSAGES: "output_config.format"}
    assert message(**formatted(path, UNIQUE)).startswith(f"{field[path]}: cannot be enforced")
    assert message(**formatted(path, None)) == f"{field[path]}: needs a schema"
    assert "131072 characters" in message(**formatted(path, {"title": "a" * 2**17}))
    assert "together with" in message(**formatted(path, NUMBER), guided_regex="a")
    assert message(**formatted(path, NUMBER), ignore_eos=True).startswith("ignore_eos: ")
    tools = [tool(path), tool(path, UNIQUE, "put", strict=True)]
    hosted = [{"type": "web_search"}] * (path == RESPONSES)
    assert message(tools=hosted + tools).startswith(f"tools[{1 + len(hosted)}]: ")
    assert "uniqueItems" in message(tools=tools)
    assert "the same name" in message(tools=[tool(path, strict=True)] * 2)
    assert message(tool_choice=choosing(path)) == "tool_choice: needs tools"
    assert "named 'other'" in message(tools=tools, tool_choice=choosing(path, "other"))
    assert message(structured_outputs={"structural_tag": "a"}).startswith("structured_outputs.")
    assert message(grammar='root ::= "a"').startswith("grammar: cannot be enforced")
    assert server.metric("running") == server.metric("late_masks_total") == 0


def test_schemas_that_take_long_to_compile_hold_up_no_other_client(server, monkeypatch):
    begun, released, compile = threading.Semaphore(0), threading.Event(), Compiler.compile

    def slowly(*given):
        begun.release(), released.wait(60)
        return compile(*given)

    expected = server.post(CHAT, **asking(CHAT, max_tokens=3, seed=0))["choices"]
    monkeypatch.setattr(Compiler, "compile", slowly)
    with ThreadPoolExecutor(6) as threads:
        held = [threads.submit(said, server, CHAT, guided_regex="a") for _ in range(6)]
        assert all(begun.acquire(timeout=60) for _ in range(4))
        assert server.post(CHAT, **asking(CHAT, max_tokens=3, seed=0))["choices"] == expected
        assert not any(each.done() for each in held)
        released.set()
        assert [each.result() for each in held] == [("a", [])] * 6


@pytest.mark.parametrize("path", GENERATING)
def test_a_held_call_that_no_client_could_take_fails_its_request(server, path, monkeypatch):
    monkeypatch.setattr(values, "MAX_DEPTH", 0)
    fields = {"tools": [tool(path)], "tool_choice": choosing(path), **NO_THINKING}
    body = asking(path, max_tokens=200, seed=0) | fields
    assert "too deep" in refusal(server, path, 500, body)
