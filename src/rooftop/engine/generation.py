"""Carries the answers to a batch of prompts from the worker's thread to whoever reads them.

Text is made in the reader's thread, so that it never holds up a step.
"""

import asyncio
import contextlib
import math
import operator
import time
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import Self

from .cuda.sampler.masks import yield_to_masks
from .executor import Sampled, Samples, not_finite_error
from .results import Completion, Piece, join
from .scheduler.request import Event, Request, Ticket
from .text.answers import Parts, Splitter
from .text.detokenizer import TextStream

# A piece costs far more to send on than a token does to make, and all readers share one GIL with
# the worker. So an event loop's reader rests after each batch, and then gets all that has come.
REST_SECONDS = 0.004
COLLECTING_SECONDS = 0.1  # between two looks of a reader who wants only whole answers
# Such a reader also gets this many tokens of a sequence at once. An object for each token would
# bring on full garbage collections, which leave the card idle for a fifth of a second.
COLLECTED_TOKENS = 64
BATCH_TOKENS = 128  # the most at a time, so that a reader who fell behind holds up no other task

Report = Callable[[int, int], None]  # is told the answers that have ended, and the new tokens


class Generation:
    """Yields the `Piece`s of answers as they are generated, to `for` or `async for`.

    It has one reader. The work stops on `cancel()`, when the generation is dropped, when one of
    its sequences fails, and when the task that reads it is cancelled.
    """

    def __init__(self, engine: object, inbox: "Inbox", answers: Iterable["Answer"]) -> None:
        self._engine = engine  # which would close if it were dropped
        self._inbox = inbox
        self._open: dict[Ticket, Answer] = {answer.request: answer for answer in answers}
        self._size = len(self._open)
        self._ready: deque[Piece] = deque()
        self._is_cancelled = False

    def cancel(self) -> None:
        """Stops the work and ends the iteration. Any thread may call it."""
        self._is_cancelled = True
        if requests := list(self._open):
            for request in requests:
                request.cancel()
            self._inbox.put(Event(requests[0], finish_reason="stop"))  # only to wake the reader

    def __del__(self) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        """Waits for the next token of any sequence."""
        try:
            while self._is_running and not self._ready:
                for event in singly(self._inbox.get()):
                    self._read([event])
        except BaseException:
            self.cancel()
            raise
        if self._is_cancelled or not self._ready:
            raise StopIteration
        return self._ready.popleft()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        task = asyncio.current_task()
        try:
            while piece := await anext(self, None):
                yield piece
        finally:
            if task and task.cancelling():  # while it awaited something else, inside its loop
                self.cancel()

    async def __anext__(self) -> Piece:
        await self._wait()
        if self._is_cancelled or not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

    async def ready(self) -> list[Piece]:
        """Waits for a piece and returns all that are ready, or an empty list after the last."""
        await self._wait()
        pieces, self._ready = list(self._ready), deque()
        return [] if self._is_cancelled else pieces

    def _collect(self, report: Report | None = None) -> list[Completion]:
        """Waits for the whole answers. Nobody sees their pieces, so it makes few and large ones."""
        pieces: list[list[Piece]] = [[] for _ in self._open]
        has_stops = any(answer.request.sampling.stop for answer in self._open.values())
        seconds = REST_SECONDS if has_stops else COLLECTING_SECONDS
        self._inbox.holds_tokens = not has_stops
        try:
            while self._open:
                self._read(self._inbox.drain(seconds, len(self._open)))
                if report:
                    report(
                        len(pieces) - len(self._open), sum(len(p.token_ids) for p in self._ready)
                    )
                while self._ready:
                    piece = self._ready.popleft()
                    pieces[piece.index].append(piece)
        finally:
            self.cancel()
        return list(map(join, pieces))

    @property
    def _is_running(self) -> bool:
        return bool(self._open) and not self._is_cancelled

    async def _wait(self) -> None:
        try:
            while self._is_running and not self._ready:
                self._read(await self._inbox.take())
        except BaseException:
            self.cancel()
            raise

    def _read(self, events: list[Event]) -> None:
        by_request: dict[Ticket, list[Event]] = defaultdict(list)
        for event in events:
            if event.request in self._open:  # else the executor ran past a stop string
                by_request[event.request].append(event)
        if self._is_cancelled:
            return
        for request, own in by_request.items():
            self._ready.append(piece := self._open[request].read(own))
            if piece.finish_reason:
                del self._open[request]


class Answer:
    """Turns the events of one request into pieces."""

    def __init__(
        self, index: int, request: Request, text: TextStream, splitter: Splitter | None
    ) -> None:
        self._index, self.request, self._text = index, request, text
        self._splitter = splitter
        self._unreported = request.scores

    def read(self, events: list[Event]) -> Piece:
        """Makes one piece of `events`, up to the end of the answer. Raises a request's error."""
        request, sampling, stream = self.request, self.request.sampling, self._text
        reason, error = events[-1].finish_reason, events[-1].error
        samples = [event.samples for event in events]
        tokens = [token for each in samples for token in each.tokens]
        shown = tokens[:-1] if reason == "stop" and not sampling.include_stop else tokens
        text, taken = stream.extend(shown)
        if stream.stopped:
            del tokens[taken:]
        elif error is not None:
            raise error
        elif reason:
            text += stream.flush()
        if stream.stopped:
            reason = "stop"
            request.cancel()

        parts = Parts(content=text, reasoning="", tool_calls=[])
        if self._splitter is not None:
            parts = self._splitter.split(shown[:taken], text, bool(reason))
        scores, self._unreported = self._unreported, None
        is_ranked = scores is not None and sampling.top_logprobs
        logprobs = [logprob for each in samples for logprob in each.logprobs]
        rankings = [ranking for each in samples for ranking in each.rankings]
        return Piece(
            index=self._index,
            text=text,
            **parts,
            token_ids=tokens,
            logprobs=logprobs[: len(tokens)] if sampling.logprobs else None,
            top_logprobs=rankings[: len(tokens)] if sampling.top_logprobs else None,
            prompt_logprobs=None if scores is None else checked_logprobs(scores),
            prompt_top_logprobs=[s.top_logprobs or {} for s in scores or ()] if is_ranked else None,
            finish_reason=reason,
            seed=request.seed,
            cached_tokens=request.cached_tokens or 0,
            weights_version=request.weights_version,
            drafted_tokens=sum(each.drafted for each in samples),
            accepted_tokens=sum(each.accepted for each in samples),
        )


def singly(event: Event) -> Iterator[Event]:
    """Yields an event for each token of this one."""
    tokens, logprobs, rankings, *counts = event.samples
    for at in range(len(tokens) - 1):
        one = slice(at, at + 1)
        yield Event(event.request, Samples(tokens[one], logprobs[one], rankings[one]))
    yield event._replace(samples=Samples(tokens[-1:], logprobs[-1:], rankings[-1:], *counts))


def checked_logprobs(scores: list[Sampled]) -> list[float]:
    if any(map(math.isnan, logprobs := [score.logprob for score in scores])):
        raise not_finite_error()
    return logprobs


class Inbox:
    """Listens to requests in the worker's thread, for a reader in a thread or in an event loop."""

    def __init__(self) -> None:
        self._events: SimpleQueue[Event] = SimpleQueue()  # which even a finaliser may add to
        self._endings: SimpleQueue[bool] = SimpleQueue()  # whether each was a failure
        self._ringer: Ringer | None = None  # set once a task reads
        self._bell = asyncio.Event()
        self._is_waiting = False  # else only an ending rings
        self._rests_until = 0.0
        self.holds_tokens = False
        self._held: dict[Ticket, Samples] = {}

    def put(self, event: Event, /) -> None:
        is_ending = event.finish_reason or event.error
        if self.holds_tokens:
            held = self._held.pop(event.request, Samples())
            samples = Samples(*map(operator.add, held, event.samples))
            if len(samples.tokens) < COLLECTED_TOKENS and not is_ending:
                self._held[event.request] = samples
                return
            event = event._replace(samples=samples)
        self._events.put(event)
        if is_ending:
            self._endings.put(event.error is not None)
        if self._ringer and (is_ending or self._is_waiting):
            self._is_waiting = False
            self._ringer.ring(self._bell)

    def get(self) -> Event:
        return self._events.get()

    def drain(self, seconds: float, requests: int) -> list[Event]:
        """Waits that long, or until that many have ended or one has failed, and returns all."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(Empty):
            for _ in range(requests):
                if self._endings.get(timeout=max(0, deadline - time.monotonic())):
                    break
        return [self._events.get() for _ in range(self._events.qsize())]

    async def take(self) -> list[Event]:
        """Waits for events. The end of a request cuts a rest short."""
        loop = asyncio.get_running_loop()
        if self._ringer is None or self._ringer.loop is not loop:
            self._bell, self._ringer = asyncio.Event(), _ringers.setdefault(loop, Ringer(loop))
        if not self._events.empty():
            await asyncio.sleep(0)  # other tasks get a turn between the batches of a backlog
        while True:
            self._bell.clear()
            self._is_waiting = True  # before the look, so that no event falls between the two
            if not self._events.empty():
                break
            await self._bell.wait()
        self._is_waiting = False
        if self._rests_until > loop.time() and self._endings.empty():
            timer = loop.call_at(self._rests_until, self._bell.set)
            await self._bell.wait()
            timer.cancel()
        while not self._endings.empty():
            self._endings.get()
        yield_to_masks()
        events, tokens = list[Event](), 0
        while tokens < BATCH_TOKENS and not self._events.empty():
            events.append(self._events.get())
            tokens += len(events[-1].samples.tokens)
        has_backlog = tokens >= BATCH_TOKENS and not self._events.empty()
        self._rests_until = loop.time() + (0 if has_backlog else REST_SECONDS)
        return events


class Ringer:
    """Rings the bells of one event loop from other threads, with one call for all that are due.

    Each such call writes to a socket, and so lets the loop take the GIL from the worker.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._due: deque[asyncio.Event] = deque()
        self._has_called = False

    def ring(self, bell: asyncio.Event) -> None:
        self._due.append(bell)
        if not self._has_called:
            self._has_called = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._ring_due)

    def _ring_due(self) -> None:
        self._has_called = False
        while self._due:
            self._due.popleft().set()


_ringers = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, Ringer]()
