"""One run, from the rows that an output still lacks to the finished file."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from ..engine import Engine
from .answering import Answerer
from .output import Output
from .records import Record
from .requests import Options
from .rows import Input, Row

LOG_SECONDS = 30  # between two lines of progress, where there is no terminal to draw a bar on

# Answers rows, which are in OpenAI's format or not, and hands each record on.
Backend = Callable[[Iterable[Row], bool, Callable[[Record], None]], None]


@dataclass
class Summary:
    answered: int = 0
    failed: int = 0
    cut: int = 0
    tokens: int = 0
    seconds: float = 0
    first_error: tuple[int, str] | None = None

    def count(self, record: Record) -> None:
        self.tokens += record.tokens
        self.cut += record.is_cut
        if record.error is None:
            self.answered += 1
        else:
            self.failed += 1
            error = record.number, record.error
            self.first_error = min(error, self.first_error or error)


def on_engine(engine: Engine, options: Options) -> Backend:
    return lambda *work: asyncio.run(Answerer(engine, options).answer_all(*work))


def run(source: Input, output: Output, backend: Backend) -> Summary:
    summary, start = Summary(), time.perf_counter()
    earlier, logged = source.size - output.missing, start

    def keep(record: Record) -> None:
        nonlocal logged
        output.add(record)
        summary.count(record)
        summary.seconds = (now := time.perf_counter()) - start
        more = f"{summary.tokens / summary.seconds:,.0f} tokens/s, {summary.failed} failed"
        bar.set_postfix_str(more, refresh=False)
        bar.update()
        if bar.disable and now - logged >= LOG_SECONDS:
            logged, done = now, earlier + summary.answered + summary.failed
            shown: dict[str, Any] = {"unit": "row", "ncols": 0, "initial": earlier, "postfix": more}
            print(tqdm.format_meter(done, source.size, summary.seconds, **shown), file=sys.stderr)

    # Rows end in bursts, so only the mean rate tells the time left.
    with tqdm(total=source.size, initial=earlier, unit="row", smoothing=0, disable=None) as bar:
        backend((row for row in source.rows() if row.number not in output), source.is_openai, keep)
    output.finish()
    return summary
