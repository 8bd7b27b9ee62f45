"""Files as people save them give the clean file's answers, or an error that names the cause."""

import csv
import datetime
import io
import json
import math

import pyarrow.parquet
import pytest

from rooftop.batch import readers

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
    "tabs.tsv": table(delimiter="\t"),
    "rows.parquet": parquet(ROWS),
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
        ("in.csv", "id,question\n1,a\n", "no header"),
        ("in.csv", "prompt,prompt\na,b\n", "the same name"),
        ("in.csv", 'id,prompt\n1,a\n2,"open\n3,c\n', "line 3: its quoting is broken"),
        ("in.parquet", parquet(ROWS)[:-20], "cannot be read as Parquet"),
    ],
    ids=range(10),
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
