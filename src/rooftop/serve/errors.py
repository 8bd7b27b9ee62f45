"""Errors in OpenAI's shape. Its SDK retries 429 and every 5xx, so bad input is never one."""

import contextlib
from collections.abc import Iterator

from fastapi import Response

from .wire import to_json

KINDS = {401: "authentication_error", 429: "rate_limit_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else KINDS.get(status, "invalid_request_error")
        self.json = to_json(
            {"error": {"message": message, "type": kind, "param": param, "code": code}}
        )

    def response(self) -> Response:
        return Response(self.json, self.status, HEADERS.get(self.status), "application/json")


def bad_field(param: str, problem: object, code: str | None = None) -> ApiError:
    message = str(problem)
    return ApiError(
        400, message if message.startswith(param) else f"{param}: {message}", param, code
    )


def unsupported(param: str, what: str) -> ApiError:
    return bad_field(param, f"this server does not support {what}", "unsupported_parameter")


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns the engine's refusals into a 400 that names the field."""
    try:
        yield
    except (TypeError, ValueError) as error:
        too_long = "max_context=" in str(error) or "kv_tokens=" in str(error)
        raise bad_field(param, error, "context_length_exceeded" if too_long else None) from None
