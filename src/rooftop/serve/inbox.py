"""Carries one request's events from the scheduler's thread to the event loop.

A chunk costs far more to send than a token does to make, and all streams share one GIL with the
scheduler. So a stream that has just sent rests for a moment, and its next chunk has all the tokens
that came meanwhile. The first token and the last never wait.
"""

import asyncio
import contextlib
from collections import deque

from ..engine.scheduler.request import Event

REST_SECONDS = 0.004


class Inbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._events: deque[Event] = deque()
        self._bell = asyncio.Event()
        self._rested_at = 0.0
        self._is_listening = False  # for any event, and not only for an ending
        self._error: Exception | None = None

    def put(self, event: Event, /) -> None:
        self._events.append(event)
        if self._is_listening or event.finish_reason or event.error:
            self._is_listening = False
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._bell.set)

    def interrupt(self, error: Exception) -> None:
        """Makes `take` raise it."""
        self._error = error
        self._bell.set()

    async def take(self) -> list[Event]:
        if (rest := self._rested_at - self._loop.time()) > 0:
            timer = self._loop.call_later(rest, self._bell.set)
            await self._bell.wait()
            timer.cancel()
        while True:
            self._bell.clear()
            self._is_listening = True  # before the look, so that no event falls between the two
            if self._error is not None:
                raise self._error
            if self._events:
                break
            await self._bell.wait()
        self._is_listening = False
        self._rested_at = self._loop.time() + REST_SECONDS
        return [self._events.popleft() for _ in range(len(self._events))]
