"""Splits a reply into thinking, text and tool calls, in the same way however it is cut up.

transformers' response parser finds the tags. The JSON between them is read here, because that
parser raises on a broken call, and Llama's calls have no tags.
"""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from ..engine.text.tokenizer import Tokenizer
from .wire import Json

THINK = {"open": "<think>", "close": "</think>"}
CALL = {"open": "<tool_call>", "close": "</tool_call>"}


@dataclass(frozen=True)
class Dialect:
    """What a chat template teaches its model to write."""

    thinks: bool
    calls: Literal["tagged", "bare"] | None  # as Qwen does, or as Llama 3 does


def dialect_of(tokenizer: Tokenizer) -> Dialect:
    template = tokenizer.template

    def uses(tags: dict[str, str]) -> bool:
        return tags["open"] in template and not tokenizer.hidden_tokens(list(tags.values()))

    if uses(CALL) and "<function=" not in template:  # Qwen3-Coder puts XML between the same tags
        return Dialect(uses(THINK), "tagged")
    is_llama = "<|start_header_id|>" in template and '"parameters": ' in template
    return Dialect(uses(THINK), "bare" if is_llama else None)


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class Splitter:
    """The blank space on both sides of a tag belongs to the markup."""

    def __init__(self, dialect: Dialect, prompt: str, tools: Collection[str]) -> None:
        tags = {"reasoning": THINK} if dialect.thinks else {}
        if tools and dialect.calls == "tagged":
            tags["call"] = CALL
        self._tools = tools
        self._parser = None
        self._blank = ""  # held back, since a tag may follow
        self._follows_tag = False
        self._call = ""  # the text of a tagged call, so far
        # The whole content so far, for as long as it could be bare calls.
        self._bare = "" if tools and dialect.calls == "bare" else None
        if tags:
            template = {"start_anchor_pattern": r"\A", "fields": {**tags, "content": {}}}
            self._parser = ResponseParser(template, prefix="")
            if dialect.thinks and prompt.rstrip().endswith(THINK["open"]):
                self.feed(THINK["open"], is_last=False)

    def feed(self, text: str, is_last: bool) -> Parts:
        parts = Parts()
        if self._parser is None:
            parts.content = text
        else:
            self._sort(self._parser.feed(text), parts)
            if is_last:
                self._sort(self._parser.finalize()[1], parts)
                parts.content += self._blank
        if self._bare is not None:
            self._hold_bare_calls(self._bare + parts.content, is_last, parts)
        return parts

    def _sort(self, events: Iterable[Json], parts: Parts) -> None:
        for event in events:
            region = event["field"]
            if event["type"] != "region_chunk":
                if region != "content":
                    self._cross_tag(parts)
            elif region == "call":
                self._call += event["text"]
            else:
                setattr(parts, region, getattr(parts, region) + self._trimmed(event["text"]))

    def _cross_tag(self, parts: Parts) -> None:
        calls = _read_calls(self._call)
        parts.calls += calls
        if not calls:  # a broken call, or one that was cut off, is shown for what it is
            parts.content += self._call.strip()
        self._call, self._blank, self._follows_tag = "", "", True

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._follows_tag else self._blank + text
        self._follows_tag &= not text
        body = text.rstrip()
        self._blank = text[len(body) :]
        return body

    def _hold_bare_calls(self, text: str, is_last: bool, parts: Parts) -> None:
        if not is_last and text.lstrip()[:1] in ("", "{"):
            self._bare, parts.content = text, ""
            return
        self._bare, calls = None, _read_calls(text)
        if calls and all(call.name in self._tools for call in calls):
            parts.content, parts.calls = "", calls
        else:
            parts.content = text


def _read_calls(text: str) -> list[Call]:
    """Empty unless all of the text is calls."""
    calls, decoder = [], json.JSONDecoder()
    try:
        while text := text.lstrip(" \t\r\n;"):
            call, end = decoder.raw_decode(text)
            if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                return []
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if not isinstance(arguments, dict):
                return []
            calls.append(
                Call(call["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
            )
            text = text[end:]
    except (ValueError, RecursionError):
        return []
    return calls
