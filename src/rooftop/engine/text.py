"""Token ids to text as they come, holding back whatever a later token could still change."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"  # what a decoder makes of part of a character


class TextStream:
    """The strings that `push` and `flush` return join to the whole text, up to a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], stop: Sequence[str]) -> None:
        self._decode, self._stop = decode, stop
        # A token's text depends on what precedes it, so the window keeps one settled piece.
        self._window: list[int] = []
        self._settled = 0  # tokens of the window
        self._taken = 0  # characters of the window's text
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(INCOMPLETE)[self._taken :]
        self._taken += len(new)
        if new and not text.endswith(INCOMPLETE):
            del self._window[: self._settled]
            self._settled, self._taken = len(self._window), len(self._decode(self._window))
        return self._release(new)

    def flush(self) -> str:
        if self.stopped:
            return ""
        return self._release(self._decode(self._window)[self._taken :]) + self._held

    def _release(self, new: str) -> str:
        text, self._held = self._held + new, ""
        if matches := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stop):
                text, self._held = text[:at], text[at:]
                break
        return text
