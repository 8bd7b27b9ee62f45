"""What rows are answered with. The judges are the engine, the server and OpenAI's types."""

import json
import threading

import jsonschema
import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from rooftop import Engine
from rooftop.batch import answering, run
from rooftop.batch.requests import Options
from rooftop.batch.rows import Row

from ..engine.executors import eventually
from ..serve.servers import CHAT, HELLO, TEXT, ledger_engine, served
from .files import json_lines, questions, records_in, request


def test_requests_get_the_servers_replies(batch):
    rows = [
        request("chat", model="gpt-4o-mini", messages=HELLO, max_tokens=9, n=3, seed=4),
        request("scores", messages=HELLO, max_completion_tokens=5, logprobs=True, seed=5),
        request("texts", TEXT, prompt=["one", "two"], n=2, echo=True, seed=6),
        request("stream", TEXT, prompt=[5, 6, 7], stream=True, temperature=0, seed=7),
    ]
    status, said = batch.run(rows)
    assert status == 0
    assert "gpt-4o-mini" in said
    with served(ledger_engine()) as server:
        for row, record in zip(rows, records_in(batch.out), strict=True):
            assert (record["custom_id"], record["error"]) == (row["custom_id"], None)
            assert record["response"]["status_code"] == 200
            kind = ChatCompletion if row["url"] == CHAT else Completion
            ours = kind.model_validate(record["response"]["body"])
            body = row["body"] | {"model": "test", "stream": False}
            theirs = kind.model_validate(server.post(row["url"], **body))
            assert ours.choices == theirs.choices
            assert ours.usage.total_tokens == theirs.usage.total_tokens
            assert ours.model == str(batch.model)


def test_a_response_takes_the_limit_under_its_own_name(batch):
    (record,) = batch.records([request("a", "/v1/responses", input="hi")], "--max-tokens", 4)
    response = Response.model_validate(record["response"]["body"])
    assert (response.status, response.usage.output_tokens) == ("incomplete", 4)


@pytest.mark.parametrize("raw", [False, True])
def test_plain_rows_keep_their_fields_and_get_the_engines_answers(batch, raw):
    data = {"answer": "42", "model": "another", "choices": ["a", "b"], "reasoning": "so"}
    rows = [{"prompt": "hello", **data}, {"messages": HELLO}, {"prompt": HELLO}, {"prompt": [5, 6]}]
    records = batch.records(rows, "--max-tokens", 12, *["--raw"] * raw)
    with ledger_engine() as engine:
        prompts = "hello" if raw else HELLO, HELLO, HELLO, [5, 6]
        for row, record, prompt in zip(rows, records, prompts, strict=True):
            ours = record.pop("generation")
            theirs = engine.generate(prompt, max_tokens=12, temperature=1, seed=ours["seed"])
            assert (record, ours["text"]) == (row, theirs.text)
            assert ours["completion_tokens"] == len(theirs.token_ids)


def test_a_system_column_is_a_system_message(batch):
    chat = [{"role": "system", "content": "Be brief."}, *HELLO]
    rows = [{"system": "Be brief.", "prompt": "hello"}, {"messages": chat}, {"prompt": "hello"}]
    first, second, third = batch.answers(rows, "--temperature", 0, "--max-tokens", 9)
    assert first["text"] == second["text"] != third["text"]


def test_options_are_for_rows_that_give_none(batch):
    more = [{}, {"max_tokens": 2}, {"max_completion_tokens": 3}, {"max_tokens": None}, {"n": 2}]
    rows = [{"prompt": "a", "ignore_eos": True, "seed": 8} | fields for fields in more]
    answers = batch.answers(rows, "--max-tokens", 5)
    assert [answer["completion_tokens"] for answer in answers] == [5, 2, 3, 5, 10]
    assert answers[0]["seed"] == answers[4]["choices"][0]["seed"] == 8


@pytest.mark.parametrize(("option", "value"), [("max-tokens", 0), ("top-p", 2), ("stop", "")])
def test_a_bad_option_is_one_error(batch, option, value):
    status, said = batch.run(questions(3), f"--{option}", value)
    assert (status in (1, 2), batch.out.exists()) == (True, False)
    assert option in said.replace("_", "-")


def test_a_rows_seed_depends_on_the_option_and_the_row_alone(batch):
    def texts(rows, *options):
        return {r["id"]: r["generation"]["text"] for r in batch.records(rows, *options)}

    rows = [{"id": n, "prompt": "the same", "max_tokens": 12} for n in range(40)]
    whole = texts(rows)
    assert len(set(whole.values())) > 35
    assert texts(rows[:19:-1], "--max-sequences", 1) | texts(rows[:20]) == whole
    assert sum(whole[n] == text for n, text in texts(rows, "--seed", 1).items()) < 3
    assert len({answer["seed"] for answer in batch.answers([rows[0]] * 5)}) == 5


def test_bad_requests_get_errors_with_their_lines(batch):
    good = {"messages": HELLO, "max_tokens": 2}
    cases = [
        ('{"custom_id": "torn", "bo', "not JSON"),
        (request("a", **good), None),
        ("[1, 2]", "one JSON object"),
        (request("a", **good), "custom_id 'a' too"),
        (request(None, **good), "custom_id"),
        (request("b", "/v1/embeddings", input="x"), "url"),
        (request("c", **good, temperature=-1), "temperature"),
        (request("d", TEXT, prompt="x" * 4000), "too long"),
        (request("e", **good, best_of=3), "best_of"),
        (request("f", **good) | {"method": "GET"}, "POST"),
        ({"custom_id": "g", "prompt": "x"}, "body"),
        ('{"custom_id": "\\ud800"}', "not JSON"),
        ("[" * 100_000, "not JSON"),
        (request("h", **good), None),
    ]
    text = json_lines(row for row, _ in cases).replace("\n", "\n\n")
    status, said = batch.run(text.encode() + b'{"custom_id": "\xe9"}')
    assert status == 3
    assert "13 failed" in said
    assert "line 1:" in said
    causes = [*(cause for _, cause in cases), "not UTF-8"]
    for number, (cause, record) in enumerate(zip(causes, records_in(batch.out), strict=True)):
        assert (record["response"] is None) == bool(cause)
        if cause:
            error = BatchError.model_validate(record["error"])
            assert error.line == 2 * number + 1
            assert cause in error.message


def test_bad_plain_rows_keep_their_fields(batch):
    rows = [{"prompt": "a", "messages": HELLO}, {"id": 2}, {"prompt": ""}, {"prompt": ["a", "b"]}]
    rows += [{"prompt": 7}, {"prompt": "a", "top_p": "0,5"}, {"messages": "[{'role': 'user'}]"}]
    records = batch.records([*rows, *questions(1)], status=3)
    errors = [record.pop("generation").get("error") for record in records]
    assert [error and error["line"] for error in errors] == [1, 2, 3, 4, 5, 6, 7, None]
    assert [error["param"] for error in errors[3:7]] == ["prompt", "prompt", "top_p", "messages"]
    assert records[:-1] == rows


def test_odd_rows_stop_no_run(batch, monkeypatch):
    deep = [f'{{"prompt": "a", "x": {"[" * n}{"]" * n}}}' for n in (150, 199, 200, 201, 260)]
    twice, long = {"prompt": "a", "Prompt": "b"}, {"prompt": "a", "x": "9" * 5000}
    *_, failed, last = batch.answers([*deep, twice, long], "--max-tokens", 1, status=3)
    assert "given twice" in failed["error"]["message"]
    assert last["completion_tokens"] == 1
    monkeypatch.setattr("rooftop.batch.requests.read_chat", lambda *_: 1 / 0)
    failed, last = batch.answers([{"prompt": "a"}, {"prompt": [5], "max_tokens": 1}], status=3)
    assert (failed["error"]["code"], last["completion_tokens"]) == ("server_error", 1)


def test_a_step_that_fails_costs_only_its_rows(batch):
    def prepare(ledger):
        faults = iter([True])
        ledger.before_step = lambda: next(faults, False) and 1 / 0

    batch.prepare = prepare
    answers = batch.answers(questions(5), "--max-sequences", 1, status=3)
    assert [a["error"]["code"] for a in answers if "error" in a] == ["server_error"]


def test_it_keeps_every_place_taken_and_reads_only_so_far_ahead():
    """Rows of several samples would be preempted, if each were one call."""
    read, records, may_run = [], [], threading.Event()

    def rows():
        for n in range(1, 41):
            read.append(n - len(records))
            yield Row(n, n, {"prompt": f"row {n}", "n": 3, "max_tokens": 20}, str(n))

    with ledger_engine(sequences=4) as engine:
        ledger = engine._worker.executor
        ledger.before_step = may_run.wait
        answer = run.on_engine(engine, Options(name="test"))
        (thread := threading.Thread(target=answer, args=(rows(), False, records.append))).start()
        try:
            eventually(lambda: (stats := engine.stats()).running + stats.waiting == len(read) == 8)
        finally:
            may_run.set()
            thread.join()
        assert (len(records), max(read), ledger.widest, engine.stats().preemptions) == (40, 8, 4, 0)


def test_large_rows_are_opened_fewer_at_a_time(batch, monkeypatch):
    monkeypatch.setattr(answering, "OPEN_BYTES", 2000)
    assert len(batch.records([row | {"data": "x" * 1000} for row in questions(20)])) == 20
    assert batch.ledger.widest <= 2


def test_a_log_gets_the_rate_and_the_time_left(batch, monkeypatch):
    monkeypatch.setattr(run, "LOG_SECONDS", 0)
    _, said = batch.run(questions(4))
    assert " 2/4 [00:00<00:0" in said
    assert "tokens/s, 0 failed]" in said
    assert "cut off by max_tokens" in said


def test_a_real_model_keeps_to_the_schema_of_the_option_or_the_row(rooftop, saved_llama, tmp_path):
    schema, source, out = {"enum": ["yes", "no"]}, tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    source.write_text(json_lines([{"prompt": "a"}, {"prompt": "b", "regex": "[0-9]{3}"}]))
    options = "--json-schema", tmp_path / "schema.json", "--device", "cpu", "--kv-tokens", 4096
    status, _, said = rooftop("batch", source, "-o", out, "-m", saved_llama, *options)
    assert status == 0, said
    first, second = (record["generation"] for record in records_in(out))
    jsonschema.validate(json.loads(first["text"]), schema)
    with Engine.from_pretrained(saved_llama, "cpu") as engine:
        chat, seed = [{"role": "user", "content": "b"}], second["seed"]
        alone = engine.generate(chat, regex="[0-9]{3}", temperature=1, seed=seed)
    assert second["text"] == alone.text
