"""Why a request is refused. Each protocol gives these errors its own JSON shape.

The SDKs retry 408, 429 and every 5xx, so bad input is never one of those.
"""

import contextlib
from collections.abc import Iterator, Mapping

from ..engine import ContextError
from ..engine.text.prompts import FieldError


class ApiError(Exception):
    """This error is for the client, with its HTTP status and the path of the field at fault."""

    def __init__(
        self, status: int, message: str, *, code: str | None = None, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.field = status, code, field


class BadField(ApiError):
    def __init__(self, field: str, problem: object, code: str | None = None) -> None:
        message = str(problem)
        named = message if message.startswith(field) else f"{field}: {message}"
        super().__init__(400, named, code=code, field=field)


class Unsupported(BadField):
    def __init__(self, field: str, what: str) -> None:
        super().__init__(field, f"this server does not support {what}", "unsupported_parameter")


class ClientLost(Exception):
    """The client has left or no longer reads, so nothing more can be said to it."""


@contextlib.contextmanager
def blaming(field: str, paths: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turns the engine's refusals within a block into a 400 that names the field.

    `paths` has the protocol's own names for fields.
    """
    paths = paths or {}
    try:
        yield
    except FieldError as error:
        path = paths.get(error.field, error.field)
        if error.unsupported:
            raise Unsupported(path, error.unsupported) from None
        raise BadField(path, error.problem) from None
    except ContextError as error:
        # Clients look for these words before they trim a chat and try again.
        option = "--kv-tokens" if "kv_tokens" in str(error) else "--max-context"
        problem = f"the prompt is too long: {error}; shorten it, or raise {option}"
        raise BadField(paths.get(field, field), problem, "context_length_exceeded") from None
    except (TypeError, ValueError) as error:
        raise BadField(paths.get(field, field), error) from None
