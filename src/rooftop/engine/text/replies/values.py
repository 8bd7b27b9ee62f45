"""Reads the values of a call as they arrive, and passes on only what can begin valid JSON."""

import json
import re
from collections.abc import Callable

from .source import Malformed, Reading, Source, Unfit

Say = Callable[[str], None]

MAX_DEPTH = 64  # of a call's arguments, so that a template can always print them again
GEMMA_QUOTE = '<|"|>'
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them

JSON_BLANK = re.compile(r"[ \t\r\n]*")
SCALAR = re.compile(r"[\w.+-]*")
UNESCAPED = re.compile(r'[^"\\\x00-\x1f]*')
BARE_KEY = re.compile(r"[^:{}<]*")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class JsonReader:
    """Says a value's own text, unless a client could not send that value back."""

    def __init__(self, source: Source, say: Say) -> None:
        self._source, self._say = source, say

    def object(self, depth: int = 1) -> Reading[None]:
        return self._items("{", self._member, "}", depth)

    def value(self, depth: int = 1) -> Reading[None]:
        """Reads a value that lies within `depth` others, and the blank space around it."""
        yield from self._blank()
        if (yield from self._source.is_next("{")):
            yield from self.object(depth + 1)
        elif (yield from self._source.is_next("[")):
            yield from self._items("[", self.value, "]", depth + 1)
        else:
            yield from self._scalar()
        yield from self._blank()

    def string(self) -> Reading[None]:
        source = self._source
        self._say((yield from source.expect('"')))
        while not (yield from source.skip('"')):
            self._say((yield from source.take_some(UNESCAPED)) or (yield from self._escape()))
        self._say('"')

    def _items(
        self, open: str, item: Callable[[int], Reading[None]], close: str, depth: int
    ) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise Unfit
        self._say((yield from self._source.expect(open)))
        yield from self._blank()
        if not (yield from self._source.is_next(close)):
            yield from item(depth)
            while (yield from self._source.skip(",")):
                self._say(",")
                yield from item(depth)
        self._say((yield from self._source.expect(close)))

    def _member(self, depth: int) -> Reading[None]:
        yield from self._blank()
        yield from self._key()
        yield from self._blank()
        self._say((yield from self._source.expect(":")))
        yield from self.value(depth)

    def _key(self) -> Reading[None]:
        return self.string()

    def _scalar(self) -> Reading[None]:
        if (yield from self._source.is_next('"')):
            yield from self.string()
        else:
            self._say(_checked(self._word((yield from self._source.take(SCALAR)))))

    def _word(self, text: str) -> str:
        return text

    def _escape(self) -> Reading[str]:
        source = self._source
        escape = (yield from source.expect("\\")) + (yield from source.take_exactly(1))
        if escape == "\\u":
            escape += yield from source.take_exactly(4)
            if "d8" <= escape[2:4].lower() <= "db":  # the first half of a surrogate pair
                escape += yield from source.take_exactly(6)
        _checked(f'"{escape}"')
        return escape

    def _blank(self) -> Reading[None]:
        self._say((yield from self._source.take(JSON_BLANK)))


class GemmaReader(JsonReader):
    """Gemma 4 leaves keys bare, and puts a string between two tokens without escaping it."""

    def _key(self) -> Reading[None]:
        if (yield from self._source.is_next(GEMMA_QUOTE)):
            yield from self._scalar()
        else:
            self._say(quoted((yield from self._source.take(BARE_KEY)).strip()))

    def _scalar(self) -> Reading[None]:
        if (yield from self._source.skip(GEMMA_QUOTE)):
            self._say('"')
            yield from say_until(self._source, GEMMA_QUOTE, escaping(self._say))
            self._say('"')
        else:
            yield from super()._scalar()

    def _word(self, text: str) -> str:
        return PYTHON_WORDS.get(text, text)


def escaping(say: Say) -> Say:
    """Makes raw text into the inside of a JSON string."""
    return lambda text: say(quoted(text)[1:-1])


def say_until(source: Source, marker: str, say: Say) -> Reading[None]:
    while True:
        text, is_found = source.take_until(marker)
        say(text)
        if is_found:
            return
        if source.has_ended:
            raise Malformed
        yield


def read_string(source: Source) -> Reading[str]:
    parts: list[str] = []
    yield from JsonReader(source, parts.append).string()
    return str(json.loads("".join(parts)))


def is_json(text: str, depth: int) -> bool:
    """Says whether all of `text` is a value that may lie within `depth` others."""
    try:
        json.dumps(value := json.loads(text), ensure_ascii=False, allow_nan=False).encode()
        return depth + _depth(value) <= MAX_DEPTH
    except (ValueError, RecursionError):  # also for NaN, and for half of a surrogate pair
        return False


def is_unfit(text: str, depth: int) -> bool:
    """Says whether `text` is spelt as JSON, and is too deep or holds too large a number."""
    try:
        json.loads(text, parse_int=str)
    except ValueError:
        return False
    except RecursionError:
        return True
    return not is_json(text, depth)


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _checked(scalar: str) -> str:
    if not is_json(scalar, depth=0):
        raise Unfit if is_unfit(scalar, depth=0) else Malformed
    return scalar
