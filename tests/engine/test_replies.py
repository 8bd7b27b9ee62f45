"""The parser of replies, on examples and on replies made at random from troublesome parts."""

import itertools
import json
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rooftop.engine.text.replies import (
    BARE_JSON,
    GEMMA_CHANNEL,
    TAGGED_JSON,
    THINK_TAGS,
    Call,
    Reasoning,
    ReplyFormat,
    ReplyParser,
    Text,
)

TAGGED, BARE = ReplyFormat(THINK_TAGS, TAGGED_JSON), ReplyFormat(calls=BARE_JSON)
GEMMA = ReplyFormat(GEMMA_CHANNEL)
TROMSO, NICE = ("weather", '{"city": "Tromsø"}'), ("weather", '{"city": "Nice"}')
QUOTING = "weather", r'{"note": "say \"</tool_call>\" \\", "n": 0.12345678901234567890}'


def tagged(call):
    return f'<tool_call>\n{{"name": "{call[0]}", "arguments": {call[1]}}}\n</tool_call>'


def bare(call):
    return f'{{"name": "{call[0]}", "parameters": {call[1]}}}'


THOUGHT_AND_CALLS = (
    f"<think>\nTwo cities.\n</think>\n\nI will look.\n{tagged(TROMSO)}\n{tagged(NICE)}"
)
SPLIT = [
    (TAGGED, THOUGHT_AND_CALLS, ("Two cities.", "I will look.", [TROMSO, NICE])),
    (TAGGED, "<think>\n\n</think>\n\na < b\n\n<b> \n", ("", "a < b\n\n<b> \n", [])),
    (TAGGED, "\n<think>cut  off", ("cut  off", "", [])),
    (
        TAGGED,
        "<think>a</think> Strip <think> and </think>.",
        ("a", "Strip <think> and </think>.", []),
    ),
    (TAGGED, "<think>a</think>\n\n    return 1", ("a", "    return 1", [])),
    (TAGGED, f"<think>Say {tagged(NICE)}?</think>No.", (f"Say {tagged(NICE)}?", "No.", [])),
    (TAGGED, '<tool_call>{"name": "weather"}</tool_call>\n', ("", "", [("weather", "{}")])),
    (TAGGED, tagged(QUOTING), ("", "", [QUOTING])),
    (TAGGED, tagged(("weather", json.dumps(NICE[1]))), ("", "", [NICE])),
    (TAGGED, tagged(NICE).removesuffix("</tool_call>"), ("", "", [NICE])),
    (TAGGED, f"One.\n{tagged(NICE)}{tagged(NICE)}Two.", ("", "One.\nTwo.", [NICE, NICE])),
    (TAGGED, f"One.{tagged(NICE)} Two.", ("", "One. Two.", [NICE])),
    (TAGGED, f"Use <tool_call>:\n{tagged(NICE)}", ("", "Use <tool_call>:", [NICE])),
    (TAGGED, f'<tool_call>{{"a {tagged(NICE)}', ("", '<tool_call>{"a', [NICE])),
    (BARE, bare(TROMSO), ("", "", [TROMSO])),
    (BARE, f"\n{bare(TROMSO)}; {bare(NICE)}", ("", "", [TROMSO, NICE])),
    (BARE, '<|python_tag|>{"type": "function", ' + bare(NICE)[1:], ("", "", [NICE])),
    (GEMMA, "<|channel>thought\nplan<channel|>Four.", ("plan", "Four.", [])),
]
UNCHANGED = [
    (TAGGED, "Strip the <think> tag first."),
    (TAGGED, " It ends in </think>, or <thi"),
    (TAGGED, "Qwen writes <tool_call> before a call."),
    (TAGGED, "Between <tool_call> and </tool_call>. "),
    (TAGGED, '<tool_call>\n{"name": "wea'),
    (TAGGED, "<tool_call>[1]</tool_call>"),
    (TAGGED, "<tool_call></tool_call>"),
    (TAGGED, tagged(("not_offered", "{}"))),
    (TAGGED, tagged(("weather", '{"x": NaN}'))),
    (TAGGED, tagged(("weather", '{"x": 1e999}'))),
    (TAGGED, tagged(("weather", r'{"x": "\ud800"}'))),
    (TAGGED, tagged(("weather", '{"x": ' + "[" * 64 + "]" * 64 + "}"))),
    (TAGGED, tagged(("weather", '{}, "city": "Nice"'))),
    (TAGGED, tagged(("weather", '{"a": 1}, "arguments": {}'))),
    (TAGGED, tagged(NICE).replace("}\n<", "} perhaps\n<")),
    (BARE, '{"name": "Ada"}'),
    (BARE, " It is {sunny}."),
    (BARE, f"{bare(NICE)} is how to ask."),
    (BARE, f"{bare(NICE)}; {bare(('not_offered', '{}'))}"),
    (GEMMA, "Gemma writes <|channel>thought\nand <channel|>."),
]

PARTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|channel>thought", "<channel|>"]
PARTS += [tagged(NICE), tagged(QUOTING), tagged(("other", "{}")), bare(TROMSO), *'{}"\\<; \n', "é"]
REPLIES = st.lists(st.sampled_from(PARTS), max_size=8).map("".join)
CUTS = st.lists(st.integers(0, 200), max_size=40)


def parse(format, text, cuts=(), prompt=""):
    parser, edges = ReplyParser(format, prompt, {"weather"}), [0, *sorted(cuts), None]
    return [e for a, b in itertools.pairwise(edges) for e in parser.feed(text[a:b], b is None)]


def sorted_out(events):
    reasoning, content = (
        "".join(event.text for event in events if type(event) is kind) for kind in (Reasoning, Text)
    )
    return reasoning, content, [(e.name, e.arguments) for e in events if type(e) is Call]


@given(cuts=CUTS)
@settings(max_examples=30)
def test_the_examples_split_in_the_same_way_however_they_arrive(cuts):
    for format, text, expected in SPLIT + [(f, text, ("", text, [])) for f, text in UNCHANGED]:
        for each in (cuts, range(len(text)) if len(cuts) < 2 else ()):
            assert sorted_out(parse(format, text, each)) == expected


@pytest.mark.parametrize("format", [TAGGED, BARE, GEMMA], ids=["tagged", "bare", "gemma"])
@given(text=REPLIES, cuts=CUTS, is_open=st.booleans())
@settings(max_examples=200)
def test_any_reply_loses_nothing_however_it_arrives(format, text, cuts, is_open):
    """The reply must match a pattern made of its events, with only markup between them."""
    thinking = format.thinking
    prompt = thinking.open if thinking and is_open else ""
    events = parse(format, text, prompt=prompt)
    assert sorted_out(parse(format, text, cuts, prompt)) == sorted_out(events)
    assert sorted_out(parse(format, text, range(len(text)), prompt)) == sorted_out(events)

    def tight(text):
        return re.escape("".join(text.split()))

    def spelling(event):
        if type(event) is not Call:
            return tight(event.text)
        call = f'{{"name":"{event.name}","(arguments|parameters)":{tight(event.arguments)}}};*'
        return call if format is BARE else f"(<tool_call>)?{call}(</tool_call>)?"

    reasoning, _, calls = sorted_out(events)
    pattern = "".join(spelling(event) for event in events if type(event) is not Reasoning)
    if thinking and (prompt + text).lstrip().startswith(thinking.open):
        pattern = f"{tight(thinking.open + reasoning)}({tight(thinking.close)}|$){pattern}"
    elif not calls:
        assert sorted_out(events) == ("", text, [])
    assert re.fullmatch(pattern, "".join((prompt + text).split()))


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("[assistant]<think>\n", "Hm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        ("<think>\n\n</think>\n\n", "<think> is a tag.", ("", "<think> is a tag.", [])),
    ],
)
def test_the_prompt_may_open_the_thinking_or_close_it(prompt, text, expected):
    assert sorted_out(parse(TAGGED, text, prompt=prompt)) == expected


def test_text_that_cannot_be_markup_is_not_held_back():
    for format, tools, text in (
        (BARE, {"weather"}, "It"),
        (BARE, (), "{"),
        (TAGGED, {"weather"}, "A <tool_call> is"),
        (TAGGED, (), "A <tool_call>"),
    ):
        assert sorted_out(ReplyParser(format, "", tools).feed(text)) == ("", text, [])


@pytest.mark.parametrize("part", ['<tool_call>{"', "<tool_call>{[", "<tool_call> ", " ", "\\"])
def test_the_work_grows_no_faster_than_the_reply(part):
    def calls_made(count):
        text, calls = '<tool_call>{"' + part * count, itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            events = parse(TAGGED, text, range(0, len(text), 5))
        finally:
            sys.setprofile(None)
        assert sorted_out(events) == ("", text, [])
        return next(calls)

    assert calls_made(1000) < 11 * calls_made(100)
