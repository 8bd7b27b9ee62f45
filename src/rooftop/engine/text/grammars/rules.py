"""Writes grammars in llguidance's Lark."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...forms import Checked
from ..constraints import Constraint, only_form
from ..prompts import FieldError
from .compiling import nested

MAX_GRAMMAR_BYTES = 1 << 20  # of all that one request asks for
ANYTHING = "/(?s:.*)/"
# These replace a schema's own, which could turn keywords off. Unbounded blanks might never end.
JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,20}", "lenient": False, "coerce_one_of": False}


class Grammar(Checked):
    """`parts` maps smaller grammars to their fields, to show whose fault an error is."""

    field: str
    parts: Mapping[str, str]


class Rules:
    """Gathers rules. Each method returns an expression that stands for what it added."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._parts: dict[str, str] = {}  # the field of each
        self._bytes = 0

    def new_name(self) -> str:
        self._lines.append("")
        return f"r{len(self._lines)}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._lines.append(line := f"{name}{options and f'[{options}]'}: {body}")
        self._bytes += len(line)
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise FieldError("tools", f"their grammar is over {MAX_GRAMMAR_BYTES} characters")
        return name

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._names[body, options] = self.define(self.new_name(), body, options)
        return self._names[body, options]

    def lexeme(self, body: str, options: str = "") -> str:
        """Matches `body` as one piece, in which & and ~ may be used."""
        if (body, "lexeme") not in self._names:
            self._names[body, "lexeme"] = self.define(self.new_name().upper(), body)
        name = self._names[body, "lexeme"]
        return self.rule(name, options) if options else name

    def json(self, field: str, schema: Mapping[str, Any]) -> str:
        return self._part(field, f"%json {json.dumps({**schema, 'x-guidance': JSON_OPTIONS})}")

    def form(self, constraint: Constraint) -> str:
        from llguidance import regex_to_lark

        field, value = constraint.field, constraint.value
        if constraint.kind == "json_schema":
            return self.json(field, json.loads(value))
        if constraint.kind == "regex":
            return self._part(field, f"/{regex_to_lark(value, '')}/")
        if constraint.kind == "choices":
            return self.lexeme(either(map(literal, value)))
        self._parts[value] = field
        return self.rule(nested(value))

    def grammar(self, start: str, field: str) -> Grammar:
        return _grammar(
            "\n".join([f"start: {start}", *filter(None, self._lines)]), field, self._parts
        )

    def _part(self, field: str, body: str) -> str:
        self._parts.setdefault(f"start: {body}", field)
        return self.rule(body)


def plain_grammar(constraints: Sequence[Constraint]) -> Grammar | None:
    """Gives the grammar of a text that is no chat's reply, if there is a constraint."""
    if (form := only_form(constraints)) is None:
        return None
    if isinstance(form.value, Grammar):
        return form.value
    if form.kind == "grammar":
        return _grammar(form.value, form.field, {})
    rules = Rules()
    return rules.grammar(rules.form(form), form.field)


def literal(text: str) -> str:
    return json.dumps(text)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def without(*markers: str) -> str:
    """Matches any text that spells none of the markers, since a parser would take it for one."""
    return f"{ANYTHING} & ~({ANYTHING} {either(map(literal, markers))} {ANYTHING})"


def _grammar(lark: str, field: str, parts: Mapping[str, str]) -> Grammar:
    grammar = Grammar(lark)
    grammar.field, grammar.parts = field, parts
    return grammar
