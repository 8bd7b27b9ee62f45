"""Answers rows on one engine, and keeps it full. Everything here runs in one event loop."""

import asyncio
import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from ..engine import Engine
from ..serve.admission import Health
from ..serve.errors import ApiError, blaming
from ..serve.jobs import Job, ServedModel, Usage
from ..serve.wire import Json, to_json
from .records import Record, openai_line, plain_line
from .requests import Options, Requests
from .rows import Row

OPEN_BYTES = 64 << 20  # of rows that have been read and are not answered yet


class Outcome(NamedTuple):
    reply: Json | ApiError
    tokens: int = 0
    is_cut: bool = False


class Answerer:
    def __init__(self, engine: Engine, options: Options) -> None:
        self._engine, self._health, self._column = engine, Health(engine), options.column
        self._requests = Requests(ServedModel(engine, options.name), options)
        # As many wait as can run, so that the engine has the next at hand if all end at once.
        self._window = 2 * engine.max_sequences
        self._places = asyncio.Semaphore(self._window)

    async def answer_all(
        self, rows: Iterable[Row], is_openai: bool, keep: Callable[[Record], None]
    ) -> None:
        """Gives each record to `keep` as soon as it is whole."""
        sizes, has_room = dict[int, int](), asyncio.Event()

        async def answer(row: Row) -> None:
            keep(await self.record(row, is_openai))
            del sizes[row.number]
            has_room.set()

        try:
            async with asyncio.TaskGroup() as tasks:
                for row in rows:
                    sizes[row.number] = len(to_json(row.fields))
                    tasks.create_task(answer(row))
                    await asyncio.sleep(0)  # it starts before the next is read
                    while len(sizes) >= self._window or sum(sizes.values()) >= OPEN_BYTES:
                        has_room.clear()
                        await has_room.wait()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def record(self, row: Row, is_openai: bool) -> Record:
        reply, tokens, is_cut = await self.answer(row, is_openai)
        text = openai_line(row, reply) if is_openai else plain_line(row, reply, self._column)
        error = f"line {row.line}: {reply}" if isinstance(reply, ApiError) else None
        return Record(row.number, text, error, tokens, is_cut)

    async def answer(self, row: Row, is_openai: bool) -> Outcome:
        """Raises if the engine has broken, since that is no fault of the row."""
        try:
            return await self._run(self._requests.job(row, is_openai))
        except ApiError as error:
            failure = error.with_traceback(None)
        except Exception as error:  # or one odd row would stop every run at the same place
            failure = ApiError(500, f"the row could not be answered: {error!r:.300}")
        if failure.status >= 500:
            try:
                await self._health.check()
            except ApiError:
                raise RuntimeError(f"{failure}; the same command goes on from here") from None
        return Outcome(failure)

    async def _run(self, job: Job) -> Outcome:
        usage, reply = Usage(sum(map(len, job.prompts))), list(job.writer.begin())
        choices = range(len(job.samplings))
        tasks = [asyncio.create_task(self._choice(job, c, usage, reply)) for c in choices]
        try:
            are_cut = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        reply += job.writer.end(usage)
        return Outcome(json.loads("".join(reply)), usage.generated_tokens, any(are_cut))

    async def _choice(self, job: Job, choice: int, usage: Usage, reply: list[str]) -> bool:
        """Makes a call of its own, or later rows would preempt it to get their equal shares."""
        prompts, sampling = [job.prompt_of(choice)], job.samplings[choice]
        async with self._places:
            parser, reason = job.new_parser(), None
            try:
                with blaming("grammar"):
                    generation = self._engine.submit(prompts, sampling, templated=job.is_chat)
                while pieces := await generation.ready():
                    for piece in pieces:
                        if piece.index != choice:
                            piece = replace(piece, index=choice)
                        events = parser.feed(piece.text, bool(reason := piece.finish_reason))
                        reply += job.writer.write(piece, events)
                        usage.generated_tokens += len(piece.token_ids)
                        if reason and choice % job.n == 0:
                            usage.cached_tokens += piece.cached_tokens
            except ApiError:
                raise
            except Exception as error:  # whatever an executor raised
                raise ApiError(500, f"the engine failed: {error}") from None
        return reason == "length"
