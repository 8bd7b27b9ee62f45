"""One request's client: how long it has kept us waiting, and the ways to end its request."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Literal, TypeVar

from starlette.types import Message, Receive, Scope, Send

from .errors import ApiError, ClientLost
from .jobs import Usage
from .metrics import Metrics

T = TypeVar("T")
Wait = Literal["read", "write"]


class Interruptible:
    """Marks a block of a task, in which anyone else in the event loop can raise an error."""

    def __init__(self) -> None:
        self._deadline: asyncio.Timeout | None = None
        self._error: Exception | None = None

    @contextlib.asynccontextmanager
    async def block(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except TimeoutError as error:
            raise (self._error or error) from None
        finally:
            self._deadline = self._error = None

    def interrupt(self, error: Exception) -> None:
        """Does nothing outside the block, or after an earlier interruption."""
        if self._deadline is not None and self._error is None:
            self._error = error
            self._deadline.reschedule(0)


class Client:
    """A client is the other end of one request. All that is sent to it goes through `send`."""

    def __init__(self, send: Send, metrics: Metrics) -> None:
        self.arrival = time.perf_counter()
        self.exchange = Interruptible()  # all of it: an error here closes the connection
        self.handling = Interruptible()  # the part whose errors are explained to the client
        self.status: int | None = None  # of the response, once that has begun
        self.usage: Usage | None = None
        self.error: ApiError | None = None
        self.is_answered = False
        self.end_response: Callable[[ApiError], Awaitable[None]] | None = None  # if it is a stream
        self._send, self._metrics = send, metrics
        self._wait: tuple[Wait, float] | None = None

    @staticmethod
    def of(scope: Scope) -> "Client":
        client: Client = scope["rooftop.client"]
        return client

    def attach(self, scope: Scope) -> Scope:
        return {**scope, "rooftop.client": self}

    async def send(self, message: Message) -> None:
        await self.wait_for(self._send(message), "write")
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._metrics.responses.labels(message["status"]).inc()
        elif not message.get("more_body"):
            self.is_answered = True

    @contextlib.contextmanager
    def noticing_departure(self, receive: Receive) -> Iterator[None]:
        """Ends a block if the client leaves, even with nothing to send. The body must be read."""

        async def listen() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not self.is_answered:  # the end of a response is announced in the same way
                self.exchange.interrupt(ClientLost())

        listener = asyncio.create_task(listen())
        try:
            yield
        finally:
            listener.cancel()

    async def wait_for(self, progress: Awaitable[T], during: Wait) -> T:
        """Awaits something that only the client can bring about."""
        self._wait = during, time.monotonic()
        try:
            return await progress
        finally:
            self._wait = None

    def drop_if_stalled(self, seconds: float) -> bool:
        """Ends the request if the client has kept it waiting for so long, and says if it did."""
        if self._wait is None or time.monotonic() - self._wait[1] < seconds:
            return False
        (during, _), self._wait = self._wait, None
        self._metrics.timeouts.labels(during).inc()
        if during == "read":
            self.handling.interrupt(ApiError(408, "the body came too slowly", code="timeout"))
        else:
            self.exchange.interrupt(ClientLost())
        return True
