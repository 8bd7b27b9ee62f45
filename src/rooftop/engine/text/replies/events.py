"""What a reply consists of, whatever the model's format and the client's protocol."""

from dataclasses import dataclass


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
    """The model calls a tool. Only `Arguments` follow, up to a `CallEnd`."""

    name: str


@dataclass(frozen=True)
class Arguments:
    """This is a part of the JSON object that holds a call's arguments."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    """A call that is not whole lacks its last brace, and what the model wrote follows as text."""

    is_whole: bool = True


ReplyEvent = Text | Reasoning | Call | Arguments | CallEnd
