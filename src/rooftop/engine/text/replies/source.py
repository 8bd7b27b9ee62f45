"""The input of a parser that sleeps wherever it needs the next character."""

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields to wait for more of the reply

BLANK = re.compile(r"\s*")


class Malformed(Exception):
    """What has been read cannot be a call."""


class Unfit(Malformed):
    """A value may fit its schema, and yet no client could take it, or send it back."""


class Source:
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

    def take_exactly(self, count: int) -> Reading[str]:
        while self._at + count > len(self._text):
            if self.has_ended:
                raise Malformed
            yield
        return self._take_to(self._at + count)

    def take_some(self, run: re.Pattern[str]) -> Reading[str]:
        """Takes as much of a run of a class of characters as has arrived, or "" at its end."""
        yield from self.has_more()
        match = run.match(self._text, self._at)
        assert match is not None
        return self._take_to(match.end())

    def take(self, run: re.Pattern[str]) -> Reading[str]:
        """Takes the longest run of a class of characters."""
        parts = []
        while part := (yield from self.take_some(run)):
            parts.append(part)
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

    def is_next(self, marker: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(marker)]) != marker:
            if self.has_ended or not marker.startswith(ahead):
                return False
            yield
        return True

    def skip(self, *markers: str) -> Reading[str]:
        """Takes and returns the first of `markers` that comes next, if any does."""
        for marker in markers:
            if (yield from self.is_next(marker)):
                return self._take_to(self._at + len(marker))
        return ""

    def expect(self, marker: str) -> Reading[str]:
        if not (yield from self.skip(marker)):
            raise Malformed
        return marker

    def _take_to(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        if self._marked is not None:
            self._marked.append(taken)
        return taken
