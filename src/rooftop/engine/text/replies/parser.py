"""The parser of one reply.

Nothing is lost. A marker counts only where the format allows it, and is text anywhere else. Only
the markers that count are taken out, with the blank space around them.

The parser is a coroutine that sleeps wherever it needs the next character, so it cannot tell how
the reply was cut into pieces.
"""

import re
from collections.abc import Mapping
from functools import partial

from .calls import Draft, ReadCalls, json_arguments
from .events import CallEnd, Reasoning, ReplyEvent, Text
from .formats import (
    BODY,
    END,
    EXACT_MARGIN,
    HARMONY,
    HEADER_MARKERS,
    CallFormat,
    Markers,
    ReplyFormat,
    ends_with,
)
from .signatures import Signature
from .source import BLANK, Malformed, Reading, Source, Unfit

HEADER_WORDS = re.compile(r"[\w =.:/-]*")


class CallError(RuntimeError):
    """A grammar cannot bound a number's exponent or a value's depth."""


class ReplyParser:
    """Parses one reply. The end of `prompt` may have opened its thinking, or closed it already.

    With `previews`, a call is passed on while it is written, and so may end without being whole.
    Such calls are the only events that previews add.

    If calls are held to a grammar, one that cannot be passed on raises a `CallError`.
    With `keeps_blanks`, the answer begins right after the thinking's `EXACT_MARGIN`.
    """

    def __init__(
        self,
        format: ReplyFormat,
        prompt: str = "",
        tools: Mapping[str, Signature] | None = None,
        *,
        is_parallel: bool = True,
        is_held: bool = False,
        keeps_blanks: bool = False,
        previews: bool = False,
    ) -> None:
        self._tools, self._is_parallel, self._previews = tools or {}, is_parallel, previews
        self._input, self._is_held, self._keeps_blanks = Source(), is_held, keeps_blanks
        self._events: list[ReplyEvent] = []
        self._previewed: Draft | None = None
        self._takes_calls = True
        if format == HARMONY:
            self._reading = self._messages()
        else:
            self._reading = self._reply(format.thinking, format.calls if tools else None, prompt)

    def feed(self, text: str, is_last: bool = False) -> list[ReplyEvent]:
        """Takes the next piece, and returns the events that it completes."""
        self._input.extend(text, is_last)
        next(self._reading, None)
        events, self._events = self._events, []
        return events + self._previewed.preview() if self._previewed else events

    def _reply(
        self, thinking: Markers | None, calls: CallFormat | None, prompt: str
    ) -> Reading[None]:
        if thinking and not ends_with(prompt, thinking.close):
            yield from self._thinking(thinking, is_open=ends_with(prompt, thinking.open))
        if calls and not calls.is_bare:
            yield from self._text_and_calls(calls)
        elif calls:
            self._say(Text, (yield from self._calls(partial(_bare, calls))) or "")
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
            yield from self._input.skip(EXACT_MARGIN) if self._keeps_blanks else self._skip_margin()

    def _text_and_calls(self, format: CallFormat) -> Reading[None]:
        """Text on both sides of calls stays apart, by the first blank space that lay between."""
        gap, has_spoken = "", False
        while found := (yield from self._say_until(Text, format.open, gap)):
            has_text, blank = found
            if has_text:
                gap, has_spoken = "", True
            if (broken := (yield from self._calls(partial(_enclosed, format)))) is None:
                margin = yield from self._skip_margin()
                gap = (gap or blank or margin) if has_spoken else ""
            else:
                self._say(Text, gap + blank + format.open + broken)
                gap, has_spoken = "", True

    def _messages(self) -> Reading[None]:
        """Reads the messages of gpt-oss. A blank line parts two of one kind."""
        gaps: dict[type[Text | Reasoning], str] = {Text: "", Reasoning: ""}
        while (yield from self._input.has_more()):
            words = yield from self._header()
            recipient = next((word for word in words if word.startswith("to=")), None)
            kind = Reasoning if "analysis" in words and not recipient else Text
            lead = gaps[kind]
            if recipient:
                read = partial(json_arguments, recipient.removeprefix("to=functions."))
                if (broken := (yield from self._calls(read))) is not None:
                    self._say(Text, f"{lead}{recipient} {broken}")
                    lead, gaps[Text] = "", "\n\n"
            if (found := (yield from self._say_until(kind, END, lead))) and found[0]:
                gaps[kind] = "\n\n"

    def _header(self) -> Reading[list[str]]:
        """Takes a message's header and returns its words, or else leaves the input as it was."""
        source, words = self._input, []
        source.mark()
        while True:
            words += (yield from source.take(HEADER_WORDS)).split()
            if (marker := (yield from source.skip(BODY, *HEADER_MARKERS))) not in HEADER_MARKERS:
                break
        taken = source.unmark()
        is_cut_off = "<|" in taken and not (yield from source.has_more())
        if marker or is_cut_off:
            return words if marker else []
        source.put_back(taken)
        return []

    def _calls(self, read: ReadCalls) -> Reading[str | None]:
        """Returns None after whole calls, or else what it took for one and has not put back."""
        source, draft = self._input, Draft(self._tools, self._is_held)
        self._previewed = draft if self._previews and self._takes_calls else None
        source.mark()
        try:
            yield from read(source, draft)
        except Malformed as error:
            if self._is_held and isinstance(error, Unfit):
                raise CallError("the model's call is too deep, or has too large a number") from None
            if not draft.has_begun:
                source.put_back(source.unmark())
            elif self._previewed:
                self._events += *draft.preview(), CallEnd(is_whole=False)
            return source.unmark()  # reading a begun call again would take quadratic time
        finally:
            self._previewed = None
        source.unmark()
        if self._takes_calls:
            self._events += draft.finish(self._is_parallel)
        self._takes_calls = self._is_parallel
        return None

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


def _enclosed(format: CallFormat, source: Source, draft: Draft) -> Reading[None]:
    """The end of the reply serves as a closing marker too."""
    yield from source.take(BLANK)
    yield from format.read(source, draft)
    if format.close:
        yield from source.take(BLANK)
        if (yield from source.has_more()):
            yield from source.expect(format.close)


def _bare(format: CallFormat, source: Source, draft: Draft) -> Reading[None]:
    yield from source.take(BLANK)
    yield from source.skip(format.open)
    yield from _enclosed(format, source, draft)
    if (yield from source.has_more()):
        raise Malformed
