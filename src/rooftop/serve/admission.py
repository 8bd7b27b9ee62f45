"""Shares out the server's room, so that no client stalls the others or takes unbounded memory.

Everything here runs in the event loop.
"""

import asyncio
import bisect
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..engine import Engine, Sampling
from .clients import Client
from .errors import ApiError, BadField
from .jobs import Job
from .settings import MAX_BODY_BYTES, MAX_LOGPROBS, Settings
from .wire import SLICE_BYTES

T = TypeVar("T")

SWEEP_SECONDS = 0.25
HURRIED_TIMEOUT = 2  # seconds, for a stalled client whose room is wanted
OPEN_BODY_BYTES = 8 * MAX_BODY_BYTES
MAX_WAITING_BODIES = 512
OPEN_LOGPROBS = MAX_LOGPROBS * 3 // 2
KEPT_BYTES = 256 << 20  # of biases, grammars, what writers keep, and the tokenizer's replies
BIAS_BYTES = 100  # of one entry
LANE_BYTES = (32 << 10, 256 << 10)  # the most of one body, in each lane but the last
LANE_THREADS = (4, 2, 1)  # tokenising takes over a hundred times the memory of its text
PROBE_SECONDS = 5  # for the token that shows whether an engine has recovered

logger = logging.getLogger("rooftop")


class Budget:
    """All clients share a budget. One who has stalled gives way to one who needs the room.

    A claim must leave as much as it takes, up to `reserve`, so that small ones can always get in.
    """

    def __init__(self, limit: int, reserve: int = 0) -> None:
        self._limit, self._reserve = limit, reserve
        self._used = 0
        self._held: dict[Client, int] = {}
        self._waiting: dict[Client, tuple[int, asyncio.Event]] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def make_room(self, amount: int) -> bool:
        """Drops stalled holders until `amount` fits, and says whether it does."""
        for holder in () if self._fits(amount) else list(self._held):
            if holder.drop_if_stalled(HURRIED_TIMEOUT):
                self._used -= self._held.pop(holder)
                if self._fits(amount):
                    break
        return self._fits(amount)

    @contextlib.asynccontextmanager
    async def holding(self, client: Client, amount: int) -> AsyncIterator[None]:
        """Waits for room, and holds it for the length of a block."""
        try:
            if self._fits(amount):
                self._take(client, amount)
            else:
                self._waiting[client] = amount, (granted := asyncio.Event())
                await granted.wait()
            yield
        finally:
            self._waiting.pop(client, None)
            if freed := self._held.pop(client, 0):
                self._used -= freed
                self._grant()

    def sweep(self) -> None:
        """Makes room for those who wait, in their order."""
        while self._waiting and self.make_room(next(iter(self._waiting.values()))[0]):
            self._grant()

    def _fits(self, amount: int) -> bool:
        return self._used + amount + min(amount, self._reserve) <= self._limit

    def _take(self, client: Client, amount: int) -> None:
        if amount:
            self._held[client] = amount
            self._used += amount

    def _grant(self) -> None:
        for client, (amount, granted) in list(self._waiting.items()):
            if self._fits(amount):
                del self._waiting[client]
                self._take(client, amount)
                granted.set()


class Lanes:
    """Works on bodies in threads set apart by size, so that no small one waits for a large one."""

    def __init__(self) -> None:
        self._lanes = [ThreadPoolExecutor(count, "rooftop-intake") for count in LANE_THREADS]

    async def run(self, size: int, work: Callable[[], T]) -> T:
        lane = self._lanes[bisect.bisect_left(LANE_BYTES, size)]
        return await asyncio.get_running_loop().run_in_executor(lane, work)


class Admission:
    def __init__(self, settings: Settings) -> None:
        self._timeout, self._max_queue = settings.client_timeout, settings.max_queue
        self._clients: set[Client] = set()
        self._queue = Budget(settings.max_queue)
        self._bodies = Budget(OPEN_BODY_BYTES, reserve=MAX_BODY_BYTES)
        self._logprobs = Budget(OPEN_LOGPROBS, reserve=MAX_LOGPROBS // 8)
        self._kept = Budget(KEPT_BYTES, reserve=KEPT_BYTES // 8)
        self._sweeper: asyncio.TimerHandle | None = None
        self._is_closing = False

    @contextlib.contextmanager
    def watching(self, client: Client) -> Iterator[None]:
        """Times the client's reads and writes for the length of a block."""
        self._clients.add(client)
        self._sweep_later()
        try:
            yield
        finally:
            self._clients.remove(client)

    def holding_body(
        self, client: Client, size: int
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Waits for room for a body. A small one is free, since any connection buffers as much."""
        if size <= SLICE_BYTES:
            return contextlib.nullcontext()
        if self._bodies.waiting >= MAX_WAITING_BODIES:
            raise _busy("too many large bodies are waiting to be read")
        return self._bodies.holding(client, size)

    def keeping(self, client: Client, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        """Takes room for bytes that are in memory already, and so refuses in place of waiting."""
        if not self._kept.make_room(size):
            raise _busy("too many large requests are open")
        return self._kept.holding(client, size)

    def drop_a_stalled_client(self) -> bool:
        return any(client.drop_if_stalled(HURRIED_TIMEOUT) for client in self._clients)

    def check_room(self, sequences: int) -> None:
        self.check_open()
        if sequences > self._max_queue:
            raise BadField("n", f"{sequences} sequences can never fit a queue of {self._max_queue}")
        if not self._queue.make_room(sequences):
            raise _busy(f"the queue of {self._max_queue} sequences is full")

    @contextlib.asynccontextmanager
    async def running(self, client: Client, job: Job) -> AsyncIterator[None]:
        """Takes places in the queue or refuses, and then waits for room for the reply."""
        self.check_room(sequences := len(job.samplings))
        first = job.samplings[0]
        kept = BIAS_BYTES * len(first.logit_bias) + job.writer.kept_bytes
        kept += 2 * len(first.grammar or "")  # with its parts
        async with (
            self._queue.holding(client, sequences),
            self.keeping(client, kept),
            self._logprobs.holding(client, job.logprobs),
        ):
            yield

    def check_open(self) -> None:
        if self._is_closing:
            raise _shutting_down()

    def close(self) -> None:
        """Ends every open request with an error, and refuses new ones."""
        self._is_closing = True
        for client in self._clients:
            client.handling.interrupt(_shutting_down())

    def _sweep_later(self) -> None:
        # One timer for all is cheaper than one for each write.
        if self._clients and self._sweeper is None:
            self._sweeper = asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        for client in self._clients:
            client.drop_if_stalled(self._timeout)
        self._bodies.sweep()
        self._logprobs.sweep()
        self._sweeper = None
        self._sweep_later()


def _busy(cause: str) -> ApiError:
    return ApiError(429, f"{cause}; try again", code="queue_full")


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")


class Health:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._has_logged_closure = False

    def check_open(self) -> None:
        if not (stats := self._engine.stats()).closed:
            return
        if stats.fault and not self._has_logged_closure:
            self._has_logged_closure = True
            logger.error("The engine has closed, so restart the server: %s", stats.fault)
        message = "the engine has closed, and the server needs a restart"
        raise ApiError(503, message, code="engine_closed")

    async def check(self) -> None:
        """Tries one token after a fault, or else no traffic would ever show a recovery."""
        self.check_open()
        if (fault := self._engine.stats().fault) is None:
            return
        with contextlib.suppress(Exception):  # whatever an executor raised, or the timeout
            async with asyncio.timeout(PROBE_SECONDS):
                await self._engine.submit([[0]], Sampling(max_tokens=1)).ready()
            return
        logger.error("The engine has failed: %s", fault)
        raise ApiError(503, "the engine has failed; the server's log says why")
