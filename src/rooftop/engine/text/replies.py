"""Splits a model's reply into reasoning, text and tool calls, by a description of its format.

Nothing is lost. A marker counts only where the format allows it, and is text anywhere else. Only
the markers that count are taken out, with the blank space around them.

The parser is a coroutine that sleeps wherever it needs the next character, so it cannot tell how
the reply was cut into pieces.
"""

import json
import re
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields to wait for more of the reply

MAX_DEPTH = 64  # of a call's arguments, so that a template can always print them again

BLANK = re.compile(r"\s*")
BETWEEN_CALLS = re.compile(r"[\s;]*")
JSON_SCALARS = re.compile(r"[\w\s,:.+-]*")
JSON_STRING = re.compile(r'[^"\\]*')


@dataclass(frozen=True)
class Text:
    """This is a part of what the model says to the user."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """This is a part of the thinking that comes before the answer."""

    text: str


@dataclass(frozen=True)
class Call:
    """The model calls a tool. `arguments` is the JSON of an object, as the model wrote it."""

    name: str
    arguments: str


ReplyEvent = Text | Reasoning | Call


@dataclass(frozen=True)
class Markers:
    open: str
    close: str


@dataclass(frozen=True)
class CallFormat(Markers):
    """Calls are JSON objects between markers. Bare ones are the whole reply, and need neither."""

    is_bare: bool = False


@dataclass(frozen=True)
class ReplyFormat:
    thinking: Markers | None = None
    calls: CallFormat | None = None


THINK_TAGS = Markers("<think>", "</think>")  # Qwen, DeepSeek and most others
GEMMA_CHANNEL = Markers("<|channel>thought", "<channel|>")
MISTRAL_THINK = Markers("[THINK]", "[/THINK]")
THINKING_FORMATS = (THINK_TAGS, GEMMA_CHANNEL, MISTRAL_THINK)

TAGGED_JSON = CallFormat("<tool_call>", "</tool_call>")  # Qwen2.5, Qwen3 and Hermes
BARE_JSON = CallFormat("<|python_tag|>", "", is_bare=True)  # Llama 3
CALL_FORMATS = (TAGGED_JSON, BARE_JSON)


def ends_with(prompt: str, marker: str) -> bool:
    return prompt.rstrip().endswith(marker)


class ReplyParser:
    """Parses one reply. The end of `prompt` may have opened its thinking, or closed it already."""

    def __init__(self, format: ReplyFormat, prompt: str = "", tools: Collection[str] = ()) -> None:
        self._tools = tools
        self._input = _Input()
        self._events: list[ReplyEvent] = []
        self._reading = self._reply(format.thinking, format.calls if tools else None, prompt)

    def feed(self, text: str, is_last: bool = False) -> list[ReplyEvent]:
        """Takes the next piece, and returns what no later piece can change."""
        self._input.extend(text, is_last)
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _reply(
        self, thinking: Markers | None, calls: CallFormat | None, prompt: str
    ) -> Reading[None]:
        if thinking and not ends_with(prompt, thinking.close):
            yield from self._thinking(thinking, is_open=ends_with(prompt, thinking.open))
        if calls and not calls.is_bare:
            yield from self._text_and_calls(calls)
        elif not (calls and (yield from self._calls(calls))):
            while (yield from self._input.has_more()):
                self._say(Text, self._input.take_all())

    def _thinking(self, markers: Markers, is_open: bool) -> Reading[None]:
        if not is_open:
            blank = yield from self._input.take(BLANK)
            if not (yield from self._input.skip(markers.open)):
                self._input.put_back(blank)
                return
        yield from self._skip_margin()
        if (yield from self._say_until(Reasoning, markers.close)) is not None:
            yield from self._skip_margin()

    def _text_and_calls(self, format: CallFormat) -> Reading[None]:
        """Text on both sides of calls stays apart, by the first blank space that lay between."""
        gap, has_spoken = "", False
        while found := (yield from self._say_until(Text, format.open, gap)):
            has_text, blank = found
            if has_text:
                gap, has_spoken = "", True
            if (yield from self._calls(format)):
                margin = yield from self._skip_margin()
                gap = (gap or blank or margin) if has_spoken else ""
            else:
                self._say(Text, gap + blank + format.open)
                gap, has_spoken = "", True

    def _calls(self, format: CallFormat) -> Reading[bool]:
        """Reads calls up to their closing marker, or else leaves the input as it was."""
        source, calls = self._input, []
        source.mark()
        yield from source.take(BLANK)
        if format.is_bare and (yield from source.skip(format.open)):
            yield from source.take(BLANK)
        while (call := _call_of((yield from _json_object(source)))) and call.name in self._tools:
            calls.append(call)
            yield from source.take(BETWEEN_CALLS)
            is_closed = not format.is_bare and (yield from source.skip(format.close))
            if is_closed or not (yield from source.has_more()):
                source.unmark()
                self._events += calls
                return True
        source.put_back(source.unmark())
        return False

    def _say_until(
        self, kind: type[Text | Reasoning], marker: str, lead: str = ""
    ) -> Reading[tuple[bool, str] | None]:
        """Passes on the text before `marker`, after `lead` if there is any such text.

        Returns whether there was, and the blank space before the marker; or None if none came.
        """
        blanks: list[str] = []
        has_text = False
        while True:
            text, is_found = self._input.take_until(marker)
            if body := text.rstrip():
                self._say(kind, ("" if has_text else lead) + "".join(blanks) + body)
                blanks, has_text = [], True
            blanks.append(text[len(body) :])
            if is_found:
                return has_text, "".join(blanks)
            if self._input.has_ended:
                self._say(kind, "".join(blanks))
                return None
            yield

    def _skip_margin(self) -> Reading[str]:
        """Takes the blank space after a marker, but leaves a new line its indentation."""
        blank = yield from self._input.take(BLANK)
        margin = blank[: blank.rfind("\n") + 1]
        if not margin or not (yield from self._input.has_more()):
            return blank
        self._input.put_back(blank[len(margin) :])
        return margin

    def _say(self, kind: type[Text | Reasoning], text: str) -> None:
        if text:
            self._events.append(kind(text))


class _Input:
    """Holds the part of a reply that has arrived and has not been taken."""

    def __init__(self) -> None:
        self.has_ended = False
        self._text, self._at = "", 0
        self._marked: list[str] | None = None

    def extend(self, text: str, is_last: bool) -> None:
        self._text, self._at, self.has_ended = self._text[self._at :] + text, 0, is_last

    def mark(self) -> None:
        self._marked = []

    def unmark(self) -> str:
        """Returns all that was taken since the mark."""
        taken, self._marked = "".join(self._marked or ()), None
        return taken

    def put_back(self, taken: str) -> None:
        """Undoes the taking of the latest text, which may have come in earlier pieces."""
        if len(taken) <= self._at:
            self._at -= len(taken)
        else:
            self._text, self._at = taken + self._text[self._at :], 0

    def has_more(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._at < len(self._text)

    def take_all(self) -> str:
        return self._take_to(len(self._text))

    def take_one(self) -> Reading[str]:
        return self._take_to(self._at + 1) if (yield from self.has_more()) else ""

    def take(self, run: re.Pattern[str]) -> Reading[str]:
        """Takes the longest run of a class of characters."""
        parts = []
        while (yield from self.has_more()):
            match = run.match(self._text, self._at)
            assert match is not None
            parts.append(self._take_to(match.end()))
            if self._at < len(self._text):
                break
        return "".join(parts)

    def take_until(self, marker: str) -> tuple[str, bool]:
        """Takes what surely comes before `marker`, and then the marker if it is here."""
        text = self._text
        if (end := text.find(marker, self._at)) >= 0:
            before = self._take_to(end)
            self._take_to(end + len(marker))
            return before, True
        end = len(text) if self.has_ended else max(self._at, len(text) - len(marker) + 1)
        while not marker.startswith(text[end:]):
            end += 1
        return self._take_to(end), False

    def skip(self, marker: str) -> Reading[bool]:
        """Takes `marker` if it comes next."""
        while (ahead := self._text[self._at : self._at + len(marker)]) != marker:
            if self.has_ended or not marker.startswith(ahead):
                return False
            yield
        self._take_to(self._at + len(marker))
        return True

    def _take_to(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        if self._marked is not None:
            self._marked.append(taken)
        return taken


def _json_object(source: _Input) -> Reading[str]:
    """Takes an object, in whose strings a marker is text. Gives up early on what cannot be JSON."""
    if not (yield from source.skip("{")):
        return ""
    parts, depth = ["{"], 1
    while depth:
        parts += (yield from source.take(JSON_SCALARS)), (sign := (yield from source.take_one()))
        if sign == '"':
            parts += yield from _json_string(source)
        elif sign in ("{", "[", "}", "]"):
            depth += 1 if sign in "{[" else -1
        else:
            return ""
    return "".join(parts)


def _json_string(source: _Input) -> Reading[list[str]]:
    """Takes the rest of a string whose opening quote has been taken."""
    parts: list[str] = []
    while True:
        parts += (yield from source.take(JSON_STRING)), (sign := (yield from source.take_one()))
        if sign != "\\":
            return parts
        parts.append((yield from source.take_one()))


def _call_of(text: str) -> Call | None:
    """An object is a call only if a `Call` holds all of it, and a client could send that back."""
    try:
        json.loads(text)
        members = list(_members(text))
        fields = {key: (value, spelling) for key, value, spelling in members}
        if len(fields) < len(members) or fields.pop("type", ["function"])[0] != "function":
            return None
        name, _ = fields.pop("name", (None, ""))
        key = "arguments" if "arguments" in fields else "parameters"
        arguments, spelling = fields.pop(key, ({}, "{}"))
        if isinstance(arguments, str):  # some models quote the object
            arguments, spelling = json.loads(arguments), arguments
        if fields or not isinstance(name, str) or not isinstance(arguments, dict):
            return None
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        return Call(name, spelling) if _depth(arguments) <= MAX_DEPTH else None
    except (ValueError, RecursionError):  # also for NaN, and for half of a surrogate pair
        return None


def _members(text: str) -> Iterator[tuple[str, Any, str]]:
    """Yields each key of a valid JSON object, with its value and the text of that value."""
    decode, end = json.JSONDecoder().raw_decode, 0
    while (start := text.find('"', end)) >= 0:
        key, end = decode(text, start)
        start = text.index(":", end) + 1
        while text[start].isspace():
            start += 1
        value, end = decode(text, start)
        yield key, value, text[start:end]


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0
