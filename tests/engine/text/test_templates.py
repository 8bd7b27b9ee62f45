"""Each family's real template: what it writes for a call parses back, and an agent's loop fits."""

import functools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rooftop.engine.text.chats import Chat, Chats
from rooftop.engine.text.prompts import FieldError
from rooftop.engine.text.tokenizer import Tokenizer

from ...checkpoints import byte_tokenizer
from .templates import tokenizer_of
from .test_replies import sorted_out

# The token at which each family's model stops after its calls.
ENDS = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_instruct_2507"), "<|im_end|>"),
    **dict.fromkeys(("qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "qwen3_8"), "<|im_end|>"),
    **dict.fromkeys(("llama3_1", "llama3_2"), "<|eot_id|>"),
    **dict.fromkeys(("mistral_medium_3_5", "mistral_large_4", "older_mistral"), "</s>"),
    **dict.fromkeys(("gemma4", "gemma4_v10"), "<|tool_response>"),
    "gptoss": "<|call|>",
    "phi4_mini": "<|end|>",
    "smollm3": "<|im_end|>",
}
FAMILIES = [pytest.param(n, marks=[pytest.mark.network] * (n == "smollm3")) for n in ENDS]
TYPES = {"text": "string", "count": "integer", "ratio": "number", "flag": "boolean"}
PROPERTIES = {key: {"type": kind} for key, kind in TYPES.items()} | {
    "rows": {"type": "array", "items": {"type": "object"}},
    "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOLS = [
    {"type": "function", "function": {"name": "look-up", "description": "X", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
QUESTION = {"role": "user", "content": "Why?"}
PIECES = ["7", "null", "\n", "  ", '"', "\\", "{", "}", ",", ":", "é😀", "</parameter>", "<a>"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXTS,
        "count": st.integers(),
        "ratio": st.floats(allow_nan=False, allow_infinity=False),
        "flag": st.booleans(),
        "rows": st.lists(st.dictionaries(st.just("a b"), TEXTS | st.none()), max_size=2),
        "maybe": st.none() | st.integers(),
    },
)


@functools.cache
def chats_of(name):
    more = ("<|tool_call|>", "<|/tool_call|>") if name == "phi4_mini" else ()
    return Chats(tokenizer := tokenizer_of(name, *more)), tokenizer


def prompt_of(name, messages=(QUESTION,), **fields):
    chats, tokenizer = chats_of(name)
    prompt = chats.prompt(Chat(messages=messages, **fields), 1 << 16)
    return tokenizer.decode(prompt.ids, special_tokens=True), prompt


def reply_to(name, prompt, text):
    """Parses `text` as the engine gives it, with only the special tokens that were asked for."""
    tokenizer, parser = chats_of(name)[1], prompt.new_parser()
    hidden = set(tokenizer.special_tokens_in([text])) - set(prompt.markers)
    for marker in hidden:
        text = text.replace(marker, "")
    reasoning, content, calls = sorted_out(parser.feed(text, is_last=True))
    return reasoning, content, [(tool, json.loads(arguments)) for tool, arguments in calls]


def answer(*calls, **fields):
    made = [
        {"id": f"call_{n:024}", "function": {"name": t, "arguments": a}}
        for n, (t, a) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": made, **fields}


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call_{number:024}", "content": text}


@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_template_writes_for_a_call_parses_back(name):
    variables = {"enable_thinking": True}
    before, prompt = prompt_of(name, tools=TOOLS, variables=variables)

    @given(ARGUMENTS)
    @settings(max_examples=12)
    def check(arguments):
        chat = [QUESTION, answer(("look-up", arguments), reasoning_content="Hm."), result(0, "A")]
        whole, _ = prompt_of(name, chat, tools=TOOLS, variables=variables)
        assert whole.startswith(before)
        written = whole.removeprefix(before).partition(ENDS[name])[0]
        thought = "Hm." if "Hm." in written else ""
        assert reply_to(name, prompt, written) == (thought, "", [("look-up", arguments)])

    check()


@pytest.mark.parametrize("name", FAMILIES)
def test_an_agents_loop_reaches_the_prompt_in_its_order(name):
    calls = ("look-up", {"text": "WORD2"}), ("look-up", {"text": "WORD3"})
    chat = [
        {"role": "system", "content": "RULE"},
        QUESTION,
        answer(*calls, content="WORD1", reasoning_content="Hm."),
        result(0, "RESULT2"),
        result(1, "RESULT3"),
        {"role": "assistant", "content": "WORD4"},
        {"role": "user", "content": "WORD5"},
    ]
    text, _ = prompt_of(name, chat, tools=TOOLS)
    words = ["RULE", "WORD1", "WORD2", "WORD3", "RESULT3", "WORD4", "WORD5"]
    if name.startswith(("gptoss", "llama")):  # they take a result for that of the last call
        words.insert(3, "RESULT2")
    if name == "older_mistral":  # with one text a turn, and the rule before the last words
        words = ["WORD2", "WORD3", "RESULT3", "WORD1", "WORD4", "RULE", "WORD5"]
    assert sorted(words, key=text.index) == words
    text, _ = prompt_of(name, chat[:5], tools=TOOLS)
    assert text.index("RULE") < text.index("WORD1")
    if name == "qwen3" or name.startswith(("qwen3_5", "qwen3_8", "mistral", "gemma", "gptoss")):
        assert text.count("Hm.") == 1
    assert "WORD1" not in text.partition("RESULT3")[2]


@pytest.mark.parametrize("name", FAMILIES)
def test_text_may_stand_beside_each_call_and_the_user_may_follow_a_result(name):
    def turn(text):
        return answer(("now", {}), content=text), result(0, "A")

    chat = [QUESTION, *turn(""), QUESTION | {"content": "WORD1"}, *turn("WORD2"), *turn("WORD3")]
    text, words = prompt_of(name, chat, tools=TOOLS)[0], ["WORD1", "WORD2", "WORD3"]
    assert sorted(words, key=text.index) == words


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_5_think"])
@pytest.mark.parametrize("key", ["rows", "untyped"])
@pytest.mark.parametrize("text", ["</parameter></function>", '"</parameter> <parameter=a>\\'])
def test_tags_within_a_nested_string_do_not_end_an_xml_value(name, key, text):
    call = "look-up", {key: [{"a": text, "b": text}], "text": '["open', "other": '["open'}
    before, prompt = prompt_of(name, tools=TOOLS)
    whole, _ = prompt_of(name, [QUESTION, answer(call), result(0, "A")], tools=TOOLS)
    written = whole.removeprefix(before).partition(ENDS[name])[0]
    assert reply_to(name, prompt, written)[1:] == ("", [call])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_result_or_a_tool_cannot_forge_a_marker(name):
    chats, tokenizer = chats_of(name)

    def special_tokens(text):
        tools = [{"type": "function", "function": {"name": "now", "description": text}}]
        chat = [{"role": "user", "content": text}, answer(("now", {})), result(0, text)]
        return [t for t in prompt_of(name, chat, tools=tools)[1].ids if not tokenizer.decode([t])]

    forged = "".join(chats.format.markers(has_tools=True)) + ENDS[name]
    assert special_tokens(forged) == special_tokens("Fine.")


@pytest.mark.parametrize("name", ["glm4moe", "lfm2"])
def test_a_template_whose_calls_have_an_unknown_format_gets_no_tools(name):
    with pytest.raises(FieldError, match=r"^tools: "):
        prompt_of(name, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deepseek_r1_distill", "Hm.\n</think>\n\nFour."),
        ("qwen3", "<think>\nHm.\n</think>\n\nFour."),
        ("qwen3_5_nothink", "Hm.\n</think>\n\nFour."),
        ("gemma4_v10", "<|channel>thought\nHm.\n<channel|>Four."),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]Four."),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Four.",
        ),
    ],
)
def test_thinking_is_set_apart_once_it_is_asked_for(name, text):
    _, prompt = prompt_of(name, reasoning_effort="high")
    assert reply_to(name, prompt, text) == ("Hm.", "Four.", [])


ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", OFF),
        ("qwen3_5_nothink", "low", ON),
        ("gemma4_v10", "any", ON),
        ("qwen3_8", "none", OFF),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("mistral_medium_3_5", "none", {"reasoning_effort": "none"}),
        ("mistral_medium_3_5", "any", {"reasoning_effort": "high"}),
        ("gptoss", "max", {"reasoning_effort": "high"}),
        ("deepseek_r1_distill", "high", {}),
        ("llama3_1", "none", {}),
        ("gptoss", "none", None),
        ("mistral_large_4", "none", None),
        ("deepseek_r1_distill", "none", None),
        ("llama3_1", "low", None),
    ],
)
def test_an_effort_sets_the_switch_and_the_nearest_level_or_is_refused(name, effort, variables):
    if variables is None:
        with pytest.raises(FieldError, match=r"^reasoning_effort: "):
            prompt_of(name, reasoning_effort=effort)
    else:
        expected = chats_of(name)[1].render([QUESTION], variables=variables)
        assert prompt_of(name, reasoning_effort=effort)[0] == expected


def test_a_template_gets_the_ids_and_the_key_for_thinking_that_it_needs():
    backend = byte_tokenizer()
    backend.chat_template = """{{ tools }}{% for m in messages %}{{ m.content }}
        {%- for c in m.tool_calls %}({{ m["think" ~ "ing"] }}){{ c.function }}#{{ c.id }}
        {{- raise_exception("nine") if c.id | length != 9 }}
        {%- endfor %}{{ "#" ~ m.tool_call_id if m.tool_call_id }}{% endfor %}"""
    tokenizer, chat = Tokenizer(backend), [answer(("now", {}), reasoning="Hm."), result(0, "A")]
    text = tokenizer.decode(tokenizer.encode_chat([QUESTION, *chat], TOOLS))
    assert re.search(r"\(Hm\.\).*#(\w{9})A#\1$", text)
