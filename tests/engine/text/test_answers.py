"""Tools and thinking through the engine's own methods."""

import json

import pytest

from rooftop import Sampling

from ...serve.agents.protocols import CHAT_TOOL, qwen_engine
from ...serve.servers import CHAT, HELLO, served
from .test_replies import NICE, THOUGHT_AND_CALLS, TROMSO

TOOLS = [CHAT_TOOL]


@pytest.fixture(scope="module")
def server():
    with served(qwen_engine()) as server:
        yield server


@pytest.fixture
def engine(server):
    server.says(THOUGHT_AND_CALLS)
    return server.engine


def parts_of(*results):
    calls = (call["function"] for result in results for call in result.tool_calls)
    return (
        "".join(result.reasoning for result in results),
        "".join(result.content for result in results),
        [(call["name"], json.dumps(call["arguments"], ensure_ascii=False)) for call in calls],
    )


@pytest.mark.parametrize("shown", [False, True, ["</think>"]])
def test_every_method_splits_an_answer_and_leaves_its_text(engine, shown):
    sampling = Sampling(seed=0, show_special_tokens=shown)
    whole = engine.generate(HELLO, sampling, tools=TOOLS)
    assert parts_of(whole) == ("Two cities.", "I will look.", [TROMSO, NICE])
    assert len({call["id"] for call in whole.tool_calls}) == 2
    assert engine.generate_batch([HELLO, HELLO], sampling, tools=TOOLS) == [whole, whole]
    assert parts_of(*engine.stream(HELLO, sampling, tools=TOOLS)) == parts_of(whole)
    assert parts_of(*engine.submit([HELLO], sampling, tools=TOOLS)) == parts_of(whole)
    raw = engine.generate([5], sampling)
    assert (whole.text, parts_of(raw)) == (raw.text, ("", raw.text, []))


def test_only_a_form_keeps_its_first_line_breaks_after_thinking(server):
    server.says("<think>Hm.</think>\n\n\nno")
    assert server.engine.generate(HELLO, choices=["\nno"]).content == "\nno"
    assert server.engine.generate(HELLO).content == "no"


def test_an_answer_that_ends_early(engine):
    assert parts_of(engine.generate(HELLO, tools=TOOLS, stop=" look")) == (
        "Two cities.",
        "I will",
        [],
    )
    cut = engine.generate(HELLO, tools=TOOLS, stop="Nice")
    assert (len(cut.tool_calls), cut.content.endswith('{"city": "')) == (1, True)
    assert not engine.generate(HELLO, tools=TOOLS, tool_choice="none").tool_calls


def test_an_answer_goes_back_as_it_does_through_the_server(server, engine):
    first = engine.generate(HELLO, tools=TOOLS)
    said = {"content": first.content, "reasoning": first.reasoning, "tool_calls": first.tool_calls}
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "A"} for c in first.tool_calls]
    chat = [*HELLO, {"role": "assistant", **said}, *results]
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    ids = server.post(CHAT, messages=chat, return_token_ids=True, **options)["prompt_token_ids"]
    # The ledger's log-probs are a hash of the prompt.
    expected = engine.generate(ids, logprobs=True).logprobs
    assert engine.generate(chat, logprobs=True, **options).logprobs == expected


def test_a_template_still_cuts_the_thinking_out_of_an_earlier_text(engine):
    chat = [*HELLO, {"role": "assistant", "content": "Hm.</think>Yes."}, *HELLO]
    expected = engine.generate(engine.encode(chat), logprobs=True).logprobs
    assert engine.generate(chat, logprobs=True).logprobs == expected


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (HELLO, {"tool_choice": "required"}, "tool_choice: needs tools"),
        (HELLO, {"tool_choice": "weather"}, "tool_choice: must be"),
        (HELLO, {"tools": [{"name": "a b", "strict": True}]}, r"tools\[0\]: a name must be"),
        (HELLO, {"tools": CHAT_TOOL}, "tools must be a list"),
        (HELLO, {"tools": [print]}, "tool 0 must have a function"),
        (HELLO, {"chat_template_kwargs": {"tokenize": True}}, "tokenize is not .* variable$"),
        (HELLO, {"tool": TOOLS}, "'tool'"),
        ("hello", {"tools": TOOLS}, "need a chat"),
    ],
)
def test_what_cannot_be_honoured_is_refused(engine, prompt, options, message):
    for method, given in ((engine.stream, prompt), (engine.submit, [prompt])):
        with pytest.raises((TypeError, ValueError), match=message):
            method(given, **options)
