"""Splits a model's reply into reasoning, text and tool calls, by a description of its format."""

from .events import Arguments, Call, CallEnd, Reasoning, ReplyEvent, Text
from .formats import THINKING_FORMATS, ReplyFormat
from .parser import CallError, ReplyParser

__all__ = [
    "THINKING_FORMATS",
    "Arguments",
    "Call",
    "CallEnd",
    "CallError",
    "Reasoning",
    "ReplyEvent",
    "ReplyFormat",
    "ReplyParser",
    "Text",
]
