"""The forms to which an answer can be held, each checked against its limits before it compiles."""

import json
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Literal

Form = Literal["json_schema", "regex", "choices", "grammar"]

MAX_CHARACTERS = 1 << 17
MAX_GRAMMAR_CHARACTERS = 1 << 15
MAX_PATTERN_CHARACTERS = 1 << 13  # of a regex, since one mask can take the square of this
MAX_DEPTH = 64
MAX_MEMBERS = 1024  # of one object, since compiling takes the square of this


class Checked(str):
    """This text has passed its checks, and need not again when a `Sampling` is copied."""


def checked_schema(name: str, schema: object) -> Checked:
    """Gives the JSON of a dict or of a pydantic model, which hashes and cannot change."""
    if isinstance(schema, Checked):
        return schema
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        try:
            schema = json.loads(_text(name, schema))
        except (json.JSONDecodeError, RecursionError):
            raise ValueError(f"{name} is not JSON, or is nested too deeply") from None
    if not isinstance(schema, Mapping):
        raise TypeError(f"{name} must be an object or a pydantic model, not {schema!r:.40}")
    _check_shape(name, schema)
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    return _text(name, text)


def _check_shape(name: str, schema: object) -> None:
    level, values = [schema], 0
    for _ in range(MAX_DEPTH + 1):
        for each in level:
            if isinstance(each, Mapping):
                _check_object(name, each)
        holders: list[Collection[object]] = [
            each for each in level if isinstance(each, list | tuple)
        ]
        holders += (each.values() for each in level if isinstance(each, Mapping))
        if not holders:
            return
        if (values := values + sum(map(len, holders))) > MAX_CHARACTERS:
            raise _too_long(name)
        level = [value for each in holders for value in each]
    raise ValueError(f"{name} may be {MAX_DEPTH} levels deep at most")


def _check_object(name: str, members: Mapping[object, object]) -> None:
    if len(members) > MAX_MEMBERS:
        raise ValueError(f"{name} may have {MAX_MEMBERS} members in one object at most")
    keys = members.get("patternProperties")
    for pattern in (members.get("pattern"), *(keys if isinstance(keys, Mapping) else ())):
        if isinstance(pattern, str) and len(pattern) > MAX_PATTERN_CHARACTERS:
            raise _too_long(f"{name} has a pattern, which", MAX_PATTERN_CHARACTERS)


def _text(name: str, text: object, limit: int = MAX_CHARACTERS) -> Checked:
    if isinstance(text, Checked):
        return text
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {text!r:.40}")
    if len(text) > limit:
        raise _too_long(name, limit)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode") from None
    return Checked(text)


def _choices(name: str, choices: object) -> tuple[str, ...]:
    if not isinstance(choices, list | tuple) or not all(isinstance(c, str) for c in choices):
        raise TypeError(f"{name} must be a list of strings, not {choices!r:.40}")
    if not choices:
        raise ValueError(f"{name} must not be empty")
    _text(name, ",".join(choices))
    return tuple(choices)


def _too_long(name: str, limit: int = MAX_CHARACTERS) -> ValueError:
    return ValueError(f"{name} may have {limit} characters at most")


FORMS: Mapping[Form, Callable[[str, object], object]] = {
    "json_schema": checked_schema,
    "regex": partial(_text, limit=MAX_PATTERN_CHARACTERS),
    "choices": _choices,
    "grammar": partial(_text, limit=MAX_GRAMMAR_CHARACTERS),
}
