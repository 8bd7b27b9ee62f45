"""A line for each request, which holds none of its text."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from queue import Full, Queue
from urllib.parse import quote

from starlette.types import Scope

from .clients import Client

MAX_WAITING_LINES = 4096
LAST_LINES_SECONDS = 1


def describe(scope: Scope, client: Client) -> str:
    peer, path = (scope.get("client") or ["-"])[0], quote(scope["path"][:80], errors="replace")
    line = f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {peer} {scope['method']:.10} {path}"
    line += f" {client.status or '-'} seconds={time.perf_counter() - client.arrival:.3f}"
    if usage := client.usage:
        line += f" prompt={usage.prompt_tokens} cached={usage.cached_tokens}"
        line += f" generated={usage.generated_tokens}"
    if client.error is not None:
        line += f" error={client.error.code or client.error.status}"
    return line if client.is_answered else f"{line} disconnected"


@contextlib.contextmanager
def writing_to(descriptor: int) -> Iterator[Callable[[str], None]]:
    """Gives a function that never waits: a pipe that nobody reads must not stop the server."""
    lines, dropped = Queue[str](MAX_WAITING_LINES), 0

    def write_all() -> None:
        with contextlib.suppress(OSError):  # the reader has gone
            while line := lines.get():
                os.write(descriptor, line.encode())

    def log(line: str) -> None:
        nonlocal dropped
        try:
            lines.put_nowait(f"{dropped} lines were dropped\n" * bool(dropped) + f"{line}\n")
            dropped = 0
        except Full:
            dropped += 1

    (thread := threading.Thread(target=write_all, name="rooftop-log", daemon=True)).start()
    try:
        yield log
    finally:
        with contextlib.suppress(Full):
            lines.put_nowait("")
        thread.join(LAST_LINES_SECONDS)
