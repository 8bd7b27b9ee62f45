"""A message, its events and an error, in Anthropic's shapes."""

import json
import secrets
from collections import deque
from collections.abc import Iterator

from ...engine import Piece, Sampling
from ...engine.text.replies import Arguments, Reasoning, ReplyEvent, Text
from ..errors import ApiError
from ..jobs import ServedModel, Usage
from ..protocol.blocks import Block, BlockWriter
from ..wire import Json, to_json, typed_event

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
DELTAS = {
    Reasoning: ("thinking_delta", "thinking"),
    Text: ("text_delta", "text"),
    Arguments: ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"  # nothing checks it, but clients drop thinking that has none


def error_json(error: ApiError) -> str:
    return to_json({"type": "error", "error": _error(error)})


def _error(error: ApiError) -> Json:
    return {"type": ERROR_TYPES.get(error.status, "invalid_request_error"), "message": str(error)}


class MessageWriter(BlockWriter):
    kept_bytes = 0

    def __init__(
        self,
        model: ServedModel,
        streams: bool,
        max_tokens: int,
        shows_thinking: bool,
        prompt: list[int],
        sampling: Sampling,
    ) -> None:
        super().__init__(streams)
        self._model, self._shows_thinking, self._max_tokens = model, shows_thinking, max_tokens
        self._id, self._prompt_tokens = secrets.token_hex(12), len(prompt)
        self._stop = sampling.stop
        self._last_tokens = deque[int](maxlen=max((len(s.encode()) for s in self._stop), default=0))
        self._has_started = False

    def write(self, piece: Piece, events: list[ReplyEvent]) -> Iterator[str]:
        """Starts a stream with its first piece, since only that says what the cache held."""
        if self.streams and not self._has_started:
            self._has_started = True
            usage = Usage(self._prompt_tokens, piece.cached_tokens)
            yield typed_event("message_start", message=self._message([], usage))
        self._last_tokens += piece.token_ids
        if not self._shows_thinking:
            events = [Reasoning("") if isinstance(e, Reasoning) else e for e in events]
        yield from super().write(piece, events)

    def opened(self, block: Block) -> str:
        content = self._content(block, signature="")
        return typed_event("content_block_start", index=block.index, content_block=content)

    def extended(self, block: Block, text: str) -> str:
        kind, key = DELTAS[block.kind]
        return _delta(block, type=kind, **{key: text}) if text else ""

    def closed(self, block: Block) -> str:
        signed = _delta(block, type="signature_delta", signature=SIGNATURE)
        stop = typed_event("content_block_stop", index=block.index)
        return signed + stop if block.kind is Reasoning else stop

    def ended(self, usage: Usage) -> str:
        stop = self._why_it_stopped(usage)
        if not self.streams:
            return to_json(self._message(list(map(self._content, self.blocks)), usage) | stop)
        delta = typed_event("message_delta", delta=stop, usage=_usage(usage))
        return delta + typed_event("message_stop")

    def fail(self, error: ApiError) -> str:
        return typed_event("error", error=_error(error))

    def _message(self, content: list[Json], usage: Usage) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model.name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _content(self, block: Block, signature: str = SIGNATURE) -> Json:
        if block.kind is Reasoning:
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        if block.kind is Text:
            return {"type": "text", "text": block.text}
        id, input = f"toolu_{self._id}{block.index}", json.loads(block.text or "{}")
        return {"type": "tool_use", "id": id, "name": block.name, "input": input}

    def _why_it_stopped(self, usage: Usage) -> Json:
        calls = [block.is_whole for block in self.blocks if block.kind is Arguments]
        reason, sequence = "end_turn", None
        if self.is_cut_off:
            has_all = usage.generated_tokens == self._max_tokens
            reason = "max_tokens" if has_all else "model_context_window_exceeded"
        elif calls and all(calls):
            reason = "tool_use"
        elif sequence := self._stop_sequence():
            reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_sequence(self) -> str | None:
        """Any that the last tokens spell has ended the answer, and the earliest wins."""
        tokenizer, tokens = self._model.tokenizer, list(self._last_tokens)
        spellings = list(map(tokenizer.token_bytes, tokens))
        is_special = tokens and spellings[-1].strip() and not tokenizer.decode(tokens[-1:])
        if is_special and spellings[-1].decode() not in self._stop:  # so it is an end token
            return None
        ending = b"".join(spellings)
        found = [(at, stop) for stop in self._stop if (at := ending.find(stop.encode())) >= 0]
        return min(found)[1] if found else None


def _delta(block: Block, **delta: str) -> str:
    return typed_event("content_block_delta", index=block.index, delta=delta)


def _usage(usage: Usage) -> Json:
    """Anthropic's input tokens leave out those that were read from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.generated_tokens,
    }
