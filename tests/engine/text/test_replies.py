"""The parser of replies, on examples and on replies made at random from troublesome parts."""

import itertools
import json
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rooftop.engine.text.replies import (
    Arguments,
    Call,
    CallEnd,
    Reasoning,
    ReplyFormat,
    ReplyParser,
    Text,
)
from rooftop.engine.text.replies.formats import (
    BARE_JSON,
    GEMMA_CALL,
    GEMMA_CHANNEL,
    HARMONY,
    MISTRAL_CALL,
    MISTRAL_THINK,
    PHI_LIST,
    TAGGED_JSON,
    TAGGED_XML,
    THINK_TAGS,
)
from rooftop.engine.text.replies.signatures import signature_of

TAGGED, BARE = ReplyFormat(THINK_TAGS, TAGGED_JSON), ReplyFormat(calls=BARE_JSON)
GEMMA, XML = ReplyFormat(GEMMA_CHANNEL, GEMMA_CALL), ReplyFormat(THINK_TAGS, TAGGED_XML)
MISTRAL, PHI = ReplyFormat(MISTRAL_THINK, MISTRAL_CALL), ReplyFormat(calls=PHI_LIST)
TOOLS = {"weather": {"city": frozenset({str})}}
TROMSO, NICE = ("weather", '{"city": "Tromsø"}'), ("weather", '{"city": "Nice"}')
QUOTING = "weather", r'{"note": "say \"</tool_call>\" \\", "n": 0.12345678901234567890}'


def tagged(call):
    return f'<tool_call>\n{{"name": "{call[0]}", "arguments": {call[1]}}}\n</tool_call>'


def bare(call):
    return f'{{"name": "{call[0]}", "parameters": {call[1]}}}'


def xml(value, key="city", name="weather"):
    parameter = f"<parameter={key}>\n{value}\n</parameter>"
    return f"<tool_call>\n<function={name}>\n{parameter}\n</function>\n</tool_call>"


def gemma(arguments):
    return f"<|tool_call>call:weather{arguments}<tool_call|>".replace("'", '<|"|>')


def city(value):
    return "", "", [("weather", json.dumps({"city": value}))]


ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
TO_WEATHER = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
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
    (TAGGED, f'<tool_call>{{"arguments": {NICE[1]}, "name": "weather"}}', city("Nice")),
    (TAGGED, tagged(("weather", json.dumps({"city": "😀"}))), city("😀")),
    (XML, f"<think>Hm.</think>So.\n{xml('Tromsø')}\n{xml('Nice')}", ("Hm.", "So.", [TROMSO, NICE])),
    (XML, xml("\n  indented\n"), city("\n  indented\n")),
    (XML, xml('a\n</parameter>\n"b"</tool_call>'), city('a\n</parameter>\n"b"</tool_call>')),
    (XML, "<tool_call><function=weather><parameter=city>7</parameter></function>", city("7")),
    (GEMMA, gemma("{city: 'a\\\"}<tool_call|>'}"), city('a\\"}<tool_call|>')),
    (GEMMA, gemma("{city: [None, {'a': true}, -1.5]}"), city([None, {"a": True}, -1.5])),
    (MISTRAL, f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]weather[ARGS]{NICE[1]}", ("Hm.", "So.", [NICE])),
    (MISTRAL, f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{NICE[1]}", city("Nice")),
    (MISTRAL, f'[TOOL_CALLS] [{bare(NICE)[:-1]}, "id": "a"}}, {bare(NICE)}]', ("", "", [NICE] * 2)),
    (PHI, f"<|tool_call|>[{bare(NICE)}]<|/tool_call|>", city("Nice")),
    (HARMONY, f"{ANALYSIS}Hm.{NEXT}<|channel|>final<|message|>Four.", ("Hm.", "Four.", [])),
    (HARMONY, f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}<|channel|>fin", ("A\n\nB", "", [])),
    (
        HARMONY,
        f"<|channel|>commentary<|message|>So.{NEXT}{TO_WEATHER}{NICE[1]}",
        ("", "So.", [NICE]),
    ),
    (HARMONY, f" to=functions.weather<|channel|>commentary json<|message|>{NICE[1]}", city("Nice")),
    (HARMONY, "<|channel|>analysis to=python<|message|>1 + 1", ("", "to=python 1 + 1", [])),
    (HARMONY, TO_WEATHER + '{"city": "Ni', ("", 'to=functions.weather {"city": "Ni', [])),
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
    (TAGGED, tagged(("weather", '{"a": 1,}'))),
    (TAGGED, tagged(("weather", '{"a": "two\nlines"}'))),
    (TAGGED, tagged(("weather", '"[]"'))),
    (XML, xml("Nice", name="not_offered")),
    (XML, xml("Nice").partition("</function>")[0]),
    (GEMMA, gemma("{city:Nice}")),
    (MISTRAL, "[TOOL_CALLS] comes before [ARGS]."),
    (PHI, "<|tool_call|>[]<|/tool_call|>"),
    (HARMONY, "No header, only text."),
]

PARTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|channel>thought", "<channel|>"]
PARTS += [tagged(NICE), tagged(QUOTING), tagged(("other", "{}")), bare(TROMSO), *'{}"\\<; \n', "é"]
REPLIES = st.lists(st.sampled_from(PARTS), max_size=8).map("".join)
CUTS = st.lists(st.integers(0, 200), max_size=40)


def parse(format, text, cuts=(), prompt="", tools=TOOLS, **options):
    parser, edges = ReplyParser(format, prompt, tools, **options), [0, *sorted(cuts), None]
    return [e for a, b in itertools.pairwise(edges) for e in parser.feed(text[a:b], b is None)]


def calls_in(events, is_whole=True):
    calls = []
    for event in events:
        if type(event) is Call:
            name, arguments = event.name, ""
        elif type(event) is Arguments:
            arguments += event.text
        elif event == CallEnd(is_whole):
            calls.append((name, arguments))
    return calls


def sorted_out(events):
    reasoning, content = (
        "".join(event.text for event in events if type(event) is kind) for kind in (Reasoning, Text)
    )
    return reasoning, content, calls_in(events)


@given(cuts=CUTS)
@settings(max_examples=30)
def test_the_examples_split_in_the_same_way_however_they_arrive(cuts):
    for format, text, expected in SPLIT + [(f, text, ("", text, [])) for f, text in UNCHANGED]:
        for each in (cuts, range(len(text)) if len(cuts) < 2 else ()):
            for previews in (False, True):
                assert sorted_out(parse(format, text, each, previews=previews)) == expected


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
        if type(event) is Text:
            return tight(event.text)
        call = f'{{"name":"weather","(arguments|parameters)":{tight(event.text)}}};*'
        return call if format is BARE else f"(<tool_call>)?{call}(</tool_call>)?"

    reasoning, _, calls = sorted_out(events)
    pattern = "".join(spelling(event) for event in events if type(event) in (Text, Arguments))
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
        (BARE, TOOLS, "It"),
        (BARE, (), "{"),
        (TAGGED, TOOLS, "A <tool_call> is"),
        (TAGGED, (), "A <tool_call>"),
    ):
        assert sorted_out(ReplyParser(format, "", tools).feed(text)) == ("", text, [])


EXAMPLES = [(f, text) for f, text, _ in SPLIT] + UNCHANGED


@given(example=st.sampled_from(EXAMPLES), damage=st.data(), cuts=CUTS)
@settings(max_examples=400)
def test_previews_add_only_calls_that_no_client_can_take_for_whole(example, damage, cuts):
    format, text = example
    start = damage.draw(st.integers(0, len(text)))
    text = text[:start] + damage.draw(st.sampled_from(["", text[start + 1 :], text, '"', "}"]))
    plain, previewed = parse(format, text), parse(format, text, cuts, previews=True)
    assert sorted_out(previewed) == sorted_out(plain)
    assert not calls_in(plain, is_whole=False)
    letters = {Call: "(", Arguments: "a", CallEnd: ")"}
    assert re.fullmatch(r"(t|\(a+\))*", "".join(letters.get(type(e), "t") for e in previewed))
    for _, arguments in calls_in(plain):
        assert isinstance(json.loads(arguments), dict)
    for _, arguments in calls_in(previewed, is_whole=False):
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (TAGGED, tagged(NICE)),
        (BARE, bare(NICE)),
        (XML, xml("Nice")),
        (GEMMA, gemma("{city: 'Nice'}")),
        (MISTRAL, f"[TOOL_CALLS]weather[ARGS]{NICE[1]}"),
        (PHI, f"<|tool_call|>[{bare(NICE)}]"),
        (HARMONY, TO_WEATHER + NICE[1]),
    ],
)
def test_arguments_are_previewed_as_they_come(format, text):
    parser, (start, _, rest) = ReplyParser(format, "", TOOLS, previews=True), text.partition("ic")
    assert parser.feed(start) == [Call("weather"), Arguments('{"city": "N')]
    assert parser.feed("ic") == [Arguments("ic")]
    assert parser.feed(rest, is_last=True) == [Arguments('e"}'), CallEnd()]


@pytest.mark.parametrize("previews", [False, True])
def test_only_the_first_call_is_kept_unless_calls_may_be_parallel(previews):
    for format, text in (
        (TAGGED, tagged(NICE) + tagged(TROMSO)),
        (BARE, bare(NICE) + bare(TROMSO)),
    ):
        events = parse(format, text, range(len(text)), is_parallel=False, previews=previews)
        assert (sorted_out(events), events[-1]) == (city("Nice"), CallEnd())


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "string"}, {"7": "7", "null": "null", '"a"': '"a"'}),
        ({"type": "integer"}, {" 7": 7, "seven": "seven"}),
        ({"type": ["string", "null"]}, {"None": None, "nullify": "nullify", "7": "7"}),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, {"7": 7, "true": "true"}),
        ({"$ref": "#/$defs/zip"}, {"7": "7"}),
        ({"$ref": "#/$defs/cycle"}, {"7": 7}),
        (True, {"True": True, '{"a": [1]}': {"a": [1]}, "NaN": "NaN", '"a"': '"a"', "": ""}),
    ],
)
def test_a_raw_value_gets_its_type_from_the_schema(schema, values):
    named = {"zip": {"enum": ["7", "8"]}, "cycle": {"anyOf": [{"$ref": "#/$defs/cycle"}] * 9}}
    signature = signature_of({"parameters": {"properties": {"city": schema}, "$defs": named}})
    for raw, value in values.items():
        assert sorted_out(parse(XML, xml(raw), tools={"weather": signature})) == city(value)


@pytest.mark.parametrize(
    ("format", "part"),
    [
        *((TAGGED, p) for p in ('<tool_call>{"', "<tool_call>{[", "<tool_call> ", " ", "\\")),
        (XML, "<tool_call><function=weather><parameter=city>"),
        (GEMMA, "<|tool_call>call:weather{a:[[["),
    ],
)
def test_the_work_grows_no_faster_than_the_reply(format, part):
    def calls_made(count):
        text, calls = '<tool_call>{"' + part * count, itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            events = parse(format, text, range(0, len(text), 5), previews=True)
        finally:
            sys.setprofile(None)
        assert sorted_out(events) == ("", text, [])
        return next(calls)

    assert calls_made(1000) < 11 * calls_made(100)
