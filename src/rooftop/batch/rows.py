"""What the rows of an input are: their numbers, their kind, and what their seeds come from."""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pydantic_core

from ..serve.wire import Json, to_json, whole
from .readers import PROMPTS, Entry, plain_name, read_entries


class Row(NamedTuple):
    number: int  # from 1, without blank lines
    line: int
    fields: Json
    key: str  # which no other row has, and which moving the row does not change
    problem: str | None = None


def by_plain_name(fields: Json) -> Json:
    """Leaves out the fields that are empty, as a table has them where JSON has none."""
    return {plain_name(key): value for key, value in fields.items() if value not in (None, "")}


def key_of(fields: Json, repeat: int = 0) -> str:
    """Names a row by its fields. `repeat` counts its earlier copies."""
    texts = {name: _spelt(value) for name, value in by_plain_name(fields).items()}
    return f"{hashlib.sha256(json.dumps(texts, sort_keys=True).encode()).hexdigest()[:32]}/{repeat}"


def _spelt(value: object) -> object:
    """Gives 1, 1.0 and a table's "1e0" one spelling."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = pydantic_core.from_json(value)
    return whole(value)


@dataclass(frozen=True)
class Input:
    """An input has been read once, so a file that cannot be used is refused before any work."""

    path: Path
    size: int  # in rows
    digest: str  # of the rows, and not of the way in which the file holds them
    is_openai: bool
    models: frozenset[str]  # a few of those that its requests name
    stamp: tuple[int, int]

    @classmethod
    def survey(cls, path: Path, column: str) -> "Input":
        if not path.is_file():
            cause = "is not a regular file; it is read twice" if path.exists() else "does not exist"
            raise ValueError(f"{path} {cause}")
        stamp, digest, size = _stamp(path), hashlib.sha256(), 0
        first: Entry | None = None
        is_openai, models, taken = None, set[str](), 0
        for entry in read_entries(path):
            size, first, named = size + 1, first or entry, by_plain_name(entry.fields)
            digest.update(to_json([entry.fields, bool(entry.problem)]).encode())
            is_openai = _is_request(named) if is_openai is None else is_openai
            taken = taken or entry.line * (column in entry.fields)
            if is_openai and isinstance(body := named.get("body"), dict) and len(models) < 4:
                models |= {f"{body['model']!s:.80}"} if body.get("model") else set()
        if first is None:
            raise ValueError(f"{path} has no rows")
        if is_openai is None:
            cause = first.problem or f"its fields are {list(first.fields)!r:.200}"
            raise ValueError(
                f"no row of {path} has messages, a prompt or a request's body (line {first.line}: "
                f"{cause}). A file that is not named .csv, .tsv or .parquet is read as JSON Lines"
            )
        if taken and not is_openai:
            problem = f"the row has a field {column!r} already"
            raise ValueError(f"{path}, line {taken}: {problem}; choose another --column")
        return cls(path, size, digest.hexdigest(), is_openai, frozenset(models), stamp)

    def rows(self) -> Iterator[Row]:
        # A database without a name is a temporary file, so the keys take no memory.
        with contextlib.closing(sqlite3.connect("")) as seen:
            seen.execute("CREATE TABLE seen (key PRIMARY KEY, copies) WITHOUT ROWID")
            for number, (line, fields, problem) in enumerate(read_entries(self.path), 1):
                self._check_unchanged()
                name = by_plain_name(fields).get("customid") if self.is_openai else None
                naming = fields if name is None else {"custom_id": [name]}  # as it is spelt
                upsert = "INSERT INTO seen VALUES (?, 0) ON CONFLICT DO UPDATE SET copies=copies+1"
                key = key_of(naming)
                ((repeat,),) = seen.execute(f"{upsert} RETURNING copies", [key])
                if repeat and name is not None:
                    problem = f"an earlier row has the custom_id {name!r:.80} too"
                yield Row(number, line, fields, key_of(naming, repeat) if repeat else key, problem)
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if _stamp(self.path) != self.stamp:
            raise RuntimeError(f"{self.path} was changed while it was being read")


def _is_request(named: Json) -> bool | None:
    """Gives None for a row of neither kind. A plain row may have a `body`, as a mail does."""
    if named.keys() & PROMPTS:
        return False
    return isinstance(named.get("body"), dict) or named.keys() >= {"body", "customid"} or None


def _stamp(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_size, status.st_mtime_ns
