"""Grammars for the formats that write a call's strings raw, where JSON's own would not fit.

The library still holds every value that is written as JSON. A keyword that would have to apply to
anything else, and is not implemented here, is refused.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..prompts import FieldError
from ..replies.calls import PARAMETER, PARAMETER_END
from ..replies.signatures import JSON_TYPES, Types, schema_at, signature_of
from ..replies.values import GEMMA_QUOTE
from .rules import ANYTHING, Rules, either, literal, without

Schema = Mapping[str, Any]

MAX_BRANCHES = 4096  # of one tool, whose references may form a cycle
DEFINITIONS = ("$defs", "definitions")
TYPES = {"string": str, "object": dict, "array": list, "boolean": bool, "null": type(None)}
ALL_TYPES = [*TYPES, "number"]
# JSON Schema's keywords that can make a value invalid, by the type to which they apply.
KEYWORDS = {
    "string": "minLength maxLength pattern format",
    "array": "items prefixItems additionalItems unevaluatedItems minItems maxItems uniqueItems "
    "contains",
    "object": "properties required additionalProperties patternProperties propertyNames "
    "minProperties maxProperties dependentRequired dependentSchemas dependencies "
    "unevaluatedProperties",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "any": "type enum const $ref $dynamicRef $recursiveRef allOf anyOf oneOf not if",
}
ALL_KEYWORDS = frozenset(" ".join(KEYWORDS.values()).split())


class _Values:
    """Writes the grammar of one tool's arguments."""

    def __init__(self, rules: Rules, field: str, root: Schema) -> None:
        self._rules, self._field, self._root = rules, field, root
        self._json_rules: dict[str, str] = {}
        self._branches_left = MAX_BRANCHES

    def all(self) -> str:
        try:
            return either(map(self._arguments, self._branches(self._root)))
        except (AttributeError, KeyError, TypeError, RecursionError):
            raise FieldError(self._field, "its schema is not valid, or is too deep") from None

    def _arguments(self, schema: Schema) -> str:
        raise NotImplementedError

    def _branches(self, schema: object) -> Iterator[Schema]:
        """Yields the alternatives of a schema, each with one `type`."""
        branches: list[Any] = [schema]
        for branch in branches:
            self._branches_left -= 1
            if len(branches) > MAX_BRANCHES or self._branches_left < 0:
                raise self._refusal(f"over {MAX_BRANCHES} values and alternatives")
            if isinstance(branch, bool):
                branches += [{}] * branch
            elif key := next((k for k in ("$ref", "anyOf", "allOf") if k in branch), None):
                # The root's type is ours, and must hold for each of its alternatives.
                self._allow(branch, "any", key, *["type"] * (branch is self._root), alone=True)
                parts = [schema_at(self._root, branch[key])] if key == "$ref" else branch[key]
                if None in parts or (key == "allOf" and len(parts) != 1):
                    raise self._refusal(f"this {key}")
                branches += parts
            else:
                self._allow(branch, "any", "type", "enum", "const")
                kinds = branch.get("type", ALL_TYPES)
                for kind in [kinds] if isinstance(kinds, str) else kinds:
                    if (values := _values(branch)) is None or any(_is(kind, v) for v in values):
                        yield {**branch, "type": kind}

    def _members(self, schema: Schema) -> list[tuple[str, object, bool]] | None:
        """Lists an object's keys, with their schemas and whether each is required.

        It gives None for an object whose keys are free. Beside named keys, no others are written.
        """
        if schema["type"] != "object":
            raise FieldError(self._field, "its schema must be that of an object")
        self._allow(schema, "object", "properties", "required", "additionalProperties")
        self._allow(schema, "any", "type")
        others, required = schema.get("additionalProperties", True), schema.get("required", ())
        named = {**schema.get("properties", {})}
        named |= {key: others for key in required if key not in named}
        if bad := next((key for key in named if not re.fullmatch(r"[\w.$@/-]+", key)), None):
            raise self._refusal(f"the key {bad!r:.40}")
        if not named and others is not False:
            return None
        return [(k, s, k in required) for k, s in named.items() if s is not False or k in required]

    def _text(self, schema: Schema, marker: str) -> str:
        """Matches a raw string, which `marker` will end."""
        self._allow(schema, "string", "minLength", "maxLength", "pattern")
        terms = [without(marker)]
        if (values := _values(schema)) is not None:
            terms.append(either(literal(value) for value in values if isinstance(value, str)))
        if "minLength" in schema or "maxLength" in schema:
            terms.append(f"/(?s:.){_bounds(schema.get('minLength', 0), schema.get('maxLength'))}/")
        if "pattern" in schema:
            terms.append(self._pattern(schema["pattern"]))
        return " & ".join(terms)

    def _pattern(self, pattern: str) -> str:
        """A pattern may match anywhere, but for its anchors."""
        from llguidance import regex_to_lark

        head, body = ("", pattern[1:]) if pattern.startswith("^") else (ANYTHING, pattern)
        is_anchored = re.search(r"(?<!\\)(\\\\)*\$\Z", body)
        tail, body = ("", body[:-1]) if is_anchored else (ANYTHING, body)
        bare = re.sub(r"\\.|\[\^?\]?(\\.|[^\]\\])*\]", "", body)
        if "^" in bare or "$" in bare:
            raise self._refusal("a pattern with an anchor inside it")
        if "|" in bare and not (head and tail):  # an anchor binds to one alternative only
            head = tail = ""
        return f"({head} /{regex_to_lark(body, 'dw')}/ {tail})"

    def _json(self, schema: Schema) -> str:
        if (text := json.dumps(schema)) not in self._json_rules:
            if '"$ref"' in text:
                schema = {**schema, **{k: self._root[k] for k in DEFINITIONS if k in self._root}}
            if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema)):
                raise self._refusal("a $ref to anything but $defs")
            self._json_rules[text] = self._rules.json(self._field, schema)
        return self._json_rules[text]

    def _allow(self, schema: Schema, kind: str, *allowed: str, alone: bool = False) -> None:
        applying = ALL_KEYWORDS if alone else KEYWORDS[kind].split()
        if keyword := next((k for k in schema if k in applying and k not in allowed), None):
            raise self._refusal(f"the keyword {keyword} here")

    def _refusal(self, what: str) -> FieldError:
        return FieldError(
            self._field, f"cannot be enforced in this model's format of calls: {what}"
        )

    def _one_of(self, alternatives: list[str]) -> str:
        if not alternatives:
            raise FieldError(self._field, "cannot be enforced: no value fits its schema")
        return either(dict.fromkeys(alternatives))


class XmlValues(_Values):
    """Qwen's XML has a tag for each parameter. Its value is raw text if a string, and else JSON."""

    def _arguments(self, schema: Schema) -> str:
        if (members := self._members(schema)) is None:
            if schema.get("additionalProperties", True) not in (True, {}):
                raise self._refusal("the keyword additionalProperties here")
            return rf"(/{PARAMETER}[^>\n]+>\n/ {self._value(True, frozenset())})*"
        tags = (literal(f"{PARAMETER}{key}>\n") for key, _, _ in members)
        types = signature_of({"parameters": self._root})
        return '"" ' + " ".join(
            f"({tag} {self._value(value, types.get(key, frozenset()))})" + "?" * (not is_required)
            for tag, (key, value, is_required) in zip(tags, members, strict=True)
        )

    def _value(self, schema: object, parsed: Types) -> str:
        """The parser takes a text for any of the `parsed` types that it spells."""
        close, branches = literal(f"\n{PARAMETER_END}\n"), list(self._branches(schema))
        strings = [each for each in branches if each["type"] == "string"]
        if not strings:
            return f"{self._one_of(list(map(self._json, branches)))} {close}"
        kinds = {each["type"] for each in branches}
        allowed = {each for kind in kinds for each in JSON_TYPES[kind]}
        is_mixed = kinds - {"string", "null"} and any(map(_is_held, branches))
        if is_mixed or not (parsed <= allowed if parsed else kinds >= set(ALL_TYPES)):
            raise self._refusal("a string that could be read as a value of another type")
        texts = [self._text(each, PARAMETER_END) for each in strings] + ['"null"'] * (
            "null" in kinds
        )
        return self._rules.lexeme(f"{either(texts)} {close}", "lazy")


class GemmaValues(_Values):
    """Gemma 4 leaves keys bare and sorts them, and puts a string between two tokens."""

    def __init__(self, rules: Rules, field: str, root: Schema, quote: str) -> None:
        super().__init__(rules, field, root)
        self._quote = quote
        self._names: dict[str, str] = {}  # of the schemas so far, which may hold themselves

    def _arguments(self, schema: Schema) -> str:
        rules = self._rules
        if (members := self._members(schema)) is None:
            member = rf"/[\w.-]+:/ {self._value(schema.get('additionalProperties', True))}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # Each step gives the members from one on: as the first of the object, and after a comma.
        first = later = '""'
        for key, value, is_required in sorted(members, key=lambda m: m[0].lower(), reverse=True):
            taken = rules.rule(f"{literal(f'{key}:')} {self._value(value)} {later}")
            first = taken if is_required else rules.rule(f"{taken} | {first}")
            later = rules.rule(f'"," {taken}' if is_required else f'"," {taken} | {later}')
        return f'"{{" {first} "}}"'

    def _value(self, schema: object) -> str:
        if (key := json.dumps(schema)) not in self._names:
            name = self._names[key] = self._rules.new_name()
            self._rules.define(name, self._one_of(list(map(self._branch, self._branches(schema)))))
        return self._names[key]

    def _branch(self, schema: Schema) -> str:
        match schema["type"]:
            case "object":
                return self._arguments(schema)
            case "array":
                return self._array(schema)
            case "string":
                text = self._rules.lexeme(self._text(schema, GEMMA_QUOTE))
                return f"{self._quote} {text} {self._quote}"
        return self._json(schema)

    def _array(self, schema: Schema) -> str:
        self._allow(schema, "array", "items", "minItems", "maxItems")
        self._allow(schema, "any", "type")
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        more = f'("," {item}){_bounds(max(least - 1, 0), most and most - 1)}' * (most != 1)
        return f'"[" ({item} {more}){"?" * (not least)} "]"'


def _values(schema: Schema) -> list[object] | None:
    if "const" in schema:
        return [schema["const"]] * (schema["const"] in schema.get("enum", [schema["const"]]))
    return list(schema["enum"]) if "enum" in schema else None


def _is(kind: str, value: object) -> bool:
    return type(value) is TYPES[kind] if kind in TYPES else type(value) in (int, float)


def _is_held(schema: Schema) -> bool:
    return bool(schema.keys() & ALL_KEYWORDS - {"type"})


def _bounds(least: object, most: object) -> str:
    if type(least) is not int or type(most) not in (int, type(None)):
        raise TypeError
    return f"{{{least},{'' if most is None else most}}}"
