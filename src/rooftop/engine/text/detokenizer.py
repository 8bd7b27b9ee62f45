"""Turns token ids into text as they come, and holds back what a later token could change."""

import bisect
from collections.abc import Callable, Mapping, Sequence

INCOMPLETE = "\ufffd"  # what a decoder makes of part of a character
CONTEXT_TOKENS = 6
LONGEST_WINDOW = 64  # tokens; no character needs as many
BULK_TOKENS = 24  # that are decoded together, well within that window


class TextStream:
    """The strings that its methods return join to the whole text, up to a stop string."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stop: Sequence[str],
        after: Sequence[int] = (),
        spelt: Mapping[int, str] | None = None,
        include_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """`after` is a prompt that the text continues, so that a first word keeps its space.

        `spelt` has special tokens that `decode` leaves out, but that must show or stop the text.
        A stop string that ends within the first `min_tokens` is text like any other.
        """
        self._decode, self._spelt = decode, spelt or {}
        self._stop, self._includes_stop = sorted(stop), include_stop
        # A token's text depends on what precedes it, so the window keeps one settled piece.
        self._window = list(after[-CONTEXT_TOKENS:])
        while INCOMPLETE in decode(self._window):  # half a character is no context
            del self._window[0]
        self._settled = len(self._window)  # tokens of the window
        self._taken = len(decode(self._window))  # characters of the window's text
        self._held = ""
        self._until_stops = min_tokens + 1  # tokens, of which the last is the first that can stop
        self.stopped = False

    def push(self, token: int) -> str:
        self._until_stops -= 1
        if token in self._spelt:  # it ends a character that was left incomplete
            rest = self._decode(self._window)[self._taken :]
            self._taken += len(rest)
            return self._release(rest + self._spelt[token])
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(INCOMPLETE)[self._taken :]
        self._taken += len(new)
        if new and not text.endswith(INCOMPLETE):
            del self._window[: self._settled]
            self._settled, self._taken = len(self._window), len(self._decode(self._window))
        elif len(self._window) > LONGEST_WINDOW:  # else each token would cost more than the last
            unfinished = text.endswith(INCOMPLETE)
            new += text[self._taken : len(text) - unfinished]
            del self._window[:-CONTEXT_TOKENS]
            self._settled, self._taken = 0, max(0, len(self._decode(self._window)) - unfinished)
        return self._release(new) if self._stop else new

    def extend(self, tokens: list[int]) -> tuple[str, int]:
        """Pushes tokens until the text has stopped. Returns the text, and how many it took."""
        text, taken = "", 0
        while taken < len(tokens) and not self.stopped:
            bulk = tokens[taken : taken + (1 if self._stop or self._spelt else BULK_TOKENS)]
            text += self._push_together(bulk) or "".join(map(self.push, bulk))
            taken += len(bulk)
        return text, taken

    def flush(self) -> str:
        if self.stopped:
            return ""
        return self._release(self._decode(self._window)[self._taken :]) + self._held

    def _push_together(self, tokens: list[int]) -> str | None:
        """Saves two decodings a token, but only where it leaves all just as `push` would."""
        if len(tokens) == 1 or len(window := self._window + tokens) > LONGEST_WINDOW:
            return None
        text, last = self._decode(window), self._decode(tokens[-1:])
        if not last or INCOMPLETE in text + last:
            return None
        new = text[self._taken :]
        self._window, self._settled, self._taken = tokens[-1:], 1, len(last)
        return new

    def _release(self, new: str) -> str:
        text, seen, self._held = self._held + new, len(self._held), ""
        starts = ((text.find(stop, max(0, seen + 1 - len(stop))), stop) for stop in self._stop)
        if self._until_stops <= 0 and (matches := [(at, len(s)) for at, s in starts if at >= 0]):
            self.stopped, (at, length) = True, min(matches)
            return text[: at + length if self._includes_stop else at]
        for at in range(len(text)):
            place = bisect.bisect_left(self._stop, rest := text[at:])  # of any that starts with it
            if place < len(self._stop) and self._stop[place].startswith(rest):
                text, self._held = text[:at], rest
                break
        return text
