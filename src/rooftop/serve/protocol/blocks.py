"""A reply as a series of blocks of reasoning, text and calls, as Responses and Messages have it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...engine import Piece
from ...engine.text.replies import Arguments, Call, CallEnd, Reasoning, ReplyEvent, Text
from ..jobs import Usage
from ..wire import sliced

Kind = type[Reasoning | Text | Arguments]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # of the tool that it calls
    parts: list[str] = field(default_factory=list)
    is_whole: bool = True

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockWriter:
    """Writes one choice. A protocol gives the events of a stream, and the reply's last text."""

    def __init__(self, streams: bool) -> None:
        self.streams = streams
        self.blocks: list[Block] = []
        self.is_cut_off = False
        self._is_open = False

    def opened(self, block: Block) -> str:
        raise NotImplementedError

    def extended(self, block: Block, text: str) -> str:
        raise NotImplementedError

    def closed(self, block: Block) -> str:
        raise NotImplementedError

    def ended(self, usage: Usage) -> str:
        raise NotImplementedError

    def begin(self) -> Iterator[str]:
        return iter(())

    def write(self, piece: Piece, events: list[ReplyEvent]) -> Iterator[str]:
        for event in events:
            if isinstance(event, Call):
                yield from self._open(Arguments, event.name)
            elif isinstance(event, CallEnd):
                yield from self._close(event.is_whole)
            else:
                if not (self._is_open and self.blocks[-1].kind is type(event)):
                    yield from self._open(type(event))
                self.blocks[-1].parts.append(event.text)
                if self.streams:
                    yield from sliced(self.extended(self.blocks[-1], event.text))
        self.is_cut_off = piece.finish_reason == "length"

    def end(self, usage: Usage) -> Iterator[str]:
        if not self.blocks:  # clients look for the text, even if there is none
            yield from self._open(Text)
        yield from self._close(not self.is_cut_off)
        yield from sliced(self.ended(usage))

    def _open(self, kind: Kind, name: str = "") -> Iterator[str]:
        yield from self._close()
        self.blocks.append(block := Block(kind, len(self.blocks), name))
        self._is_open = True
        if self.streams:
            yield self.opened(block)

    def _close(self, is_whole: bool = True) -> Iterator[str]:
        if self._is_open:
            block, self._is_open = self.blocks[-1], False
            block.parts, block.is_whole = [block.text], is_whole
            if self.streams:
                yield from sliced(self.closed(block))
