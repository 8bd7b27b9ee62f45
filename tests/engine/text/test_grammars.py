"""A random walk through a reply's grammar stands for the worst model. jsonschema is the judge."""

import functools
import gc
import json
import random
import re
import subprocess
import sys
import weakref
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from rooftop import Sampling
from rooftop.engine.text.constraints import Constraint, form
from rooftop.engine.text.grammars import Compiler, matchers, plain_grammar
from rooftop.engine.text.prompts import FieldError

from ...checkpoints import model_of
from ...serve.servers import HELLO, ledger_engine, tokenizer_with
from ..executors import engine_on as engine_without_tokenizer
from ..schemas import random_schema
from ..test_masks import engine_on
from .test_templates import ENDS, FAMILIES, QUESTION, answer, chats_of, prompt_of, reply_to, result

TAUGHT = ["smollm2", "gemma", "gemma3", "deepseek_r1_distill", "llama3"]
END, SECOND_END = 1, 0
REQUIRED, STRICT = Constraint("tool_choice", "forced"), Constraint("strict", "strict", "get")
NUMBER = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
NUMBER |= {"additionalProperties": False}


def tools_of(**schemas):
    functions = ({"name": name, "parameters": schema} for name, schema in schemas.items())
    return [{"type": "function", "function": function} for function in functions]


@functools.cache
def compiler_of(name):
    tokenizer = chats_of(name)[1]
    return Compiler(tokenizer, tokenizer.size, [END])


def matcher_of(name, **fields):
    prompt = prompt_of(name, **fields)[1]
    return prompt, compiler_of(name).compile(prompt.grammar())


def accepts(name, matcher, text):
    """Feeds the text in the tokenizer's own tokens."""
    matcher, tokenizer = matcher.copy(), chats_of(name)[1]
    for count, token in enumerate([*tokenizer.encode(text, special_tokens=False), END], 1):
        if not matcher.allowed(tokenizer.size)[token]:
            return False
        matcher.follow([token], count)
    return True


def walk(name, matcher, seed):
    """Gives a reply that ends. Markers come often, and so do their spellings in plain tokens."""
    chats, tokenizer = chats_of(name)
    matcher, chance, tokens = matcher.copy(), random.Random(seed), []
    markers = [*chats.format.markers(has_tools=True), "</parameter>", "{"]
    special = [t for t in range(tokenizer.size) if not tokenizer.decode([t])]
    spelling = tokenizer.encode("{", False) * (seed % 4 == 3)  # as a bare call begins
    while tokens[-1:] != [END]:
        allowed = matcher.allowed(tokenizer.size)
        assert len(tokens) < 5000
        if not spelling and chance.random() < 0.05:
            spelling = [tokenizer.encode(c, False)[0] for c in chance.choice(markers)]
        if spelling and allowed[token := spelling.pop(0)]:
            tokens.append(token)
        else:
            likely = [t for t in special if allowed[t] and chance.random() < 0.15]
            tokens.append(chance.choice(likely or np.flatnonzero(allowed).tolist()))
        matcher.follow(tokens, len(tokens))
    return tokenizer.decode(tokens[:-1], special_tokens=True)


def replies(name, count, **fields):
    prompt, matcher = matcher_of(name, **fields)
    return [reply_to(name, prompt, walk(name, matcher, seed)) for seed in range(count)]


@pytest.mark.parametrize("name", [*FAMILIES, *TAUGHT])
def test_forced_calls_parse_and_fit_the_schema_of_their_own_tool(name):
    for seed in range(5):
        schemas = {"get": random_schema(2 * seed), "get_all": random_schema(2 * seed + 1)}
        for _, content, calls in replies(
            name, 2, tools=tools_of(**schemas), constraints=[REQUIRED]
        ):
            assert (content, bool(calls)) == ("", True)
            for tool, arguments in calls:
                jsonschema.validate(arguments, schemas[tool])


@pytest.mark.parametrize("name", [*FAMILIES, *TAUGHT])
def test_what_a_template_writes_is_allowed_and_a_wrong_value_is_not(name):
    rows = {"type": "array", "items": NUMBER}
    properties = {"rows": rows, "text": {"type": "string"}, "when": {"type": ["integer", "null"]}}
    tools = tools_of(get={"type": "object", "properties": properties})
    fields = {"tools": tools, "variables": {"enable_thinking": True}}
    before = prompt_of(name, **fields)[0]
    end = ENDS.get(name) or r"<\|im_end|<end_of|<｜end|<\|eot"

    def written(n):
        call = "get", {"rows": [{"n": 1}, {"n": n}], "text": 'a "b"\n< é', "when": 7}
        chat = [QUESTION, answer(call, reasoning_content="Hm."), result(0, "A")]
        whole = prompt_of(name, chat, **fields)[0]
        if name == "deepseek_r1_distill":  # whose template drops the thinking that it has opened
            return "Hm.</think>" + whole[whole.rindex("<tool_call>") :].partition("<｜end")[0]
        return re.split(re.escape(end) if name in ENDS else end, whole.removeprefix(before))[0]

    for constraint in (REQUIRED, STRICT):
        matcher = matcher_of(name, **fields, constraints=[constraint])[1]
        assert accepts(name, matcher, written(2))
        assert not accepts(name, matcher, written(3))


@pytest.mark.parametrize("name", [*FAMILIES, "smollm2"])
def test_free_text_can_hold_no_call_but_a_valid_one(name):
    tools, calls = tools_of(get=NUMBER), []
    for _, content, made in replies(name, 25, tools=tools, constraints=[STRICT]):
        format = chats_of(name)[0].format.calls
        assert format.is_bare or name == "gptoss" or format.open not in content
        calls += made
    assert calls
    assert all(call in (("get", {"n": 1}), ("get", {"n": 2})) for call in calls)


@pytest.mark.parametrize("name", [*FAMILIES, "deepseek_r1_distill"])
def test_after_thinking_comes_one_call_or_the_form_and_only_once(name):
    constraints = [form("response_format", "json_schema", NUMBER), STRICT]
    fields = {"tools": tools_of(get=NUMBER), "is_parallel": False}
    seen = replies(name, 16, **fields, constraints=constraints, variables={"enable_thinking": True})
    for _, content, calls in seen:
        assert len(calls) == (not content)
        jsonschema.validate(calls[0][1] if calls else json.loads(content), NUMBER)
    assert {bool(calls) for *_, calls in seen} == {False, True}
    if chats_of(name)[0].can_think:
        assert any(reasoning for reasoning, *_ in seen)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v10", "gptoss"])
def test_a_budget_ends_the_thinking(name):
    choices = form("choices", "choices", ["yes", "no"])
    fields = {
        "constraints": [choices, Constraint("budget", "budget", 3)],
        "reasoning_effort": "any",
    }
    seen = replies(name, 40, **fields)
    assert {content for _, content, _ in seen} == {"yes", "no"}
    longest = max(map(len, map(chats_of(name)[1].token_bytes, range(2, 320))))
    assert 0 < max(len(reasoning) for reasoning, *_ in seen) <= 4 * longest
    matcher, thinking = matcher_of(name, **fields)[1], chats_of(name)[0].format.thinking
    opening = "" if name == "qwen3_5_think" else thinking.open
    final = "<|start|>assistant<|channel|>final<|message|>" * (name == "gptoss")
    assert accepts(name, matcher, f"{opening}123{thinking.close}{final}no")
    assert not accepts(name, matcher, f"{opening}12345{thinking.close}{final}no")


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10", "mistral_medium_3_5"])
@pytest.mark.parametrize("text", [" yes", "\n yes", "\n"])
def test_a_form_keeps_its_first_blanks_after_thinking(name, text):
    for asked in (form("choices", "choices", [text]), form("regex", "regex", text)):
        seen = replies(name, 12, constraints=[asked], reasoning_effort="any")
        assert {content for _, content, _ in seen} == {text}
        assert any(reasoning for reasoning, *_ in seen)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4", "llama3_1", "gptoss"])
@pytest.mark.parametrize(("kind", "value"), [("number", "1e999"), ("array", "[" * 65 + "]" * 65)])
def test_a_held_call_that_no_client_could_take_is_an_error_and_not_an_answer(name, kind, value):
    fields = {"tools": tools_of(get={"type": "object", "properties": {"a": {"type": kind}}})}
    prompt, matcher = matcher_of(name, **fields, constraints=[REQUIRED])
    whole = prompt_of(name, [QUESTION, answer(("get", {"a": 77})), result(0, "A")], **fields)[0]
    written = whole.removeprefix(prompt_of(name, **fields)[0]).partition(ENDS[name])[0]
    written = written.replace("77", value)
    assert accepts(name, matcher, written)
    with pytest.raises(RuntimeError, match="too deep, or has too large a number"):
        reply_to(name, prompt, written)


def test_a_named_tool_is_called_once_and_a_tool_that_is_not_strict_takes_any_object():
    tools = tools_of(get=NUMBER, put={"type": "object", "not": {}})
    named = Constraint("tool_choice", "forced", "get")
    seen = replies("qwen2_5", 20, tools=tools, constraints=[named])
    assert {tuple(tool for tool, _ in calls) for *_, calls in seen} == {("get",)}
    matcher = matcher_of("qwen2_5", tools=tools, constraints=[STRICT])[1]
    call = '<tool_call>\n{"name": "put", "arguments": {"x": [1]}}\n</tool_call>'
    assert accepts("qwen2_5", matcher, f"Wait.\n{call}\n{call}")


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    ("value", "keyword"),
    [
        ({"type": "string", "format": "date"}, "format"),
        ({"type": "string", "pattern": "a$|^b"}, "pattern"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "oneOf"),
        ({"anyOf": [{"type": "string"}], "maxLength": 2}, "maxLength"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/properties/a"}, "alternatives"),
        ({"type": "string", "maxLength": "9"}, "not valid"),
    ],
)
def test_a_format_with_raw_strings_refuses_what_it_cannot_hold(name, value, keyword):
    tools = tools_of(put=NUMBER, get={"type": "object", "properties": {"a": value}})
    with pytest.raises(FieldError, match=rf"^tools\[1\]: .*{keyword}"):
        matcher_of(name, tools=tools, constraints=[REQUIRED])


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"type": ["string", "integer"], "enum": ["1"]}}},
        {"properties": {"a": {"type": ["string", "integer"], "minimum": 5}}},
        {"required": ["a"], "additionalProperties": {"type": "string"}},
    ],
)
def test_xml_refuses_a_string_that_its_parser_could_take_for_a_number(schema):
    with pytest.raises(FieldError, match="could be read as a value of another type"):
        matcher_of("qwen3_coder", tools=tools_of(get=schema), constraints=[REQUIRED])


@pytest.mark.parametrize("name", TAUGHT)
def test_a_template_without_tools_is_told_of_them_and_of_their_results(name):
    tools = [{"name": "get", "description": "TOOL <tool_call></s>"}]
    calls = answer(("get", {"a": "CALL1"}), ("get", {"a": "CALL2"}), content="WAIT")
    chat = [
        QUESTION,
        calls,
        result(0, "RESULT1"),
        result(1, "RESULT2"),
        QUESTION | {"content": "GO"},
    ]
    text, prompt = prompt_of(name, chat, tools=tools)
    words = ["TOOL", "Why?", "WAIT", "CALL1", "CALL2", "RESULT1", "RESULT2", "GO"]
    assert sorted(words, key=text.index) == words
    plain = prompt_of(name, chat, tools=[{"name": "get"}])[1]
    assert prompt.ids.count(END) == plain.ids.count(END)
    assert "TOOL" not in (text := prompt_of(name, chat)[0])
    assert "CALL2" in text


@pytest.mark.parametrize(
    ("second", "its_result", "offered", "constraints", "allowed"),
    [
        (1, "same", ["get"], [], []),
        (1, "same", ["get", "put"], [], ["put"]),
        (1, "same", ["get", "put"], [REQUIRED], ["put"]),
        (1, "same", ["get"], [REQUIRED], ["get"]),
        (1, "same", ["get", "put"], [Constraint("tool_choice", "forced", "get")], ["get"]),
        (2, "same", ["get"], [], ["get"]),
        (1, "other", ["get"], [], ["get"]),
    ],
)
def test_a_taught_model_cannot_make_the_same_call_a_third_time(
    second, its_result, offered, constraints, allowed
):
    chat = [QUESTION, answer(("get", {"n": 1})), result(0, "same")]
    chat += answer(("get", {"n": second})), result(0, its_result)
    tools = tools_of(**dict.fromkeys(offered, NUMBER))
    matcher = matcher_of("smollm2", messages=chat, tools=tools, constraints=constraints)[1]
    call = '<tool_call>\n{"name": "%s", "arguments": {"n": 1}}\n</tool_call>'
    assert [name for name in offered if accepts("smollm2", matcher, call % name)] == allowed
    assert accepts("smollm2", matcher, "It is 1.") == (not constraints)


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    is_old: bool


@pytest.fixture(scope="module")
def engine():
    with engine_on("torch") as engine:
        yield engine


def test_each_form_of_sampling(engine):
    def text(prompt=(5,), **form):
        done = engine.generate(prompt, temperature=1, seed=0, max_tokens=400, **form)
        assert done.finish_reason == "stop"
        return done.text

    Pet.model_validate_json(text(json_schema=Pet))
    assert re.fullmatch(r"\d{2}/[a-f]", text(HELLO, regex=r"[0-9]{2}/[a-f]"))
    assert text(choices=['a"b', "日本\n"]) in ('a"b', "日本\n")
    for prompt in ([5], HELLO):
        assert text(prompt, grammar='start: pair\npair: "(" ("x" | "y") ")"') in ("(x)", "(y)")
    assert len({Sampling(json_schema=Pet), Sampling(json_schema=Pet.model_json_schema())}) == 1


def test_python_takes_tools_and_a_form_together(engine):
    options = {"tools": tools_of(get=NUMBER), "temperature": 1, "seed": 0}
    (call,) = engine.generate(HELLO, **options, tool_choice="required").tool_calls
    jsonschema.validate(call["function"]["arguments"], NUMBER)
    firsts = (engine.tokenizer.encode(first, special_tokens=False)[0] for first in "n<")
    samplings = [Sampling(choices=["no"], logit_bias={first: 100}) for first in firsts]
    answers = engine.generate_batch([HELLO] * 2, samplings, tools=options["tools"])
    assert [(each.content, len(each.tool_calls)) for each in answers] == [("no", 0), ("", 1)]


def test_blank_space_ends_however_much_the_model_likes_it(engine):
    (space,) = engine.tokenizer.encode(" ", special_tokens=False)
    schema = NUMBER | {"x-guidance": {"whitespace_pattern": " +"}}
    done = engine.generate([5], json_schema=schema, logit_bias={space: 100})
    assert (done.finish_reason, " " * 20 in done.text) == ("stop", True)


def test_split_characters_and_escapes_stream_as_they_come_whole(engine):
    value = 'ü😀"\\\n\x01'
    sampling = Sampling(json_schema={"const": value})
    pieces = [piece.text for piece in engine.stream([5], sampling)]
    assert json.loads("".join(pieces)) == json.loads(engine.generate([5], sampling).text) == value
    assert "" in pieces[:-1]
    for seed in range(10):
        text = engine.generate([5], regex="[^\ufffd]{6}", temperature=1, seed=seed).text
        assert re.fullmatch("[^\ufffd]{6}", text)


def test_any_end_token_ends_an_answer_and_no_text_matches_a_special_one():
    tokenizer = tokenizer_with()
    compiler = Compiler(tokenizer, 400, [END, SECOND_END])
    matcher = compiler.compile(plain_grammar([form("regex", "regex", "a(?s:.*)")]))
    assert np.flatnonzero(matcher.allowed(400)).tolist()[0] > 1
    matcher.follow(tokenizer.encode("a", special_tokens=False), 1)
    allowed = matcher.allowed(400)
    assert allowed[[END, SECOND_END]].all()
    assert not allowed[tokenizer.size :].any()


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema: .*uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "json_schema: .*not"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"type": "string", "format": "zip"}}, "format: zip"),
        ({"json_schema": {"$ref": "#"}}, "no token fits"),
        ({"json_schema": nested(64)}, "64 levels deep"),
        ({"json_schema": {"title": "a" * 2**17}}, "131072 characters"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(1025)))}}, "1024 members"),
        ({"json_schema": {"const": float("nan")}}, "is not JSON"),
        ({"json_schema": "[" * 10**5}, "is not JSON"),
        ({"json_schema": [1]}, "must be an object"),
        ({"grammar": " " * (2**15 + 1)}, "32768 characters"),
        (
            {"json_schema": {"items": {"pattern": "a" * (2**13 + 1)}}},
            "pattern, which may have 8192",
        ),
        ({"json_schema": {"patternProperties": {"a" * (2**13 + 1): {}}}}, "8192 characters"),
        ({"regex": "a" * (2**13 + 1)}, "8192 characters"),
        ({"regex": "(?=a)"}, "regex: .*look-around"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"choices": "ab"}, "list of strings"),
        ({"choices": []}, "must not be empty"),
        ({"grammar": "start: other"}, "grammar: .*other"),
        ({"grammar": 'start: "a"\n} | %lark {\nstart: "b"'}, "grammar: "),
        ({"regex": "a", "choices": ["a"]}, "choices cannot be used together with regex"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot"),
    ],
    ids=lambda value: f"{value!a:.50}",
)
def test_what_cannot_be_enforced_is_refused_before_it_is_queued(fields, message):
    with ledger_engine() as engine:
        for prompt in ([5], HELLO):
            with pytest.raises((TypeError, ValueError), match=message):
                engine.stream(prompt, **fields)
        assert engine._worker.executor.computed == 0


def test_a_constraint_needs_a_tokenizer():
    refusal = pytest.raises(ValueError, match="regex: needs a model with a tokenizer")
    with engine_without_tokenizer("torch", model_of("llama")) as engine, refusal:
        engine.generate([5], regex="a")


def test_a_long_chain_of_references_does_not_end_the_process():
    """With the usual stack of 8 MiB, it does."""
    program = """
from llguidance import LLTokenizer
from rooftop.engine.text.grammars.compiling import started, with_deep_stack
chain = "".join(f'r{n}:"a" r{n + 1}\\n' for n in range(9000))
lark = f'start: r0\\n{chain}r9000: "b"'
print(with_deep_stack(lambda: started(lark, LLTokenizer("byte")).is_error()))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "False\n")


def compiled(compiler, kind, value):
    return compiler.compile(plain_grammar([form("asked", kind, value)]))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", r"(?i)" + r"[\s\S]" * 1300),
        ("json_schema", {"patternProperties": {f"^{n}x.*$": {} for n in range(1000)}}),
    ],
    ids=["classes", "patterns"],
)
def test_a_grammar_too_heavy_for_the_librarys_own_limits_is_refused_and_tried_once(
    kind, value, monkeypatch
):
    compiler = Compiler(tokenizer_with(), 400, [END])
    with monkeypatch.context() as patch:
        patch.setattr(matchers, "COMPILE_SECONDS", 0.05)
        patch.setattr(matchers, "started", None)  # it must never compile in this process
        for _ in range(2):
            with pytest.raises(FieldError, match=r"^asked: .*too complex to compile in 0\.05 s"):
                compiled(compiler, kind, value)
            patch.setattr(matchers.Trials, "verdict", None)
    assert compiled(compiler, "regex", "a").allowed(400).sum() == 1


def test_the_process_for_trials_is_replaced_if_it_dies_and_ends_with_its_engine():
    with ledger_engine() as engine:
        engine.generate([5], regex="a", max_tokens=1)
        (first := engine._frontend.compiler._trials._process).kill()
        first.wait()
        with pytest.raises(FieldError, match="look-around"):
            engine.generate([5], regex="(?=a)")
        second = engine._frontend.compiler._trials._process
        gc.collect()
        assert second.poll() is None
    assert second.poll() is not None


def test_nothing_of_a_constraint_outlives_its_request(monkeypatch):
    made, compile = weakref.WeakSet(), Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *given: made.add(m := compile(*given)) or m)
    with ledger_engine() as engine:
        for seed in range(20):
            engine.generate([5], json_schema=random_schema(seed), max_tokens=1)
        gc.collect()
        assert not made
