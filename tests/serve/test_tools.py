"""Tool calls and thinking. The templates are cut down to what the server reads of the real ones."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from rooftop.serve.markup import Dialect, Splitter, dialect_of

from .sdk import sdk_client
from .servers import CHAT, HELLO, ledger_engine, served, tokenizer_with

QWEN = """{{ tools | tojson if tools }}
{% for m in messages %}[{{ m.role }}]{{ m.content + "" }}
{% for c in m.tool_calls %}<tool_call>{{ c.function.name }} {{ c.function.arguments.city }}
{% endfor %}{% endfor %}[assistant]{{ "<think></think>" if enable_thinking is false }}"""
LLAMA = """{% for m in messages %}<|start_header_id|>{{ m.role }}
{% if "tool_calls" in m %}"parameters": {{ m.tool_calls[0].function.arguments | tojson }}
{% endif %}{% endfor %}"""
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's"}}]

TROMSO, NICE = ("weather", '{"city": "Tromsø"}'), ("weather", '{"city": "Nice"}')
TAGGED, BARE = Dialect(True, "tagged"), Dialect(False, "bare")


def tagged(call):
    return f'<tool_call>\n{{"name": "{call[0]}", "arguments": {call[1]}}}\n</tool_call>'


def bare(call):
    return f'{{"name": "{call[0]}", "parameters": {call[1]}}}'


THOUGHT_AND_CALLS = (
    f"<think>\nTwo cities.\n</think>\n\nI will look.\n{tagged(TROMSO)}\n{tagged(NICE)}"
)
REPLIES = [
    (TAGGED, THOUGHT_AND_CALLS, ("Two cities.", "I will look.", [TROMSO, NICE])),
    (TAGGED, "<think>\n\n</think>\n\na < b\n\n<b> \n", ("", "a < b\n\n<b> \n", [])),
    (TAGGED, "<think>cut  off", ("cut  off", "", [])),
    (TAGGED, '<tool_call>\n{"name": "wea', ("", '{"name": "wea', [])),
    (TAGGED, "<tool_call>[1]</tool_call>", ("", "[1]", [])),
    (TAGGED, '<tool_call>{"name": "now"}</tool_call>\n', ("", "", [("now", "{}")])),
    (TAGGED, tagged(("f", '{"x": NaN}')), ("", '{"name": "f", "arguments": {"x": NaN}}', [])),
    (BARE, bare(TROMSO), ("", "", [TROMSO])),
    (BARE, f"\n{bare(TROMSO)}; {bare(NICE)}", ("", "", [TROMSO, NICE])),
    (BARE, '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
    (BARE, " It is {sunny}.", ("", " It is {sunny}.", [])),
]


@given(cuts=st.lists(st.integers(0, 200), max_size=40))
def test_a_reply_splits_in_the_same_way_however_it_arrives(cuts):
    for dialect, text, expected in REPLIES:
        splitter, edges = Splitter(dialect, "", {"weather"}), [0, *sorted(cuts), None]
        parts = [splitter.feed(text[a:b], b is None) for a, b in itertools.pairwise(edges)]
        reasoning, content = (
            "".join(getattr(p, k) for p in parts) for k in ("reasoning", "content")
        )
        assert (reasoning, content, [call for p in parts for call in p.calls]) == expected


def test_thinking_that_the_prompt_opened():
    parts = Splitter(TAGGED, "[assistant]<think>\n", ()).feed("Hm.\n</think>\n\nYes.", True)
    assert (parts.reasoning, parts.content) == ("Hm.", "Yes.")


def test_text_that_cannot_be_a_call_is_not_held_back():
    assert Splitter(BARE, "", {"weather"}).feed("It", False).content == "It"
    assert Splitter(BARE, "", ()).feed("{", False).content == "{"


def test_the_dialect_comes_from_the_template():
    coder = QWEN + "<function="
    dialects = [dialect_of(tokenizer_with(template)) for template in (QWEN, LLAMA, None, coder)]
    assert dialects == [TAGGED, BARE, Dialect(False, None), Dialect(True, None)]


@pytest.fixture(scope="module")
def qwen():
    with served(ledger_engine(QWEN)) as server:
        yield server


def says(server, text):
    server.executor.script = [*tokenizer_with().encode(text, special_tokens=False), 1]


def test_the_sdk_gets_the_same_calls_streamed_and_whole_and_can_send_them_back(qwen):
    says(qwen, THOUGHT_AND_CALLS)
    with sdk_client(qwen.url) as client:
        request = {"model": "test", "messages": HELLO, "tools": TOOLS}
        whole = client.chat.completions.create(**request).choices[0]
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True):
            state.handle_chunk(chunk)
        for choice in (whole, state.current_completion_snapshot.choices[0]):
            message = choice.message
            assert (message.reasoning_content, message.content) == ("Two cities.", "I will look.")
            assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [
                TROMSO,
                NICE,
            ]
            assert (choice.finish_reason, len({c.id for c in message.tool_calls})) == (
                "tool_calls",
                2,
            )

        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "rain"}
        request["messages"] = [*HELLO, whole.message.model_dump() | {"content": None}, result]
        extras = {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": False}}
        ids = client.chat.completions.create(**request, extra_body=extras).prompt_token_ids
    assert tokenizer_with().decode(ids) == (
        f"{json.dumps(TOOLS)}\n[user]hello\n[assistant]\n<tool_call>weather Tromsø\n"
        "<tool_call>weather Nice\n[tool]rain\n[assistant]<think></think>"
    )


def test_the_sdk_gathers_several_streamed_choices_as_they_are_whole(qwen):
    says(qwen, "Hello there")
    request = {"model": "test", "messages": HELLO, "n": 3, "logprobs": True}
    with sdk_client(qwen.url) as client:
        whole = client.chat.completions.create(**request)
        with client.chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion()
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert (other.message.role, other.message.content) == ("assistant", "Hello there")
        assert [e.token for e in other.logprobs.content] == [e.token for e in one.logprobs.content]


def test_the_limits_that_a_client_puts_on_calls(qwen):
    def message(**fields):
        return qwen.post(CHAT, messages=HELLO, tools=TOOLS, **fields)["choices"][0]["message"]

    says(qwen, tagged(TROMSO) + tagged(NICE))
    single = message(parallel_tool_calls=False)
    assert (single["content"], len(single["tool_calls"])) == (None, 1)
    assert "tool_calls" not in message(tool_choice="none")
    strict = [{"type": "function", "function": {"name": "f", "strict": True}}]
    for tools, named in (
        (strict, "function.strict"),
        ([{}], "type"),
        ([{"type": "function"}], "function"),
    ):
        response = qwen.http.post(CHAT, json={"messages": HELLO, "tools": tools})
        assert response.json()["error"]["param"] == f"tools[0].{named}"


def test_a_llama_call():
    with served(ledger_engine(LLAMA)) as server:
        says(server, bare(NICE))
        earlier = {"role": "assistant", "content": "hi", "tool_calls": None}
        chunks = server.post(CHAT, messages=[*HELLO, earlier, *HELLO], tools=TOOLS, stream=True)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    (call,) = deltas[-1]["tool_calls"]
    assert (call["index"], *call["function"].values()) == (0, *NICE)
    assert not any(delta.get("content") for delta in deltas)
