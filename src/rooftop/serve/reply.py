"""Runs a job and answers its client, in one body or as a stream of events."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..engine import Piece
from ..engine.results import join
from .bodies import ChatBody
from .errors import ApiError
from .jobs import Job
from .traffic import Traffic
from .wire import Json, event, to_json, with_choices

Arrivals = AsyncIterator[list[tuple[int, Piece]]]

INLINE_LOGPROBS = 64  # more are written in a thread, so as not to hold up everyone's streams
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class ClientLeft(Exception):
    pass


class Reply(Response):
    """It speaks ASGI itself, to hear of a disconnect even while it has nothing to send."""

    def __init__(self, job: Job, traffic: Traffic, start: float) -> None:
        super().__init__()
        self._job, self._traffic, self._start = job, traffic, start
        self._generated = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job, watcher = self._job, asyncio.create_task(self._watch(receive))
        try:
            async with contextlib.aclosing(self._traffic.pieces(job, self._start)) as arrivals:
                with self._traffic.running(job):
                    if job.body.stream:
                        return await self._stream(arrivals, send)
                    response = await self._whole(arrivals)
        except ClientLeft:
            return None
        except ApiError as error:
            response = error.response()
        finally:
            watcher.cancel()
        return await response(scope, receive, send)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._job.inbox.interrupt(ClientLeft())

    async def _whole(self, arrivals: Arrivals) -> Response:
        pieces: list[list[Piece]] = [[] for _ in self._job.answers]
        async for ready in arrivals:
            for index, piece in ready:
                pieces[index].append(piece)
        choices = [await self._choice(i, Piece(**vars(join(own)))) for i, own in enumerate(pieces)]
        fields = self._job.head | self._job.opening | {"usage": self._usage()}
        return Response(with_choices(fields, choices), media_type="application/json")

    async def _stream(self, arrivals: Arrivals, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        job, options = self._job, self._job.body.stream_options
        reports_usage = options is not None and options.include_usage
        head = job.head | {"usage": None} if reports_usage else job.head
        opening, chunks, ending = job.opening, "", ""
        if isinstance(job.body, ChatBody) and len(job.choices) > 1:
            # OpenAI's SDK needs the choices to begin in order, and counts the log-probs of a
            # later choice's first chunk twice.
            logprobs: list[float] | None = [] if job.body.logprobs else None
            empty = Piece(text="", token_ids=[], logprobs=logprobs, seed=0, finish_reason=None)
            for index in range(len(job.choices)):
                chunks += event(with_choices(head | opening, [self._encode(index, empty)]))
                opening = {}
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for ready in arrivals:
                for index, piece in ready:
                    chunks += event(
                        with_choices(head | opening, [await self._choice(index, piece)])
                    )
                    opening = {}
                await write(chunks)
                chunks = ""
            if reports_usage:
                ending = event(with_choices(head | {"usage": self._usage()}, []))
        except ApiError as error:
            ending = event(error.json)
        await write(ending + event("[DONE]"), more=False)

    async def _choice(self, index: int, piece: Piece) -> str:
        self._generated += len(piece.token_ids)
        if len(piece.logprobs or ()) + len(piece.prompt_logprobs or ()) > INLINE_LOGPROBS:
            return await asyncio.to_thread(self._encode, index, piece)
        return self._encode(index, piece)

    def _encode(self, index: int, piece: Piece) -> str:
        fields = {"index": index, **self._job.choices[index].write(piece)}
        if self._job.body.return_token_ids:
            fields["token_ids"] = piece.token_ids
        if piece.finish_reason:
            fields["seed"] = piece.seed
        return to_json(fields)

    def _usage(self) -> Json:
        """A prompt counts once, however many samples it has."""
        firsts = [answer.request for answer in self._job.answers[:: self._job.body.n or 1]]
        prompt = sum(request.prompt_length for request in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens or 0 for r in firsts)},
        }
