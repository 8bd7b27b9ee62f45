"""The grammar of a chat's reply: thinking first, and then calls, a form or free text.

It allows only what the reply's parser reads in the same way.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...forms import checked_schema
from ..constraints import Constraint, only_form
from ..prompts import FieldError
from ..replies import formats
from ..replies.calls import ARGS, CALL_ID, FUNCTION, FUNCTION_END, NAME
from ..replies.formats import EXACT_MARGIN, HARMONY, CallFormat, Markers, ReplyFormat, ends_with
from ..replies.values import GEMMA_QUOTE
from ..tokenizer import Tokenizer
from .raw_values import GemmaValues, XmlValues
from .rules import ANYTHING, Grammar, Rules, either, literal, without

Tool = tuple[str, str, dict[str, Any]]  # its field, its name, and the schema of its arguments

MARGIN = r"/\n{1,2}/?"  # after thinking; the parser would leave spaces in the content
CALL_IDS = "/[a-zA-Z0-9]{9}/"
ANY_OBJECT = {"type": "object"}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class ReplyGrammar:
    """Holds what a prompt allows of its replies. `ending` is the last of the prompt's text."""

    tokenizer: Tokenizer
    format: ReplyFormat
    ending: str
    functions: Mapping[str, Mapping[str, Any]]  # by their fields
    is_parallel: bool
    constraints: Sequence[Constraint]

    def __call__(self, more: Sequence[Constraint] = ()) -> Grammar | None:
        constraints = [*self.constraints, *more]
        return _Writer(self, constraints).grammar() if constraints else None


class _Writer:
    def __init__(self, reply: ReplyGrammar, constraints: list[Constraint]) -> None:
        self._reply, self._constraints, self._rules = reply, constraints, Rules()
        self._by_kind = {constraint.kind: constraint for constraint in constraints}

    def grammar(self) -> Grammar:
        rules, format, tools = self._rules, self._reply.format, self._tools()
        form, is_forced = only_form(self._constraints), "forced" in self._by_kind
        answer = form and rules.form(form)
        if format == HARMONY:
            answer = answer or rules.lexeme(without(formats.END))
            start = self._harmony(tools, None if is_forced else answer)
        elif not (self._reply.functions and format.calls):
            start = f"{self._thinking()} {answer or ANYTHING}"
        elif not tools:
            start = f"{self._thinking()} {answer or rules.lexeme(without(format.calls.open))}"
        else:
            calls = self._calls(format.calls, tools)
            if not is_forced:
                calls = either([calls, answer]) if answer else self._or_text(format.calls, tools)
            start = f"{self._thinking()} {calls}"
        return rules.grammar(start, self._constraints[0].field)

    def _tools(self) -> list[Tool]:
        """A tool is held to its schema if it is strict, forced, or new to the model."""
        forced = self._by_kind.get("forced")
        strict = {each.value for each in self._constraints if each.kind == "strict"}
        holds_all, tools = forced or "taught" in self._by_kind, dict[str, Tool]()
        for field, function in self._reply.functions.items():
            name = function["name"]
            if forced and forced.value not in (None, name):
                continue
            if not (name and NAME.fullmatch(name)):
                raise FieldError(field, "a name must be a word, without blanks or brackets")
            schema = _arguments(field, function) if holds_all or name in strict else ANY_OBJECT
            if tools.setdefault(name, (field, name, schema))[0] != field:
                raise FieldError(field, "an earlier tool has the same name")
        if forced and not tools:
            wanted = "tools" if forced.value is None else f"a tool named {forced.value!r:.40}"
            raise FieldError(forced.field, f"needs {wanted}")
        if (taught := self._by_kind.get("taught")) and (len(tools) > 1 or not forced):
            tools.pop(taught.value, None)
        return list(tools.values())

    def _thinking(self) -> str:
        markers, ending = self._reply.format.thinking, self._reply.ending
        if markers is None or ends_with(ending, markers.close):
            return ""
        margin = literal(EXACT_MARGIN) if may_start_blank(self._constraints) else MARGIN
        thought = f"{self._thought(markers)} {margin}"
        if ends_with(ending, markers.open):
            return thought
        return f"({self._marker(markers.open)} {thought})?"

    def _thought(self, markers: Markers) -> str:
        """Matches the thinking and its closing marker."""
        if (budget := self._by_kind.get("budget")) is None:
            return self._text_through(markers.close)
        if not self._is_token(markers.close):
            raise FieldError(budget.field, unsupported="a budget with this model's tokenizer")
        text = self._rules.lexeme(without(markers.close), f"max_tokens={budget.value}")
        return f"{text} {self._marker(markers.close)}"

    def _calls(self, format: CallFormat, tools: list[Tool]) -> str:
        body = self._after_opening(format, tools)
        if format.is_bare:
            return f"{self._marker(format.open)}? {body}" if self._is_token(format.open) else body
        call = f"{self._marker(format.open)} {body}"
        return f'{call} ("\\n"? {call})*' if self._repeats else call

    def _or_text(self, format: CallFormat, tools: list[Tool]) -> str:
        """Matches free text, in which whatever opens a call is followed by a whole one."""
        if format.is_bare:
            opening = either(['"{"', literal(format.open)])
            text = self._rules.lexeme(rf"{ANYTHING} & ~(/[\s\x1c-\x1f]*/ {opening} {ANYTHING})")
            return either([self._calls(format, tools), text])
        call = f"{self._text_through(format.open)} {self._after_opening(format, tools)}"
        rest = self._rules.lexeme(without(format.open))
        return f"({call})* {rest}" if self._reply.is_parallel else either([call, rest])

    @property
    def _repeats(self) -> bool:
        """A named tool is called once."""
        forced = self._by_kind.get("forced")
        return self._reply.is_parallel and not (forced and forced.value)

    def _after_opening(self, format: CallFormat, tools: list[Tool]) -> str:
        rules, close = self._rules, self._marker(format.close)

        def any_of(calls: list[str]) -> str:
            return rules.rule(" | ".join(calls))

        def listed(more: str = "") -> str:
            call = any_of([self._json_call(tool, more=more) for tool in tools])
            return f'"[" {call} ("," " " {call})* "]"' if self._repeats else f'"[" {call} "]"'

        match format:
            case formats.BARE_JSON:
                return any_of([self._json_call(tool, "parameters") for tool in tools])
            case formats.PHI_LIST:
                return f"{listed()} {close}"
            case formats.MISTRAL_CALL if not self._is_token(ARGS):
                call_id = rf'("," " " "\"id\"" ":" " " "\"" {CALL_IDS} "\"")?'
                return f'" "? {listed(call_id)}'
            case formats.MISTRAL_CALL:
                middle = f"({self._marker(CALL_ID)} {CALL_IDS})? " * self._is_token(CALL_ID)
                middle += self._marker(ARGS)
                return any_of([f"{literal(n)} {middle} {rules.json(f, s)}" for f, n, s in tools])
            case formats.GEMMA_CALL:
                quote = self._marker(GEMMA_QUOTE)
                calls = [
                    f"{literal(f'call:{name}')} {GemmaValues(rules, field, schema, quote).all()}"
                    for field, name, schema in tools
                ]
                return f"{any_of(calls)} {close}"
            case formats.TAGGED_XML:
                calls = [
                    literal(f"\n{FUNCTION}{name}>\n") + XmlValues(rules, field, schema).all()
                    for field, name, schema in tools
                ]
                return f'{any_of(calls)} {literal(FUNCTION_END)} "\\n" {close}'
        return f'"\\n" {any_of(list(map(self._json_call, tools)))} "\\n" {close}'

    def _json_call(self, tool: Tool, key: str = "arguments", more: str = "") -> str:
        """The lexer never backs up, so its pieces must be those of a JSON answer."""
        field, name, schema = tool
        head = "{", '"name"', ":", " ", json.dumps(name), ",", " ", f'"{key}"', ":", " "
        return f'{" ".join(map(literal, head))} {self._rules.json(field, schema)} {more} "}}"'

    def _harmony(self, tools: list[Tool], answer: str | None) -> str:
        """The prompt has opened a message, and an end token closes the last."""
        marker, markers = self._marker, HARMONY.thinking
        assert markers
        lasts = [f"{marker('<|channel|>final<|message|>')} {answer}"] if answer else []
        for field, name, schema in tools:
            to, channel = f" to=functions.{name}", "<|channel|>commentary"
            heads = f"{channel}{to} <|constrain|>json", f"{to}{channel} json"
            arguments = self._rules.json(field, schema)
            lasts.append(f"{either(map(marker, heads))} {marker(formats.BODY)} {arguments}")
        thought = f"{marker(markers.open)} {self._thought(markers)} {marker('<|start|>assistant')}"
        return f"({thought})? {either(lasts)}"

    def _text_through(self, marker: str) -> str:
        """Matches free text, up to and with the first `marker`."""
        if self._is_token(marker):
            return f"{self._rules.lexeme(without(marker))} {self._marker(marker)}"
        return self._rules.lexeme(f"{ANYTHING} {literal(marker)}", "lazy")

    def _marker(self, marker: str) -> str:
        """No text matches an added token, so those go by their ids."""
        pieces = self._reply.tokenizer.split_at_added_tokens(marker)
        return " ".join(f"<[{p}]>" if isinstance(p, int) else literal(p) for p in pieces)

    def _is_token(self, marker: str) -> bool:
        pieces = self._reply.tokenizer.split_at_added_tokens(marker)
        return len(pieces) == 1 and isinstance(pieces[0], int)


def may_start_blank(constraints: Sequence[Constraint]) -> bool:
    """Tells whether blank space after the thinking could be a part of the answer's form."""
    if (form := only_form(constraints)) and form.kind == "choices":
        return any(choice[:1].isspace() for choice in form.value)
    return form is not None and form.kind != "json_schema"


def _arguments(field: str, function: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever else a schema allows, a call's arguments are an object."""
    given = function.get("parameters") or NO_ARGUMENTS
    try:
        schema = json.loads(checked_schema("its schema", given))
    except (TypeError, ValueError) as error:
        raise FieldError(field, str(error)) from None
    kinds = schema.get("type", "object")
    if kinds != "object" and not (isinstance(kinds, list) and "object" in kinds):
        raise FieldError(field, "its schema must be that of an object")
    return {**schema, "type": "object"}
