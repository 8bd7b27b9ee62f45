"""Files as people save them give the clean file's answers, or an error that names the cause."""

import csv
import datetime
import io
import json
import math
import string

import pandas
import pyarrow.parquet
import pytest

from rooftop.batch import readers

from ..serve.servers import HELLO
from .files import json_lines, questions

ROWS = [
    {"id": 1, "prompt": 'Say "a, b; c"\nand\tmore \u2028 é 漢', "max_tokens": 7},
    {"id": 2, "prompt": "123", "max_tokens": None},
    {"id": 3, "prompt": " <|end|> ", "max_tokens": 4},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
LIMIT = "--max-tokens", 9


def table(rows=ROWS, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


SAVED = {
    "bom and crlf.jsonl": "\ufeff" + LINES.replace("\n", "\r\n"),
    "blank lines.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "no last end.json": LINES.rstrip(),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "spellings.jsonl": LINES.replace("prompt", "Prompt").replace("max_tokens", "maxTokens"),
    "pandas.jsonl": LINES.replace("null", "NaN"),
    "plain.csv": table(),
    "excel.CSV": "\ufeff" + table(delimiter=";").replace("\n", "\r\n") + ";;\r\n",
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "titled.csv": "Questions\n\n" + table().replace("prompt,max_tokens", " PROMPT ,Max Tokens"),
    "floats.csv": table([row | {"id": float(row["id"])} for row in ROWS]),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "tabs.tsv": table(delimiter="\t"),
    "rows.parquet": parquet(ROWS),
    "unmarked text.parquet": parquet([row | {"prompt": row["prompt"].encode()} for row in ROWS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_way_a_file_was_saved_changes_no_answer(batch, name):
    assert batch.answers(SAVED[name], *LIMIT, name=name) == batch.answers(LINES, *LIMIT)


def test_tables_hold_chats(batch):
    named = [{"role": "user", "content": "a", "name": "asker"}]
    rows = [{"messages": named}, {"messages": [{"role": "user", "content": "b"}]}]
    expected = batch.records(rows, *LIMIT)
    assert batch.records(parquet(rows), *LIMIT, name="in.parquet") == expected
    cells = [{"messages": json.dumps(row["messages"])} for row in rows]
    greedy = *LIMIT, "--temperature", 0
    texts = [answer["text"] for answer in batch.answers(rows, *greedy)]
    assert [a["text"] for a in batch.answers(table(cells), *greedy, name="in.csv")] == texts


def test_cells_hold_lists_as_json_and_never_as_python_prints_them(batch):
    rows = [{"prompt": HELLO, "stop": stop} for stop in ([], list(string.ascii_letters[:16]))]
    cells = [{name: json.dumps(value, indent=1) for name, value in row.items()} for row in rows]
    assert batch.answers(table(cells), *LIMIT, name="in.csv") == batch.answers(rows, *LIMIT)
    printed = [
        {"prompt": "a", "messages": "", "stop": ["a", "b"]},
        {"prompt": HELLO},
        {"messages": HELLO},
    ]
    errors = [a["error"] for a in batch.answers(table(printed), name="in.csv", status=3)]
    assert [error["param"] for error in errors] == ["stop", "prompt", "messages"]
    assert all("json.dumps" in error["message"] for error in errors)


@pytest.mark.parametrize(("name", "more"), [("in.jsonl", ""), ("in.csv", " Grade this talk.")])
def test_a_prompt_that_quotes_a_chat_is_text(batch, name, more):
    row = {"prompt": (text := json.dumps(HELLO) + more), "seed": 1}
    expected = batch.answers([{"messages": [{"role": "user", "content": text}], "seed": 1}], *LIMIT)
    assert batch.answers(table([row]) if more else [row], *LIMIT, name=name) == expected


def test_a_blank_or_nan_cell_gives_no_value(batch):
    rows = [{"prompt": "a", "ignore_eos": "TRUE", "max_tokens": n} for n in (" ", "NaN", " 3")]
    answers = batch.answers(table(rows), *LIMIT, name="in.csv")
    assert [answer["completion_tokens"] for answer in answers] == [9, 9, 3]


def test_a_mails_body_is_no_request(batch):
    rows = [{"body": "Dear all", "prompt": ""}, {"body": "Dear you", "prompt": "a"}]
    answers = batch.answers(rows, *LIMIT, status=3)
    assert ["text" in answer for answer in answers] == [False, True]


def test_a_cell_that_python_cannot_hold_fails_its_row_alone(batch):
    days = pyarrow.array([0] * 70 + [2**31 - 1, 0], pyarrow.date32())
    columns = {"prompt": [b"\xff", *[b"a"] * 71], "day": days}
    pyarrow.parquet.write_table(pyarrow.table(columns), batch.folder / "in.parquet")
    answers = batch.answers(None, "--max-tokens", 1, name="in.parquet", status=3)
    errors = {a["error"]["line"]: a["error"]["message"].split()[2] for a in answers if "error" in a}
    assert (len(answers), errors) == (72, {1: "'prompt'", 71: "'day'"})


def test_a_column_of_pandas_own_type_is_read_as_it_is_stored(batch):
    months = pandas.period_range("1970-03", periods=1, freq="M")
    pandas.DataFrame({"prompt": ["a"], "month": months}).to_parquet(batch.folder / "in.parquet")
    (record,) = batch.records(None, *LIMIT, name="in.parquet")
    assert record["month"] == 2


def test_parquets_other_types_become_json(batch):
    row = {"prompt": "a", "day": datetime.date(2024, 1, 2), "blob": b"\x00\x01\x02", "x": math.nan}
    (record,) = batch.records(parquet([row]), *LIMIT, name="in.parquet")
    assert (record["day"], record["blob"], record["x"]) == ("2024-01-02", "AAEC", None)


def test_a_single_columns_commas_are_text(batch):
    records = batch.records('prompt\none, two\n"three, four"\n', *LIMIT, name="in.csv")
    assert [record["prompt"] for record in records] == ["one, two", "three, four"]


def test_bad_rows_of_a_table_name_their_lines(batch):
    content = b'id,prompt\n1,"two\nlines"\n2,a comma, unquoted\n\n3,caf\xe9\n4,fine\n'
    records = batch.records(content, *LIMIT, name="in.csv", status=3)
    assert [r["generation"].get("error", {}).get("line") for r in records] == [None, 4, 6, None]
    assert records[1]["column 3"] == " unquoted"


def test_a_line_beyond_the_limit_fails_alone(batch, monkeypatch):
    monkeypatch.setattr(readers, "MAX_BODY_BYTES", 100)
    answers = batch.answers([{"prompt": "x" * 450}, *questions(1)], status=3)
    assert [answer.get("error", {}).get("line") for answer in answers] == [1, None]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.jsonl", None, "does not exist"),
        ("in.jsonl", "\n\n", "has no rows"),
        ("in.jsonl", json_lines([{"question": "a"}]), "its fields are ['question']"),
        ("in.json", json.dumps(ROWS), "one JSON object"),
        ("in.txt", table(), "not named .csv"),
        ("in.jsonl", json_lines([ROWS[0], {"generation": 1}]), "line 2: the row has a field"),
        ("in.jsonl", json_lines([{"generation": 1}, ROWS[0]]), "line 1: the row has a field"),
        ("in.jsonl", LINES.encode("utf-16")[:-1], "in.jsonl begins as utf-16"),
        ("in.csv", "prompt,réponse\na,b\n".encode("cp1252"), "line 1: the header is not UTF-8"),
        ("in.parquet", parquet([{"prompt": "a", "prompt ": "b"}]), "the same name"),
        ("in.csv", "id,question\n1,a\n", "no header"),
        ("in.csv", "prompt,prompt\na,b\n", "the same name"),
        ("in.csv", 'id,prompt\n1,a\n2,"open\n3,c\n', "line 3: its quoting is broken"),
        ("in.parquet", parquet(ROWS)[:-20], "cannot be read as Parquet"),
    ],
    ids=range(14),
)
def test_a_file_that_cannot_be_used_is_refused_before_any_work(batch, name, content, cause):
    status, said = batch.run(content, name=name)
    assert (status, batch.ledger, batch.out.exists()) == (1, None, False)
    assert cause in said


def test_an_output_is_an_input_with_another_column(batch):
    first = batch.records(questions(3))
    second = batch.records(first, "--column", "again")
    assert [record.pop("again")["row"] for record in second] == [1, 2, 3]
    assert second == first
