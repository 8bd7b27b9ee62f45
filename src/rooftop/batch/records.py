"""The lines of an output: OpenAI's for its requests, and otherwise each row with its answer."""

import json
from typing import NamedTuple

from ..serve.errors import ApiError
from ..serve.wire import Json, to_json
from .rows import Row, by_plain_name

ID = "batch_req_"


class Record(NamedTuple):
    number: int  # of its row
    text: str  # one line of ASCII, without its end
    error: str | None  # for people to read
    tokens: int  # that were generated
    is_cut: bool  # by a limit on its length


def error_of(row: Row, error: ApiError) -> Json:
    code = error.code or ("server_error" if error.status >= 500 else "invalid_request")
    return {"code": code, "message": str(error), "param": error.field, "line": row.line}


def openai_line(row: Row, outcome: Json | ApiError) -> str:
    name = by_plain_name(row.fields).get("customid")
    line = {"id": f"{ID}{row.number}", "custom_id": name, "response": None, "error": None}
    if isinstance(outcome, ApiError):
        return to_json(line | {"error": error_of(row, outcome)})
    response = {"status_code": 200, "request_id": outcome["id"], "body": outcome}
    return to_json(line | {"response": response})


def plain_line(row: Row, outcome: Json | ApiError, column: str) -> str:
    return to_json(row.fields | {column: {"row": row.number} | plain_answer(row, outcome)})


def plain_answer(row: Row, outcome: Json | ApiError) -> Json:
    """Leaves out ids, times and cached tokens, so that the same answer is the same bytes."""
    if isinstance(outcome, ApiError):
        return {"error": error_of(row, outcome)}
    first, *more = choices = list(map(_plain_choice, outcome["choices"]))
    counts = {name: outcome["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
    return ({"choices": choices} if more else first) | counts


def _plain_choice(choice: Json) -> Json:
    message = choice.get("message", {})
    fields = {
        "text": choice.get("text") or message.get("content") or "",
        "reasoning": message.get("reasoning_content"),
        "tool_calls": [call["function"] for call in message.get("tool_calls", ())] or None,
        **{name: choice.get(name) for name in ("finish_reason", "seed", "token_ids", "logprobs")},
    }
    return {name: value for name, value in fields.items() if value is not None}


def read_line(line: bytes, column: str | None) -> tuple[int, bool]:
    """Gives the row's number, and whether it failed. OpenAI's format has no column."""
    record = json.loads(line)
    if column is None:
        return int(str.removeprefix(record["id"], ID)), record["error"] is not None
    return int(record[column]["row"]), "error" in record[column]
