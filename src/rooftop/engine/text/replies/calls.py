"""Reads what each family writes between the markers of a call. The arguments come out as JSON."""

import json
import re
from collections.abc import Callable, Mapping

from .events import Arguments, Call, CallEnd, ReplyEvent
from .signatures import Signature, Types
from .source import BLANK, Malformed, Reading, Source, Unfit
from .values import (
    PYTHON_WORDS,
    GemmaReader,
    JsonReader,
    Say,
    escaping,
    is_json,
    is_unfit,
    quoted,
    read_string,
    say_until,
)

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"

NAME = re.compile(r"[^\s<>\[\]{}]*")
KEY = re.compile(r"[^>\n]*")
ESCAPE, NESTED = re.compile(r"\\."), re.compile(r"\s*[\[{]")
BETWEEN_CALLS = re.compile(r"[\s;]*")


class Draft:
    """Gathers the calls after one opening marker, which count only if all of them are whole."""

    def __init__(self, tools: Mapping[str, Signature], is_held: bool) -> None:
        self.tools, self.is_held = tools, is_held
        self._calls: list[tuple[str, list[str]]] = []
        self._shown: int | None = None  # parts of the first call, once it has been previewed

    @property
    def has_begun(self) -> bool:
        return bool(self._calls)

    def begin(self, name: str) -> Say:
        """Returns the function that takes the call's arguments."""
        if name not in self.tools:
            raise Malformed
        parts: list[str] = []
        self._calls.append((name, parts))
        return lambda text: parts.append(text) if text else None

    def preview(self) -> list[ReplyEvent]:
        """Gives what is new of the first call but a last brace, so that it never looks whole."""
        if not self._calls:
            return []
        parts = self._calls[0][1]
        return self._show(len(parts) - (parts[-1:] == ["}"]))

    def finish(self, is_parallel: bool) -> list[ReplyEvent]:
        events = [*self._show(len(self._calls[0][1])), CallEnd()]
        for name, parts in self._calls[1:] if is_parallel else ():
            events += Call(name), Arguments("".join(parts)), CallEnd()
        return events

    def _show(self, end: int) -> list[ReplyEvent]:
        name, parts = self._calls[0]
        events: list[ReplyEvent] = [Call(name)] if self._shown is None else []
        text, self._shown = "".join(parts[self._shown : end]), end
        return [*events, Arguments(text)] if text else events


ReadCalls = Callable[[Source, Draft], Reading[None]]


def json_objects(source: Source, draft: Draft) -> Reading[None]:
    """Reads `{"name": NAME, "arguments": {...}}`, once or more."""
    while True:
        yield from _json_call(source, draft)
        yield from source.take(BETWEEN_CALLS)
        if not (yield from source.is_next("{")):
            return


def json_list(source: Source, draft: Draft) -> Reading[None]:
    """Reads a list of such objects, which may have ids."""
    sign = yield from source.expect("[")
    while sign:
        yield from source.take(BLANK)
        yield from _json_call(source, draft, "id")
        yield from source.take(BLANK)
        sign = yield from source.skip(",")
    yield from source.expect("]")


def json_arguments(name: str, source: Source, draft: Draft) -> Reading[None]:
    yield from source.take(BLANK)
    if not (yield from source.is_next("{")):
        raise Malformed
    yield from JsonReader(source, draft.begin(name)).object()


def mistral_call(source: Source, draft: Draft) -> Reading[None]:
    """Reads `NAME[ARGS]{...}`, or the list of the older models."""
    if (yield from source.is_next("[")):
        return (yield from json_list(source, draft))
    name = yield from source.take(NAME)
    if (yield from source.skip(CALL_ID)):
        yield from source.take(NAME)
    yield from source.expect(ARGS)
    return (yield from json_arguments(name, source, draft))


def gemma_call(source: Source, draft: Draft) -> Reading[None]:
    """Reads `call:NAME{key:value}`."""
    yield from source.expect("call:")
    name = yield from source.take(NAME)
    if not (yield from source.is_next("{")):
        raise Malformed
    yield from GemmaReader(source, draft.begin(name)).object()


def xml_call(source: Source, draft: Draft) -> Reading[None]:
    """Reads `<function=NAME>`, `<parameter=KEY>value</parameter>` for each, and `</function>`."""
    yield from source.expect(FUNCTION)
    name = yield from source.take(NAME)
    yield from source.expect(">")
    say, comma = draft.begin(name), ""
    say("{")
    yield from source.take(BLANK)
    while (yield from source.skip(PARAMETER)):
        key = yield from source.take(KEY)
        yield from source.expect(">")
        yield from source.skip("\n")
        say(f"{comma}{quoted(key)}: ")
        yield from _xml_value(source, draft.tools[name].get(key, frozenset()), say, draft.is_held)
        comma = ", "
    yield from source.expect(FUNCTION_END)
    say("}")


def _json_call(source: Source, draft: Draft, *idle_keys: str) -> Reading[None]:
    """An object is a call only if it holds nothing else."""
    fields: dict[str, str] = {}
    has_streamed = False
    sign = yield from source.expect("{")
    while sign:
        yield from source.take(BLANK)
        key = yield from read_string(source)
        key = "arguments" if key == "parameters" else key
        if key in fields or key not in ("name", "arguments", "type", *idle_keys):
            raise Malformed
        yield from source.take(BLANK)
        yield from source.expect(":")
        yield from source.take(BLANK)
        if key != "arguments" or (yield from source.is_next('"')):  # some models quote the object
            fields[key] = yield from read_string(source)
        elif "name" in fields:
            yield from json_arguments(fields["name"], source, draft)
            fields[key], has_streamed = "", True
        else:
            parts: list[str] = []
            yield from JsonReader(source, parts.append).object()
            fields[key] = "".join(parts)
        yield from source.take(BLANK)
        sign = yield from source.skip(",")
    yield from source.expect("}")
    if "name" not in fields or fields.get("type", "function") != "function":
        raise Malformed
    if not has_streamed:
        arguments = fields.get("arguments", "{}").strip()
        if not (arguments.startswith("{") and is_json(arguments, depth=0)):
            raise Malformed
        say = draft.begin(fields["name"])
        say(arguments[:-1])
        say("}")


def _xml_value(source: Source, types: Types, say: Say, is_held: bool) -> Reading[None]:
    """Streams a value that can only be a string. Any other must be complete to show its type."""
    is_string = types == {str}
    if types == {str, type(None)}:
        is_string = not ((yield from source.is_next("null")) or (yield from source.is_next("None")))
    if is_string:
        say('"')
        yield from _raw_value(source, escaping(say))
        return say('"')
    raw = yield from _whole_value(source)
    text = PYTHON_WORDS.get(raw.strip(), raw.strip())
    kind = type(json.loads(text)) if is_json(text, depth=1) else str
    if is_held and types and str not in types and is_unfit(text, depth=1):
        raise Unfit
    return say(quoted(raw) if kind is str or (str in types and kind not in types) else text)


def _whole_value(source: Source) -> Reading[str]:
    """No tag counts within a string of an object or a list. Such a string holds no newline."""
    raw, quotes = "", 0
    while True:
        parts: list[str] = []
        ending = yield from _raw_value(source, parts.append)
        raw += (text := "".join(parts))
        quotes += ESCAPE.sub("", text).count('"')
        if not (quotes % 2 and NESTED.match(raw)) or "\n" in ending:
            return raw
        raw += ending


def _raw_value(source: Source, say: Say) -> Reading[str]:
    """A closing tag ends the value, with one newline before it, only if the call's tags go on.

    It returns that ending, with the blank space after it.
    """
    held = ""

    def say_but_a_newline(text: str) -> None:
        nonlocal held
        text = held + text
        held = "\n" * text.endswith("\n")
        say(text.removesuffix("\n"))

    while True:
        yield from say_until(source, PARAMETER_END, say_but_a_newline)
        blank = yield from source.take(BLANK)
        if (yield from source.is_next(PARAMETER)) or (yield from source.is_next(FUNCTION_END)):
            return held + PARAMETER_END + blank
        say_but_a_newline(PARAMETER_END + blank)
