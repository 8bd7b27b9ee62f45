"""One choice of a reply, as JSON. A whole reply is written as a stream of one piece."""

import secrets
from dataclasses import dataclass
from typing import Protocol

from ..engine import Piece
from ..engine.text.tokenizer import Tokenizer
from .logprobs import CompletionLogprobs, chat_logprobs
from .markup import Call, Splitter
from .wire import Json


class Choice(Protocol):
    def write(self, piece: Piece) -> Json:
        """The choice's own fields."""


@dataclass
class TextChoice:
    echoed: str
    logprobs: CompletionLogprobs | None
    prompt_ids: list[int] | None  # if they are to be reported

    def write(self, piece: Piece) -> Json:
        text, self.echoed = self.echoed + piece.text, ""
        fields: Json = {
            "text": text,
            "logprobs": self.logprobs and self.logprobs.of(piece),
            "finish_reason": piece.finish_reason,
        }
        if self.prompt_ids is not None:
            fields["prompt_token_ids"], self.prompt_ids = self.prompt_ids, None
        return fields


@dataclass
class ChatChoice:
    tokenizer: Tokenizer
    splitter: Splitter
    streams: bool
    parallel_calls: bool
    _calls: int = 0
    _has_begun: bool = False

    def write(self, piece: Piece) -> Json:
        parts = self.splitter.feed(piece.text, is_last=piece.finish_reason is not None)
        message: Json = {}
        if not self._has_begun:
            self._has_begun = True
            message = {"role": "assistant", "content": None if parts.calls else ""}
        if parts.content:
            message["content"] = parts.content
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if calls := parts.calls if self.parallel_calls else parts.calls[: 1 - self._calls]:
            message["tool_calls"] = list(map(self._tool_call, calls))
        has_called = self._calls and piece.finish_reason == "stop"
        return {
            "delta" if self.streams else "message": message,
            "logprobs": None if piece.logprobs is None else chat_logprobs(self.tokenizer, piece),
            "finish_reason": "tool_calls" if has_called else piece.finish_reason,
        }

    def _tool_call(self, call: Call) -> Json:
        place = {"index": self._calls} if self.streams else {}
        self._calls += 1
        name = f"call_{secrets.token_hex(12)}"
        return {**place, "id": name, "type": "function", "function": call._asdict()}
