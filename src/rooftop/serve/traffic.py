"""The jobs that are open: admits them, follows their answers, and ends them."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator

from ..engine import Piece, Sampling
from ..engine.core import Core
from ..engine.scheduler.request import Event, Request
from .errors import ApiError, bad_field
from .inbox import Inbox
from .jobs import Job
from .metrics import Metrics

PROBE_SECONDS = 5

logger = logging.getLogger("rooftop")


class Traffic:
    """Everything here runs in the event loop."""

    def __init__(self, core: Core, max_queue: int) -> None:
        self._core, self._max_queue = core, max_queue
        self._open: dict[Inbox, int] = {}  # the number of each job's sequences
        self._is_closing = False
        self._has_logged_closure = False
        self.metrics = Metrics(core.worker)

    def check_room(self, sequences: int) -> None:
        self._check_open()
        if sequences > self._max_queue:
            raise bad_field(
                "n", f"{sequences} sequences can never fit a queue of {self._max_queue}"
            )
        if sum(self._open.values()) + sequences > self._max_queue:
            message = f"the queue of {self._max_queue} sequences is full; try again"
            raise ApiError(429, message, code="queue_full")

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """However the block ends, the job's work ends with it."""
        self.check_room(len(job.answers))
        self._core.worker.submit(answer.request for answer in job.answers)
        self._open[job.inbox] = len(job.answers)
        try:
            yield
        finally:
            del self._open[job.inbox]
            for answer in job.answers:
                if not answer.request.is_over:
                    self.metrics.sequences.labels("cancelled").inc()
                answer.request.cancelled = True

    async def pieces(self, job: Job, start: float) -> AsyncGenerator[list[tuple[int, Piece]], None]:
        """Whatever is ready, by the index of its choice."""
        metrics = self.metrics
        unfinished = {answer.request: index for index, answer in enumerate(job.answers)}
        silent = set(unfinished)
        while unfinished:
            events: dict[Request, list[Event]] = defaultdict(list)
            for event in await job.inbox.take():
                if event.request in unfinished:  # else it ran past a stop string
                    events[event.request].append(event)
            ready = []
            for request, own in events.items():
                piece = self._read(job, unfinished[request], own)
                ready.append((unfinished[request], piece))
                metrics.generated_tokens.inc(len(piece.token_ids))
                if request in silent:
                    silent.remove(request)
                    metrics.first_token.observe(time.perf_counter() - start)
                    metrics.prompt_tokens.inc(request.prompt_length)
                    metrics.cached_tokens.inc(piece.cached_tokens)
                if piece.finish_reason:
                    del unfinished[request]
                    metrics.sequences.labels(piece.finish_reason).inc()
            if ready:
                yield ready
        metrics.duration.observe(time.perf_counter() - start)

    def end_all(self) -> None:
        self._is_closing = True
        for inbox in self._open:
            inbox.interrupt(_shutting_down())

    async def check_health(self) -> None:
        """After a fault it tries one token, or else no traffic would ever show a recovery."""
        scheduler = self._core.worker
        self._check_open()
        if (fault := scheduler.fault) is None:
            return
        inbox = Inbox(asyncio.get_running_loop())
        probe = self._core.answer([0], Sampling(max_tokens=1), inbox, is_chat=False).request
        scheduler.submit([probe])
        try:
            with contextlib.suppress(TimeoutError):
                (event,) = await asyncio.wait_for(inbox.take(), PROBE_SECONDS)
                if event.error is None:
                    return
        finally:
            probe.cancelled = True
        logger.error("The engine has failed: %s", fault)
        raise ApiError(503, "the engine has failed; the server's log says why")

    def _check_open(self) -> None:
        scheduler = self._core.worker
        if self._is_closing:
            raise _shutting_down()
        if scheduler.executor is None:
            if scheduler.fault and not self._has_logged_closure:
                self._has_logged_closure = True
                logger.error("The engine has closed, so restart the server: %s", scheduler.fault)
            message = "the engine has closed, and the server needs a restart"
            raise ApiError(503, message, code="engine_closed")

    def _read(self, job: Job, index: int, events: list[Event]) -> Piece:
        try:
            return job.answers[index].read(events)
        except Exception as error:  # whatever an executor raised
            self.metrics.sequences.labels("error").inc()
            logger.error("A request failed: %s: %s", type(error).__name__, error)
            raise ApiError(500, f"the engine failed: {error}") from None


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")
