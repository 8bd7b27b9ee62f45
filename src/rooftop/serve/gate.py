"""What every request passes first: the API key, and the limit on its size."""

import hmac

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError
from .metrics import Metrics
from .settings import MAX_BODY_BYTES

OPEN_PATH = "/health"


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._key = None if api_key is None else api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        app = self._app
        if scope["path"] != OPEN_PATH and not self._admits(dict(scope["headers"])):
            message = "this server needs its API key, as 'Authorization: Bearer KEY'"
            app = ApiError(401, message, code="invalid_api_key").response()
        await app(scope, receive, counting)

    def _admits(self, headers: dict[bytes, bytes]) -> bool:
        if self._key is None:
            return True
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is over {MAX_BODY_BYTES} bytes", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "the body was cut short") from None
    return bytes(body)
