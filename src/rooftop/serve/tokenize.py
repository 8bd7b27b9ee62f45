"""The tokenizer's routes, in vLLM's shapes, which lm-evaluation-harness uses."""

from collections.abc import Callable
from typing import Any

from starlette.types import Receive, Scope, Send

from ..runtime.checks import integer
from .admission import Admission, Lanes
from .errors import Unsupported, blaming
from .jobs import ServedModel
from .settings import MAX_BODY_BYTES
from .streaming import Sender, request_body
from .wire import Body, Json, to_json, whole

# Tokenising takes over a hundred times the memory of its text, so these bodies have a lower limit.
TEXT_BYTES = 3 << 19
TEXT_BYTES_PER_TOKEN = 8  # of the context, where that allows more
FRAGMENT_CHARACTERS = 16 << 10


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: list[Any]


class TokenizerRoutes:
    def __init__(self, model: ServedModel, admission: Admission) -> None:
        self._model, self._tokenizer, self._admission = model, model.tokenizer, admission
        self._lanes = Lanes()  # of its own, so that no chat waits for these routes
        fitting = TEXT_BYTES_PER_TOKEN * model.engine.max_context
        self._limit = min(max(TEXT_BYTES, fitting), MAX_BODY_BYTES)

    def info(self) -> Json:
        return {**self._tokenizer.named_tokens, "chat_template": self._tokenizer.template or None}

    async def tokenize(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._convert(self._tokens_of, scope, receive, send)

    async def detokenize(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._convert(self._text_of, scope, receive, send)

    async def _convert(
        self, work: Callable[[bytes], Json], scope: Scope, receive: Receive, send: Send
    ) -> None:
        # The body's room is held while the reply is sent, and so bounds the unread replies too.
        async with request_body(scope, receive, self._admission, self._limit) as body:
            text = await self._lanes.run(len(body), lambda: to_json(work(body)))
            sender, step = Sender(send), FRAGMENT_CHARACTERS
            await sender.write(text[at : at + step] for at in range(0, len(text), step))
            await sender.flush(is_last=True)

    def _tokens_of(self, content: bytes) -> Json:
        body = TokenizeBody.parse(content)
        if body.return_token_strs:
            raise Unsupported("return_token_strs", "the spellings of tokens; use /detokenize")
        ids = self._tokenizer.encode(body.prompt, body.add_special_tokens)
        return {"tokens": ids, "count": len(ids), "max_model_len": self._model.engine.max_context}

    def _text_of(self, content: bytes) -> Json:
        tokens, last = DetokenizeBody.parse(content).tokens, self._model.engine.vocab_size - 1
        with blaming("tokens"):
            ids = [integer("a token id", whole(token), 0, last) for token in tokens]
        return {"prompt": self._tokenizer.decode(ids, special_tokens=True)}
