"""The tokenizer's routes, in vLLM's shapes, which lm-evaluation-harness uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from ..runtime.checks import integer
from .admission import Admission, Lanes
from .clients import Client
from .errors import BadField, Unsupported, blaming
from .jobs import ServedModel
from .openai.chat import ChatBody
from .settings import MAX_BODY_BYTES
from .streaming import Sender, request_body
from .wire import Body, Json, json_array, sliced, to_json, whole

# Tokenising takes over a hundred times the memory of its text, so its body has a lower limit.
TEXT_BYTES = 3 << 19
TEXT_BYTES_PER_TOKEN = 8  # of the context, where that allows more
MAX_TOKENS = 1 << 18  # to decode or to count in a chat, or the context if that is more


class TokenizeBody(Body):
    prompt: str | None = None
    messages: Any = None
    add_special_tokens: bool = True
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: list[Any]


def tokenize(model: ServedModel, limit: int, content: bytes) -> str:
    body = TokenizeBody.parse(content)
    if body.return_token_strs:
        raise Unsupported("return_token_strs", "the spellings of tokens; use /detokenize")
    if body.messages is not None:
        ids = ChatBody.parse(content).prompt(model, limit).ids
    elif body.prompt is not None:
        ids = model.tokenizer.encode(body.prompt, body.add_special_tokens)
    else:
        raise BadField("prompt", "is required, unless there are messages")
    tokens = "".join(json_array(ids, at_a_time=4096))  # one call would hold the GIL
    return f'{{"tokens":{tokens},"count":{len(ids)},"max_model_len":{model.engine.max_context}}}'


class TokenizerRoutes:
    def __init__(self, model: ServedModel, admission: Admission) -> None:
        self._model, self._tokenizer, self._admission = model, model.tokenizer, admission
        context, self._vocabulary = model.engine.max_context, model.engine.vocab_size
        self._max_tokens = max(MAX_TOKENS, context)
        self._lanes = Lanes()  # of its own, so that no chat waits for these routes
        fitting = TEXT_BYTES_PER_TOKEN * context
        self._text_limit = min(max(TEXT_BYTES, fitting), MAX_BODY_BYTES)

    def info(self) -> Json:
        return {**self._tokenizer.named_tokens, "chat_template": self._tokenizer.template or None}

    def counting(self, work: Callable[[ServedModel, int, bytes], str]) -> ASGIApp:
        """Makes a route of a function that takes the most tokens of a chat, and a body."""
        return partial(
            self._convert, partial(work, self._model, self._max_tokens), self._text_limit
        )

    async def detokenize(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._convert(self._text_of, MAX_BODY_BYTES, scope, receive, send)

    async def _convert(
        self, work: Callable[[bytes], str], limit: int, scope: Scope, receive: Receive, send: Send
    ) -> None:
        async with request_body(scope, receive, self._admission, limit) as body:
            reply = await self._lanes.run(len(body), partial(work, body))
        del body
        async with self._admission.keeping(Client.of(scope), len(reply)):
            sender = Sender(send)
            await sender.write(sliced(reply))
            await sender.flush(is_last=True)

    def _text_of(self, content: bytes) -> str:
        tokens, limit = DetokenizeBody.parse(content).tokens, self._max_tokens
        if len(tokens) > limit:
            raise BadField("tokens", f"may hold {limit} ids at most")
        with blaming("tokens"):
            ids = [integer("a token id", whole(token), 0, self._vocabulary - 1) for token in tokens]
        return to_json({"prompt": self._tokenizer.decode(ids, special_tokens=True)})
