"""The fields in which OpenAI, vLLM, SGLang and llama.cpp ask for an answer of some form."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...engine.text.constraints import Constraint, Form, forced, form
from ..errors import BadField, Unsupported, blaming

ANY_OBJECT = {"type": "object"}
FIELDS: Mapping[str, Form] = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
    "json_schema": "json_schema",
    "regex": "regex",
    "grammar": "grammar",
}
STRUCTURED: Mapping[str, Form] = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choices",
    "grammar": "grammar",
}


def constraints_in(fields: Mapping[str, Any] | None) -> list[Constraint]:
    """Reads those that every route takes."""
    given = {name: value for name, value in (fields or {}).items() if value not in (None, "")}
    with blaming("response_format"):
        return [
            *of_format("response_format", given.get("response_format")),
            *_structured(given.get("structured_outputs", {})),
            *(form(name, kind, given[name]) for name, kind in FIELDS.items() if name in given),
            *forced(given.get("tool_choice")),
        ]


def of_format(path: str, format: object) -> list[Constraint]:
    """A chat has its schema under `json_schema`, and the other protocols beside the type."""
    if format in (None, {}):
        return []
    if not isinstance(format, dict):
        raise BadField(path, "must be an object")
    if (kind := format.get("type")) == "text":
        return []
    if kind not in ("json_object", "json_schema"):
        raise Unsupported(f"{path}.type", 'formats other than "text", "json_object", "json_schema"')
    holder = format.get("json_schema", format)
    schema = holder.get("schema") if isinstance(holder, dict) else None
    if schema is None and kind == "json_schema":
        raise BadField(path, "needs a schema")
    with blaming(path):
        return [form(path, "json_schema", ANY_OBJECT if schema is None else schema)]


def _structured(options: object) -> Iterator[Constraint]:
    if not isinstance(options, dict):
        raise BadField("structured_outputs", "must be an object")
    for name, value in options.items():
        path = f"structured_outputs.{name:.40}"
        if value is None or value is False:
            continue
        if name == "json_object":
            yield form(path, "json_schema", ANY_OBJECT)
        elif name in STRUCTURED:
            yield form(path, STRUCTURED[name], value)
        else:
            raise Unsupported(path, "this option")
