"""The socket and the life of the server."""

import asyncio
import contextlib
import logging
import socket
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..engine import Engine
from .app import App, Guarded
from .errors import ClientLost
from .settings import Settings

LAST_WORDS_SECONDS = 3  # for clients to take the event that ends their streams
KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that we never close one under them
SPARE_CONNECTIONS = 1024  # beyond one for each place in the queue

logger = logging.getLogger("rooftop")


def warm_up(engine: Engine) -> None:
    engine.generate([0], max_tokens=1)  # a model that cannot run fails here, not on a client
    # The first constraint indexes the vocabulary, which would stall every stream for seconds.
    try:
        engine.generate([0], max_tokens=1, choices=["a"])
    except ValueError as error:
        logger.warning("Requests with constraints will be refused: %s", error)


def bind(host: str, port: int) -> socket.socket:
    """Makes a socket that refuses connections until it listens. Port 0 takes any that is free."""
    listener = None
    try:
        addresses = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY by `protocol`
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise OSError(f"cannot listen on {host} port {port}: {error}") from None
    return listener


def allow_connections(settings: Settings) -> None:
    """Raises the limit on open files, whose usual 1024 a few idle clients could use up."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * (settings.max_queue + SPARE_CONNECTIONS)
        if 0 <= soft < wanted:  # no limit is written as -1
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (hard if 0 <= hard < wanted else wanted, hard)
            )


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Connection(H11Protocol):
    """Bounds a connection between its requests, which neither uvicorn nor the app does.

    A client could otherwise keep it for ever, by sending half a head or not taking a reply's end.
    """

    def __init__(self, app: Guarded, settings: Settings, **options: Any) -> None:
        super().__init__(**options)
        self._app, self._settings = app, settings
        self.app = self._exchange
        self._exchanges = 0  # a pipelined one may begin before the last has returned
        self._deadline: asyncio.TimerHandle | None = None  # set while there is none
        self._idle_since = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request(self._settings.client_timeout)
        is_over = len(self.connections) > self._settings.max_queue + SPARE_CONNECTIONS
        if is_over and not self._app.admission.drop_a_stalled_client():
            idle = (c for c in self.connections if isinstance(c, _Connection) and c._deadline)
            min(idle, key=lambda connection: connection._idle_since)._cut()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    async def _exchange(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._exchanges += 1
        self._cancel_deadline()
        try:
            await self._app(scope, receive, send)
        except ClientLost:
            self._cut()
            while (await receive())["type"] != "http.disconnect":  # or uvicorn would log an error
                pass
        finally:
            self._exchanges -= 1
            if not self._exchanges and self in self.connections:
                self._expect_request(KEEP_ALIVE_SECONDS + self._settings.client_timeout)

    def _expect_request(self, seconds: float) -> None:
        self._idle_since = time.monotonic()  # uvloop's own clock has only milliseconds
        self._deadline = self.loop.call_later(seconds, self._time_out)

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _time_out(self) -> None:
        is_writing = self.transport.get_write_buffer_size() > 0
        self._app.metrics.timeouts.labels("write" if is_writing else "read").inc()
        self._cut()

    def _cut(self) -> None:
        self._cancel_deadline()
        self.transport.abort()


class Server(uvicorn.Server):
    def __init__(self, app: Guarded) -> None:
        self._app, self._grace = app, app.settings.grace_seconds
        config = uvicorn.Config(
            self._app,
            http=partial(_Connection, app, app.settings),  # type: ignore[arg-type]
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        timers = [
            loop.call_later(self._grace, self._app.admission.close),
            loop.call_later(self._grace + LAST_WORDS_SECONDS, self._cut_connections),
        ]
        await super().shutdown(sockets)
        for timer in timers:
            timer.cancel()

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextlib.contextmanager
def serving(engine: Engine, settings: Settings) -> Iterator[str]:
    """Runs a server on loopback, in a thread, for the length of a block. Gives its URL."""
    server = Server(App(engine, settings))
    with bind("127.0.0.1", 0) as listener:
        listener.listen(server.config.backlog)
        url, thread = url_of(listener), threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
