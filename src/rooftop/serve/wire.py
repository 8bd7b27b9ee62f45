"""JSON and server-sent events as they are written."""

import json
from typing import Any

Json = dict[str, Any]

# ASCII only: some clients split a stream's lines at U+2028 too.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def with_choices(fields: Json, choices: list[str]) -> str:
    """`choices` are JSON already."""
    return f'{to_json(fields)[:-1]},"choices":[{",".join(choices)}]}}'


def event(data: str) -> str:
    return f"data: {data}\n\n"
