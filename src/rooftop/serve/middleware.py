"""What every request passes through: its timeouts, and the checks of who may ask."""

import contextlib
import hmac
import ipaddress
import logging
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .admission import Admission
from .clients import Client
from .errors import ApiError, ClientLost
from .log import describe
from .metrics import Metrics
from .settings import Settings

ErrorShape = Callable[[str, ApiError], str]  # the JSON of an error, in the protocol of a path

OPEN_PATH = "/health"
ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}

logger = logging.getLogger("rooftop")


def guarded(
    routes: ASGIApp, settings: Settings, admission: Admission, metrics: Metrics, shape: ErrorShape
) -> ASGIApp:
    """Wraps the routes. The result raises `ClientLost` where its connection should be cut."""

    async def authorised(scope: Scope, receive: Receive, send: Send) -> None:
        if settings.api_key is not None and scope["path"] != OPEN_PATH:
            _check_key(Headers(scope=scope), settings.api_key)
        await routes(scope, receive, send)

    # Errors are explained within CORS, so that a page which is let in can read them.
    inner = _explaining(authorised, shape)
    if origins := settings.allowed_origins:
        inner = CORSMiddleware(inner, origins, ["GET", "POST"], ["*"], allow_private_network=True)

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        client, app = Client(send, metrics), inner
        try:
            _check_site(Headers(scope=scope), settings)
        except ApiError as error:
            client.error = _for_client(error, scope)
            app = _response(error, scope, shape)
        try:
            with admission.watching(client):
                async with client.exchange.block():
                    await app(client.attach(scope), receive, client.send)
        finally:
            if settings.log is not None:
                settings.log(describe(scope, client))

    return watched


def _explaining(app: ASGIApp, shape: ErrorShape) -> ASGIApp:
    async def explained(scope: Scope, receive: Receive, send: Send) -> None:
        client = Client.of(scope)
        try:
            async with client.handling.block():
                return await app(scope, receive, send)
        except ClientLost:
            raise
        except Exception as raised:
            error = client.error = _for_client(raised, scope)
        if client.end_response is not None:
            return await client.end_response(error)
        if client.status is not None:
            raise ClientLost
        return await _response(error, scope, shape)(scope, receive, send)

    return explained


def _for_client(error: Exception, scope: Scope) -> ApiError:
    if isinstance(error, ApiError):
        # Its frames hold the body, and as a cycle they would wait for the garbage collector.
        error.__context__ = None
        return error.with_traceback(None)
    if isinstance(error, HTTPException):  # the router's 404 and 405
        message = f"{error.detail}: {scope['method']} {scope['path']:.120}"
        return ApiError(error.status_code, message)
    logger.error("A request failed", exc_info=error)
    return ApiError(500, "the server failed; its log says why")


def _response(error: ApiError, scope: Scope, shape: ErrorShape) -> Response:
    body = shape(scope["path"], error)
    return Response(body, error.status, ERROR_HEADERS.get(error.status), "application/json")


def _check_key(headers: Headers, expected: str) -> None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    if not any(hmac.compare_digest(key.encode().strip(), expected.encode()) for key in keys):
        message = (
            "this server needs its API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        )
        raise ApiError(401, message, code="invalid_api_key")


def _check_site(headers: Headers, settings: Settings) -> None:
    """Keeps web pages out of a server that has no key.

    A browser names a page in Origin. A page may also point its own name at this machine, and so
    send no Origin with a GET, but then Host gives it away.
    """
    hosts, origins, is_open = settings.allowed_hosts, settings.allowed_origins, not settings.api_key
    authority = headers.get("host", "localhost").lower()
    host = re.sub(r":\d*$", "", authority)
    is_ours = host in (*hosts, settings.host.lower()) or _is_loopback(host.strip("[]"))
    if (hosts or (is_open and _is_loopback(settings.address))) and not (is_ours or "*" in hosts):
        message = f"the host {host!r:.120} is not served here; --allow-host lets it in"
        raise ApiError(403, message, code="host_not_allowed")
    if (origin := headers.get("origin")) is None or not (origins or is_open):
        return
    is_same = is_ours and origin.lower() in (f"http://{authority}", f"https://{authority}")
    if not (is_same or origin in origins or "*" in origins):
        message = f"pages of {origin!r:.120} may not use this server; --allow-origin lets them in"
        raise ApiError(403, message, code="origin_not_allowed")


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    return host == "localhost"
