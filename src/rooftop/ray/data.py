"""The engine as a stage of Ray Data, which schedules its blocks and restarts lost engines."""

import asyncio
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow
import ray

from ..batch.answering import Answerer
from ..batch.readers import PROMPTS, Entry, arrow_entries, plain_name
from ..batch.records import Record, plain_answer
from ..batch.requests import OWN_FIELDS, Options
from ..batch.rows import Row, key_of
from ..batch.run import Backend
from ..engine.capacity import DEFAULT_SEQUENCES
from ..runtime.checks import integer
from ..serve.wire import Json, to_json
from .cluster import Engines

BLOCK_ROWS = 16  # few, since a block is handed on only with its longest answer
OPEN_ROWS = 4  # on an engine, for each sequence that it can run
SENT_BYTES = 4 << 20  # of rows, at a time
TEXT, COUNT = pyarrow.string(), pyarrow.int64()
ANSWER = pyarrow.struct(
    {"text": TEXT, "finish_reason": TEXT, "completion_tokens": COUNT, "error": TEXT, "json": TEXT}
)
RECORD = pyarrow.schema(zip(Record._fields, (COUNT, TEXT, TEXT, COUNT, "bool"), strict=True))


def generate(
    dataset: ray.data.Dataset,
    model: str | os.PathLike[str],
    *,
    replicas: int | None = None,
    engine: Mapping[str, Any] | None = None,
    column: str = "generation",
    seed: int = 0,
    raw: bool = False,
    **sampling: Any,
) -> ray.data.Dataset:
    """Adds a column with the answer to each row's `messages` or `prompt`.

    replicas: the number of engines. Default: one for each GPU of the cluster.
    engine: further arguments of `Engine.from_pretrained`.
    seed: each row's seed comes from this and all of the row's columns.
    raw: does not apply the chat template to a prompt.
    sampling: fields of the server's requests, for rows that give none.
    """
    if unknown := sampling.keys() - (set(OWN_FIELDS.values()) - {"messages", "prompt"}):
        raise TypeError(f"{min(unknown)} is not a sampling field; an engine's go into engine=")
    name, seed = os.fspath(model), integer("seed", seed, 0)
    sampling = {field: value for field, value in sampling.items() if value is not None}
    options = Options(name=name, seed=seed, raw=raw, column=column, sampling=sampling)
    engines = Engines.on_cluster({**(engine or {}), "model": name}, replicas)
    return _staged(dataset, Generate, engines, options)


def on_cluster(engines: Engines, options: Options) -> Backend:
    """The rows go through the object store, so no other node needs to see the files."""

    def answer_all(rows: Iterable[Row], is_openai: bool, keep: Callable[[Record], None]) -> None:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        tables = [ray.put(pyarrow.table({"row": texts})) for texts in _parcels(rows)]
        records = _staged(ray.data.from_arrow_refs(tables), Answer, engines, options, is_openai)
        for block in records.iter_batches(batch_size=None, batch_format="pyarrow"):
            for fields in block.to_pylist():
                keep(Record(**fields))

    return answer_all


def _parcels(rows: Iterable[Row]) -> Iterable[list[str]]:
    sent = 0

    def parcel_of(text: str) -> int:
        nonlocal sent
        sent += len(text)
        return sent // SENT_BYTES

    return (list(texts) for _, texts in itertools.groupby(map(to_json, rows), parcel_of))


def _staged(
    dataset: ray.data.Dataset, stage: type, engines: Engines, *arguments: object
) -> ray.data.Dataset:
    sequences = engines.loading.get("max_sequences", DEFAULT_SEQUENCES)
    blocks = max(2, OPEN_ROWS * sequences // BLOCK_ROWS)
    pool = ray.data.ActorPoolStrategy(
        size=engines.count,
        max_concurrent_calls_per_actor=blocks,
        max_tasks_in_flight_per_actor=blocks,
    )
    return dataset.repartition(target_num_rows_per_block=BLOCK_ROWS).map_batches(
        stage,
        batch_size=BLOCK_ROWS,
        batch_format="pyarrow",
        compute=pool,
        fn_constructor_args=(engines, *arguments),
        **engines.resources,
    )


class Generate:
    """Answers the rows of a user's dataset. All of its blocks share one event loop."""

    def __init__(self, engines: Engines, options: Options) -> None:
        self._answerer, self._column = Answerer(engines.load(), options), options.column

    async def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        if self._column in block.column_names:
            raise ValueError(f"the rows have a column {self._column!r} already; choose another")
        if not any(plain_name(name) in PROMPTS for name in block.column_names):
            raise ValueError(f"no column is named messages or prompt: {block.column_names}")
        answers = await asyncio.gather(*map(self._answer, arrow_entries(block, first=1)))
        return block.append_column(self._column, pyarrow.array(answers, ANSWER))

    async def _answer(self, entry: Entry) -> Json:
        row = Row(0, entry.line, entry.fields, key_of(entry.fields), entry.problem)
        answer = plain_answer(row, (await self._answerer.answer(row, is_openai=False)).reply)
        if "error" in answer:
            return {"error": answer["error"]["message"]}
        first: Json = answer["choices"][0] if "choices" in answer else {}
        return first | answer | {"json": to_json(answer)}


class Answer:
    """Turns the rows of `rooftop batch` into its records."""

    def __init__(self, engines: Engines, options: Options, is_openai: bool) -> None:
        self._answerer, self._is_openai = Answerer(engines.load(), options), is_openai

    async def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        rows = (Row(*json.loads(text)) for text in block["row"].to_pylist())
        records = await asyncio.gather(*(self._answerer.record(r, self._is_openai) for r in rows))
        return pyarrow.Table.from_pylist([record._asdict() for record in records], RECORD)
