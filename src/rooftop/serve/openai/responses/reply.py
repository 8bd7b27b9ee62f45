"""A response and its events."""

import itertools
import secrets
import time
from collections.abc import Iterator

from ....engine import Piece
from ....engine.text.replies import Arguments, Reasoning, ReplyEvent, Text
from ...errors import ApiError, blaming
from ...jobs import ServedModel, Usage
from ...protocol.blocks import Block, BlockWriter
from ...wire import Json, sliced, to_json, to_utf8, typed_event
from ..common import error_fields
from .store import Store

# Each kind of block has a prefix for its ids, and a name for its events.
PREFIXES = {Reasoning: "rs", Text: "msg", Arguments: "fc"}
NAMES = {Reasoning: "reasoning_text", Text: "output_text", Arguments: "function_call_arguments"}


class ResponseWriter(BlockWriter):
    """It stores its output after `history`, the items so far, unless that is None."""

    def __init__(
        self, model: ServedModel, streams: bool, echo: Json, store: Store, history: bytes | None
    ) -> None:
        super().__init__(streams)
        self._id, self._item_id = f"resp_{secrets.token_hex(24)}", secrets.token_hex(12)
        head = {"id": self._id, "object": "response", "created_at": int(time.time())}
        with blaming("tools"):  # a schema may hold NaN
            self._head = to_json(head | {"model": model.name, "error": None} | echo)
        self._store, self._history = store, history
        self._thought = _ThoughtMeter(model)
        self._numbers = itertools.count()
        self.kept_bytes = len(self._head) + len(history or b"")

    def begin(self) -> Iterator[str]:
        for name in ("created", "in_progress") if self.streams else ():
            yield from sliced(self._announced(name, self._response("in_progress", [], None)))

    def write(self, piece: Piece, events: list[ReplyEvent]) -> Iterator[str]:
        self._thought.add(piece, events)
        return super().write(piece, events)

    def opened(self, block: Block) -> str:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind is not Arguments:
            item["content"] = []
        added = self._event("output_item.added", output_index=block.index, item=item)
        return added + self._part_event("added", block)

    def extended(self, block: Block, text: str) -> str:
        return self._text_event("delta", block, delta=text)

    def closed(self, block: Block) -> str:
        is_call = block.kind is Arguments
        whole = {"name": block.name, "arguments": block.text} if is_call else {"text": block.text}
        return (
            self._text_event("done", block, **whole)
            + self._part_event("done", block)
            + self._event("output_item.done", output_index=block.index, item=self._item(block))
        )

    def ended(self, usage: Usage) -> str:
        output = list(map(self._item, self.blocks))
        if self._history is not None:
            items = self._history, to_utf8(output)[1:-1]
            self._store.keep(self._id, b",".join(filter(None, items)))
        thinks = any(block.kind is Reasoning for block in self.blocks)
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._thought.tokens if thinks else 0},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        status = "incomplete" if self.is_cut_off else "completed"
        response = self._response(status, output, counts)
        return self._announced(status, response) if self.streams else response

    def fail(self, error: ApiError) -> str:
        """The event's type has the fields at its top, but the SDK raises only for `error`."""
        fields = error_fields(error)
        flat = {key: fields[key] for key in ("code", "message", "param")}
        return typed_event("error", sequence_number=next(self._numbers), **flat, error=fields)

    def _response(self, status: str, output: list[Json], usage: Json | None) -> str:
        cause = {"reason": "max_output_tokens"} if status == "incomplete" else None
        fields = {"status": status, "incomplete_details": cause, "output": output, "usage": usage}
        return f"{self._head[:-1]},{to_json(fields)[1:]}"

    def _announced(self, name: str, response: str) -> str:
        opening = self._event(name).removesuffix("}\n\n")
        return f'{opening},"response":{response}}}\n\n'

    def _item(self, block: Block) -> Json:
        item = {"id": self._id_of(block), "status": "completed" if block.is_whole else "incomplete"}
        if block.kind is Reasoning:
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.kind is Text:
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        call = {"call_id": f"call_{self._item_id}{block.index}", "name": block.name}
        return {"type": "function_call", **item, **call, "arguments": block.text}

    def _id_of(self, block: Block) -> str:
        return f"{PREFIXES[block.kind]}_{self._item_id}{block.index}"

    def _event(self, name: str, /, **fields: object) -> str:
        return typed_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id_of(block), "output_index": block.index}
        return place if block.kind is Arguments else place | {"content_index": 0}

    def _part_event(self, stage: str, block: Block) -> str:
        if block.kind is Arguments:
            return ""
        return self._event(f"content_part.{stage}", **self._place(block), part=_part(block))

    def _text_event(self, stage: str, block: Block, **fields: object) -> str:
        if block.kind is Text:
            fields["logprobs"] = []
        return self._event(f"{NAMES[block.kind]}.{stage}", **self._place(block), **fields)


def _part(block: Block) -> Json:
    part = {"type": NAMES[block.kind], "text": block.text}
    return {**part, "annotations": [], "logprobs": []} if block.kind is Text else part


class _ThoughtMeter:
    """Counts the tokens up to the marker that ends the thinking, however they came in pieces."""

    def __init__(self, model: ServedModel) -> None:
        thinking, self._spell = model.chats.format.thinking, model.tokenizer.token_bytes
        self._marker = thinking.close.encode() if thinking else b""
        self._ending, self._is_over = b"", not thinking
        self.tokens = 0

    def add(self, piece: Piece, events: list[ReplyEvent]) -> None:
        for token in piece.token_ids:
            if self._is_over:
                break
            self.tokens += 1
            self._ending = self._ending[-len(self._marker) :] + self._spell(token)
            self._is_over = self._marker in self._ending
        self._is_over |= any(not isinstance(event, Reasoning) for event in events)
