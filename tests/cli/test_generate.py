import io
import json
import re

import pytest

from rooftop import Engine
from rooftop.cli.terminal import write

from ..emulator import KERNELS
from ..engine.executors import TARGETS
from ..engine.test_adapters import with_lora
from ..serve.servers import ledger_engine


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def answer(saved_llama):
    with Engine.from_pretrained(saved_llama) as engine:
        yield lambda prompt, **fields: engine.generate(prompt, max_tokens=8, **fields).text


def test_generate_applies_the_template_unless_raw(rooftop, saved_llama, answer):
    command = "generate", "the fox", "--model", saved_llama, "--max-tokens", 8
    status, out, err = rooftop(*command)
    assert (status, out) == (0, answer([user("the fox")]) + "\n")
    figures = (
        r"\[(PyTorch|CUDA kernel) on .*, first token in \d+ ms, 8 tokens at [\d.]+ tokens/s.*\]"
    )
    assert re.fullmatch(figures, err.splitlines()[-1])
    assert out != rooftop(*command, "--raw")[1] == answer("the fox") + "\n"


def test_generate_holds_the_answer_to_a_schema(rooftop, saved_llama, tmp_path):
    command = "generate", "the fox", "-m", saved_llama, "--json-schema", tmp_path / "schema.json"
    assert "schema.json" in rooftop(*command)[2]
    for schema, expected in (('{"const": [1]}', 0), ('{"not": {}}', 1), ("{", 1)):
        (tmp_path / "schema.json").write_text(schema)
        status, out, err = rooftop(*command)
        assert status == expected
        assert "json_schema" in err if status else json.loads(out) == [1]


def test_generate_without_a_template_from_standard_input(rooftop, folder, answer):
    (folder / "chat_template.jinja").unlink()
    options = "--max-tokens", 8, "--temperature", 2, "--top-k", 9, "--seed", 3
    _, out, err = rooftop("generate", "-", "-m", folder, *options, stdin="\ufeffthe\r\nfox")
    assert out == answer("the\nfox", temperature=2, top_k=9, seed=3) + "\n"
    assert "seed 3" in err
    assert "has no chat template" in rooftop("chat", "-m", folder)[2]


def test_chat_remembers_clears_and_survives_a_long_message(rooftop, saved_llama, answer):
    lines = ["one", "", "/help", "z" * 999, "two", "/clear", "two", "/exit", "unread"]
    options = "--model", saved_llama, "--max-tokens", 8, "--max-context", 200
    status, out, err = rooftop("chat", *options, stdin="\n".join(lines))
    first = answer([user("one")])
    second = answer([user("one"), {"role": "assistant", "content": first}, user("two")])
    assert (status, out) == (0, f"{first}\n{second}\n{answer([user('two')])}\n")
    assert "exceed max_context=200. That message was not added" in err


@pytest.mark.parametrize("command", [["generate", "2+2?"], ["chat"]])
def test_thinking_between_special_tokens_stays_apart_from_the_answer(rooftop, monkeypatch, command):
    engine, reply = (
        ledger_engine(special=("<|channel>", "<channel|>")),
        "<|channel>thought\nplan<channel|>Four.",
    )
    engine._worker.executor.script = [*engine.tokenizer.encode(f"<s>{reply}", False), 1]
    monkeypatch.setattr(Engine, "from_pretrained", lambda *_, **__: engine)
    assert rooftop(*command, "-m", "any", stdin="2+2?")[:2] == (0, f"{reply}\n")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["hi", "-m", "./[red]nowhere"], "there is no folder './[red]nowhere'"),
        (["hi", "-m", ".", "--top-p", 2], "top_p must be from 0 to 1, not 2.0"),
        (["", "-m", "."], "the prompt is empty"),
    ],
)
def test_an_error_is_one_line(rooftop, arguments, named):
    assert rooftop("generate", *arguments) == (1, "", f"rooftop: {named}\n")


def test_a_terminal_gets_no_control_characters_and_a_pipe_gets_the_text():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal, pipe, narrow = Terminal(), io.StringIO(), io.TextIOWrapper(io.BytesIO(), "ascii")
    for stream in (terminal, pipe, narrow):
        write("é\x1b[2J\n", stream)
    assert (terminal.getvalue(), pipe.getvalue()) == ("é\\x1b[2J\n", "é\x1b[2J\n")
    assert narrow.buffer.getvalue() == b"\\xe9\x1b[2J\n"


def test_a_revision_and_a_template_file(rooftop, hub, folder, answer, tmp_path):
    commit = hub.publish("lab/model", folder, "v1")
    template = tmp_path / "mine.jinja"
    template.write_text("<s>Q: {{ messages[0].content }}\nA:", "utf-8-sig", newline="\r\n")
    options = "-m", "lab/model", "--revision", "v1", "--chat-template", template
    _, out, err = rooftop("generate", "the fox", *options, "--max-tokens", 8)
    assert out == answer("Q: the fox\nA:") + "\n"
    assert f"Using commit {commit}" in err


def test_an_adapter(rooftop, saved_llama, answer, tmp_path):
    with_lora("llama3", target_modules="all-linear", lora_alpha=64).save_pretrained(tmp_path)
    with Engine.from_pretrained(saved_llama, adapter=tmp_path) as engine:
        expected = engine.generate("the fox", max_tokens=8).text
    options = "-m", saved_llama, "--adapter", tmp_path, "--raw", "--max-tokens", 8
    assert (
        rooftop("generate", "the fox", *options)[1] == expected + "\n" != answer("the fox") + "\n"
    )


@pytest.mark.parametrize("where", KERNELS)
def test_drafts_change_only_the_last_line(where, rooftop, saved_llama, monkeypatch, tmp_path):
    monkeypatch.setattr("rooftop.engine.engine.choose_target", lambda device: TARGETS[where]())
    (schema := tmp_path / "forced.json").write_text('{"const": "abcdefghijkl"}')
    command = "generate", "x", "--raw", "-m", saved_llama, "--json-schema", schema
    (_, plain, facts), (_, drafted, more) = (
        rooftop(*command, "--drafter", "none"),
        rooftop(*command),
    )
    assert (drafted, json.loads(plain)) == (plain, "abcdefghijkl")
    assert "drafts" not in facts
    assert re.search(r", [1-9]\d* of \d+ drafts accepted", more)
    assert "not 'eagle'" in rooftop(*command, "--drafter", "eagle")[2]
