"""Tool calls and thinking on the chat route, with templates that each have one habit."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from ..engine.text.test_replies import (
    NICE,
    PARTS,
    THOUGHT_AND_CALLS,
    TROMSO,
    UNCHANGED,
    bare,
    tagged,
)
from .sdk import sdk_client
from .servers import CHAT, HELLO, ledger_engine, served

QWEN = """{{ tools | tojson if tools }}
{% for m in messages %}[{{ m.role }}]{{ "(" + m.reasoning_content + ")" if m.reasoning_content }}
{{- m.content if m.reasoning_content is string else m.content.split("</think>")[-1] }}
{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>
{% endfor %}{% endfor %}[assistant]{{ "<think></think>" if enable_thinking is false }}"""
LLAMA = """{{ tools | tojson if tools }}{% for m in messages %}<|start_header_id|>{{ m.role }}
{% if "tool_calls" in m %}{{ raise_exception("one call at a time") if m.tool_calls | length > 1 }}
{%- set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{% else %}{{ m.content }}{% endif %}{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant
{% endif %}"""
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
# Like SmolLM3's, it describes calls, but does not print those of earlier messages.
DESCRIBING = (
    '{{ tools | tojson }} Write <tool_call>{"name": ..., "arguments": ...}</tool_call>.' + TURNS
)
# Like Mistral's, it refuses an answer with nothing in it.
FUSSY = QWEN.replace(
    "[{{ m.role }}]",
    "{{ raise_exception('empty') if not (m.content or m.tool_calls) }}[{{ m.role }}]",
)
GEMMA_TOKENS = "<|channel>", "<channel|>"
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's"}}]


@pytest.fixture(scope="module")
def qwen():
    with served(ledger_engine(QWEN, context=2048)) as server:
        yield server


def answer(server, text, **fields):
    """Gives the reasoning, the content and the calls, which must be the same in a stream."""

    def parts(messages):
        texts = (
            "".join(m.get(k) or "" for m in messages) for k in ("reasoning_content", "content")
        )
        calls = []
        for function in (call["function"] for m in messages for call in m.get("tool_calls", ())):
            name, so_far = (function["name"], "") if "name" in function else calls.pop()
            calls.append((name, so_far + function["arguments"]))
        return *texts, calls

    server.says(text)
    whole = parts([server.post(CHAT, messages=HELLO, **fields)["choices"][0]["message"]])
    chunks = server.post(CHAT, messages=HELLO, stream=True, **fields)
    assert parts([chunk["choices"][0]["delta"] for chunk in chunks]) == whole
    return whole


def test_thinking_opens_only_at_the_start(qwen):
    text, off = "Strip the <think> tag first.", {"enable_thinking": False}
    assert answer(qwen, text, chat_template_kwargs=off) == ("", text, [])
    assert answer(qwen, f"<think>Hm.</think>{text}") == ("Hm.", text, [])
    assert answer(qwen, "<think> is a tag.", chat_template_kwargs=off)[1] == "<think> is a tag."


def test_a_tag_that_opens_no_call_is_text(qwen):
    text = "Qwen writes <tool_call> before a call."
    assert answer(qwen, text, tools=TOOLS) == ("", text, [])


def test_a_call_of_a_tool_that_was_not_offered_is_text(qwen):
    text = tagged(("delete_all", "{}"))
    assert answer(qwen, text, tools=TOOLS) == ("", text, [])


@pytest.mark.parametrize(
    ("special", "text"),
    [
        (GEMMA_TOKENS, "<|channel>thought\nplan<channel|>Four.<s>"),
        (("[THINK]", "[/THINK]"), "[THINK]plan[/THINK]<s>Four."),
        (("<think>", "</think>"), "<s><think>plan</think>Four."),
    ],
)
def test_thinking_between_special_tokens(special, text):
    with served(ledger_engine(TURNS, special=special)) as server:
        assert answer(server, text) == ("plan", "Four.", [])


def test_a_call_between_special_tokens():
    with served(ledger_engine(QWEN, special=("<tool_call>", "</tool_call>"))) as server:
        assert answer(server, tagged(NICE), tools=TOOLS) == ("", "", [NICE])


@pytest.mark.parametrize(
    "template",
    [
        QWEN.replace("{{ c.function | tojson }}", "<function={{ c.function.name }}>"),
        "{# <tool_call> #}{{ tools | tojson }}" + TURNS,
    ],
    ids=["another format", "tags in a comment"],
)
def test_tools_are_refused_if_a_trial_shows_them_but_no_call_that_parses(template):
    with served(ledger_engine(template)) as server:
        response = server.http.post(CHAT, json={"messages": HELLO, "tools": TOOLS})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tools")


@pytest.mark.parametrize(
    ("template", "special"),
    [(QWEN, ()), (LLAMA, ()), (DESCRIBING, ()), (FUSSY, GEMMA_TOKENS)],
    ids=["qwen", "llama", "describing", "fussy, with special tokens"],
)
def test_whatever_is_returned_is_accepted_as_history(template, special):
    def check(text):
        server.says(text)
        message = server.post(CHAT, messages=HELLO, tools=TOOLS)["choices"][0]["message"]
        calls = message.get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "rain"} for c in calls]
        history = {"messages": [*HELLO, message, *(results or HELLO)], "tools": TOOLS}
        ids = server.post(CHAT, **history, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
        prompt = server.engine.tokenizer.decode(ids, special_tokens=True)
        assert prompt.count("Nice") >= sum("Nice" in c["function"]["arguments"] for c in calls)
        if not (content := message["content"] or "").lstrip().startswith("<think>"):
            assert content in prompt

    with served(ledger_engine(template, special=special, context=2048)) as server:
        surrogate = "weather", r'{"x": "\ud800"}'
        for text in (
            "",
            f"{bare(TROMSO)}; {bare(NICE)}",
            bare(surrogate),
            *(t for _, t in UNCHANGED),
        ):
            check(text)
        replies = st.lists(st.sampled_from(PARTS), max_size=6).map("".join)
        settings(max_examples=25)(given(replies)(check))()


def test_the_sdk_gets_the_same_calls_streamed_and_whole_and_can_send_them_back(qwen):
    qwen.says(THOUGHT_AND_CALLS)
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
    assert qwen.engine.tokenizer.decode(ids) == (
        f"{json.dumps(TOOLS)}\n[user]hello\n[assistant](Two cities.)\n"
        '<tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call>\n'
        '<tool_call>{"name": "weather", "arguments": {"city": "Nice"}}</tool_call>\n'
        "[tool]rain\n[assistant]<think></think>"
    )


def test_the_sdk_gathers_several_streamed_choices_as_they_are_whole(qwen):
    qwen.says("Hello there")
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

    qwen.says(tagged(TROMSO) + tagged(NICE))
    single = message(parallel_tool_calls=False)
    assert (single["content"], len(single["tool_calls"])) == (None, 1)
    assert "tool_calls" not in message(tool_choice="none")
    for tools, named in (
        ([{}], "type"),
        ([{"type": "function"}], "function"),
    ):
        response = qwen.http.post(CHAT, json={"messages": HELLO, "tools": tools})
        assert response.json()["error"]["param"] == f"tools[0].{named}"


def test_a_llama_call():
    with served(ledger_engine(LLAMA)) as server:
        assert answer(server, bare(NICE), tools=TOOLS) == ("", "", [NICE])
