"""The socket and the life of the server."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn

from ..engine.core import Core
from .app import create_app
from .settings import Settings
from .traffic import Traffic

LAST_WORDS_SECONDS = 3  # for clients to take the event that ends their streams
KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that we never close one under them


def bind(host: str, port: int) -> socket.socket:
    """Connections are refused until a server runs on it. Port 0 takes any that is free."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY by `protocol`
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise OSError(f"cannot listen on {host} port {port}: {error}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, core: Core, settings: Settings) -> None:
        self._traffic, self._grace = Traffic(core, settings.max_queue), settings.grace_seconds
        config = uvicorn.Config(
            create_app(core, settings, self._traffic),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=self._grace + LAST_WORDS_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        timer = asyncio.get_running_loop().call_later(self._grace, self._traffic.end_all)
        await super().shutdown(sockets)
        timer.cancel()


@contextlib.contextmanager
def serving(core: Core, settings: Settings) -> Iterator[str]:
    """A server on loopback, in a thread, for the length of a block. Gives its URL."""
    server = Server(core, settings)
    with bind("127.0.0.1", 0) as listener:
        listener.listen(server.config.backlog)
        url, thread = url_of(listener), threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
