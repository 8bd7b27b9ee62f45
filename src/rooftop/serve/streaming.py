"""Moves a request's bytes: reads its body, runs its job, and sends the reply as it is made."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from ..engine import Engine, Generation, Piece
from ..engine.text.replies import CallError
from .admission import Admission, Health, Lanes
from .clients import Client
from .errors import ApiError, ClientLost, blaming
from .jobs import Heavier, Job, Usage, Writer
from .metrics import Metrics
from .settings import MAX_BODY_BYTES
from .wire import SLICE_BYTES

Read = Callable[[bytes], Job | Heavier]

INLINE_BYTES = 16 << 10  # the job of a body up to this size is submitted without a thread
JSON_HEADERS = [(b"content-type", b"application/json")]
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]

logger = logging.getLogger("rooftop")


class Sender:
    """Sends a response of 200 in slices, and lets other tasks run between them."""

    def __init__(self, send: Send, headers: list[tuple[bytes, bytes]] = JSON_HEADERS) -> None:
        self._send, self._headers = send, headers
        self._fragments: list[str] = []
        self._size = 0
        self._has_started = False
        self._is_midway = False  # then what has been sent may end within an event

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})
        self._has_started = True

    async def write(self, fragments: Iterable[str]) -> None:
        self._is_midway = True
        for fragment in fragments:
            self._fragments.append(fragment)
            self._size += len(fragment)
            if self._size >= SLICE_BYTES:
                await self.flush()
                await asyncio.sleep(0)
        self._is_midway = False

    async def flush(self, is_last: bool = False) -> None:
        if not self._has_started:
            if is_last:
                self._headers = [*self._headers, (b"content-length", b"%d" % self._size)]
            await self.start()
        body = "".join(self._fragments).encode("ascii")
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        self._fragments, self._size = [], 0

    async def end_stream(self, writer: Writer, error: ApiError) -> None:
        if self._is_midway:
            raise ClientLost
        self._fragments.append(writer.fail(error))
        await self.flush(is_last=True)


@contextlib.asynccontextmanager
async def request_body(
    scope: Scope, receive: Receive, admission: Admission, limit: int = MAX_BODY_BYTES
) -> AsyncIterator[bytes]:
    """Reads a body, which counts towards the bound on all open bodies for the length of a block."""
    client, headers = Client.of(scope), Headers(scope=scope)
    body, has_more = bytearray(), True

    def check_size(size: int) -> None:
        if size > limit:
            raise ApiError(413, f"the body is over {limit} bytes", code="body_too_large")

    async def read_slice() -> bool:
        goal = len(body) + SLICE_BYTES
        while len(body) < goal:
            if (message := await receive())["type"] == "http.disconnect":
                raise ClientLost
            body.extend(message.get("body", b""))
            check_size(len(body))
            if not message.get("more_body"):
                return False
        return True

    check_size(size := int(headers.get("content-length", 0)))
    if "transfer-encoding" in headers:  # its size is unknown, but most are small
        has_more = await client.wait_for(read_slice(), "read")
        size = limit if has_more else len(body)
    async with admission.holding_body(client, size):
        while has_more:
            has_more = await client.wait_for(read_slice(), "read")
        content = bytes(body)
        body.clear()
        with client.noticing_departure(receive):
            yield content


class Runner:
    """Runs the jobs of every protocol on one engine."""

    def __init__(
        self, engine: Engine, admission: Admission, health: Health, metrics: Metrics
    ) -> None:
        self._engine, self._admission, self._health = engine, admission, health
        self._metrics, self._lanes = metrics, Lanes()
        self._compiling = Lanes()  # of its own, so that only constraints wait for constraints

    async def serve(self, read: Read, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers one request, of whose body `read` makes a job."""
        client = Client.of(scope)
        job, size = await self._job(read, scope, receive)
        sender = Sender(send, STREAM_HEADERS if job.writer.streams else JSON_HEADERS)
        with client.noticing_departure(receive):
            async with self._admission.running(client, job):
                await self._reply(job, await self._submit(job, size), sender, client)
                await sender.flush(is_last=True)

    async def _job(self, read: Read, scope: Scope, receive: Receive) -> tuple[Job, int]:
        async with request_body(scope, receive, self._admission) as body:
            self._health.check_open()
            self._admission.check_room(1)  # before the cost of tokenising
            job = await self._lanes.run(len(body), partial(read, body))
            if isinstance(job, Heavier):
                return await self._lanes.run(job.size, job.read), job.size
            return job, len(body)

    async def _submit(self, job: Job, size: int) -> Generation:
        prompts = [job.prompt_of(choice) for choice in range(len(job.samplings))]
        submit = partial(self._engine.submit, prompts, job.samplings, templated=job.is_chat)
        grammar = job.samplings[0].grammar
        try:
            with blaming("prompt" if grammar is None else "grammar"):
                if grammar is not None:
                    return await self._compiling.run(len(grammar), submit)
                if size * job.n <= INLINE_BYTES:
                    return submit()
                return await self._lanes.run(size, submit)
        except RuntimeError:
            self._health.check_open()
            raise

    async def _reply(
        self, job: Job, generation: Generation, sender: Sender, client: Client
    ) -> None:
        writer, tally = job.writer, _Tally(job, self._metrics, client.arrival)
        client.usage = tally.usage
        try:
            parsers = [job.new_parser() for _ in job.samplings]
            if writer.streams:
                await sender.start()
                client.end_response = partial(sender.end_stream, writer)
            await sender.write(writer.begin())
            while pieces := await tally.count(generation):
                for piece in pieces:
                    events = parsers[piece.index].feed(piece.text, piece.finish_reason is not None)
                    await sender.write(writer.write(piece, events))
                if writer.streams and tally.unfinished:
                    await sender.flush()
            await sender.write(writer.end(tally.usage))
        except CallError as error:
            raise ApiError(500, str(error)) from None
        finally:
            generation.cancel()
            self._metrics.sequences.labels("cancelled").inc(tally.unfinished)


class _Tally:
    """Counts a job's tokens, for its usage and for the metrics."""

    def __init__(self, job: Job, metrics: Metrics, arrival: float) -> None:
        self._job, self._metrics, self._arrival = job, metrics, arrival
        self.usage = Usage(sum(map(len, job.prompts)))
        self.unfinished = len(job.samplings)
        self._silent = set(range(self.unfinished))

    async def count(self, generation: Generation) -> list[Piece]:
        """Waits for the next pieces, and counts them."""
        try:
            pieces = await generation.ready()
        except Exception as error:  # whatever an executor raised
            self._end("error")
            logger.error("A request failed: %s: %s", type(error).__name__, error)
            raise ApiError(500, f"the engine failed: {error}") from None
        for piece in pieces:
            if piece.index in self._silent:
                self._begin(piece)
            self.usage.generated_tokens += len(piece.token_ids)
            self._metrics.generated_tokens.inc(len(piece.token_ids))
            if piece.drafted_tokens or piece.accepted_tokens:
                self._metrics.drafted_tokens.inc(piece.drafted_tokens)
                self._metrics.accepted_tokens.inc(piece.accepted_tokens)
            if piece.finish_reason:
                self._end(piece.finish_reason)
        if not pieces:
            self._metrics.duration.observe(time.perf_counter() - self._arrival)
        return pieces

    def _begin(self, piece: Piece) -> None:
        self._silent.remove(piece.index)
        self._metrics.first_token.observe(time.perf_counter() - self._arrival)
        self._metrics.prompt_tokens.inc(len(self._job.prompt_of(piece.index)))
        self._metrics.cached_tokens.inc(piece.cached_tokens)
        if piece.index % self._job.n == 0:
            self.usage.cached_tokens += piece.cached_tokens

    def _end(self, reason: str) -> None:
        self.unfinished -= 1
        self._metrics.sequences.labels(reason).inc()
