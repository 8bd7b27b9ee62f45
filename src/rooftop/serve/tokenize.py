"""The tokenizer's routes, in vLLM's shapes, which lm-evaluation-harness uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.types import Receive, Scope, Send

from ..runtime.checks import integer
from .admission import Admission, Lanes
from .clients import SLICE_BYTES, Client
from .errors import BadField, Unsupported, blaming
from .jobs import ServedModel
from .settings import MAX_BODY_BYTES
from .streaming import Sender, request_body
from .wire import Body, Json, json_array, to_json, whole

# Tokenising takes over a hundred times the memory of its text, so its body has a lower limit.
TEXT_BYTES = 3 << 19
TEXT_BYTES_PER_TOKEN = 8  # of the context, where that allows more
MAX_TOKENS = 1 << 18  # to decode at once, or the context if that is more: decoding holds the GIL


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: list[Any]


class TokenizerRoutes:
    def __init__(self, model: ServedModel, admission: Admission) -> None:
        self._tokenizer, self._admission = model.tokenizer, admission
        self._context, self._vocabulary = model.engine.max_context, model.engine.vocab_size
        self._lanes = Lanes()  # of its own, so that no chat waits for these routes
        fitting = TEXT_BYTES_PER_TOKEN * self._context
        self._text_limit = min(max(TEXT_BYTES, fitting), MAX_BODY_BYTES)

    def info(self) -> Json:
        return {**self._tokenizer.named_tokens, "chat_template": self._tokenizer.template or None}

    async def tokenize(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._convert(self._tokens_of, self._text_limit, scope, receive, send)

    async def detokenize(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._convert(self._text_of, MAX_BODY_BYTES, scope, receive, send)

    async def _convert(
        self, work: Callable[[bytes], str], limit: int, scope: Scope, receive: Receive, send: Send
    ) -> None:
        async with request_body(scope, receive, self._admission, limit) as body:
            reply = await self._lanes.run(len(body), partial(work, body))
        del body
        async with self._admission.keeping(Client.of(scope), len(reply)):
            sender, starts = Sender(send), range(0, len(reply), SLICE_BYTES)
            await sender.write(reply[start : start + SLICE_BYTES] for start in starts)
            await sender.flush(is_last=True)

    def _tokens_of(self, content: bytes) -> str:
        body = TokenizeBody.parse(content)
        if body.return_token_strs:
            raise Unsupported("return_token_strs", "the spellings of tokens; use /detokenize")
        ids = self._tokenizer.encode(body.prompt, body.add_special_tokens)
        tokens = "".join(json_array(ids, at_a_time=4096))  # one call would hold the GIL
        return f'{{"tokens":{tokens},"count":{len(ids)},"max_model_len":{self._context}}}'

    def _text_of(self, content: bytes) -> str:
        tokens, limit = DetokenizeBody.parse(content).tokens, max(MAX_TOKENS, self._context)
        if len(tokens) > limit:
            raise BadField("tokens", f"may hold {limit} ids at most")
        with blaming("tokens"):
            ids = [integer("a token id", whole(token), 0, self._vocabulary - 1) for token in tokens]
        return to_json({"prompt": self._tokenizer.decode(ids, special_tokens=True)})
