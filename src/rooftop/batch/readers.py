"""Reads JSON Lines, CSV and Parquet, a row at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy
import pydantic_core

from ..serve.settings import MAX_BODY_BYTES
from ..serve.wire import Json

if TYPE_CHECKING:
    import pyarrow

PROMPTS = ("messages", "prompt")
TEXTS = (*PROMPTS, "system")
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a single column, whose commas are text
TITLE_LINES = 20  # the most above a header
PARQUET_ROWS = 64  # at a time
UNDECODED = re.compile("[\udc80-\udcff]")
TOO_LONG = f"the row is over {MAX_BODY_BYTES} characters"
NOT_UTF8 = "is not UTF-8 text; save the file as CSV UTF-8"


class Entry(NamedTuple):
    """An entry has a row's fields, or else the reason why they cannot be read."""

    line: int  # on which it begins; in Parquet, its number
    fields: Json
    problem: str | None = None


def plain_name(key: str) -> str:
    """Makes `Max Tokens`, `maxTokens` and `max_tokens` one name."""
    return re.sub(r"[\W_]", "", key).lower()


def is_csv(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def read_entries(path: Path) -> Iterator[Entry]:
    if path.suffix.lower() == ".parquet":
        return _parquet(path)
    return _csv(path) if is_csv(path) else _json_lines(path)


def arrow_entries(block: "pyarrow.RecordBatch | pyarrow.Table", first: int) -> Iterator[Entry]:
    """Gives JSON's types. A cell that Python cannot hold, such as a far date, fails its row."""
    columns = [(name, block[name], plain_name(name) in TEXTS) for name in block.column_names]
    for at in range(block.num_rows):
        fields, problem = {}, None
        for name, column, is_text in columns:
            try:
                cell = column[at].as_py(maps_as_pydicts="strict")
                fields[name] = _as_json(_from_arrow(cell, is_text))
            except (ValueError, OverflowError, KeyError) as error:
                problem = f"the column {name!r:.80} cannot be read: {error}"
        yield Entry(first + at, fields, problem)


def _from_arrow(value: Any, is_text: bool) -> Any:
    """Arrow fills each object with nulls for the others' keys. Old writers mark no text as such."""
    if isinstance(value, numpy.ndarray | numpy.generic):  # from Ray Data
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _from_arrow(v, is_text) for key, v in value.items() if v is not None}
    if isinstance(value, list):
        return [_from_arrow(item, is_text) for item in value]
    return value.decode() if is_text and isinstance(value, bytes) else value


def _as_json(value: object) -> Any:
    """Gives null for NaN, which is pandas' missing value, and for objects that Ray has pickled."""
    text = pydantic_core.to_json(
        value, inf_nan_mode="null", bytes_mode="base64", fallback=lambda _: None
    )
    return pydantic_core.from_json(text)


def _lines(path: Path) -> Iterator[str | None]:
    """Yields None for a line that is too long to hold."""
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            while line := file.readline(MAX_BODY_BYTES + 1):
                is_too_long = len(line.removesuffix("\n")) > MAX_BODY_BYTES
                while is_too_long and line and not line.endswith("\n"):
                    line = file.readline(MAX_BODY_BYTES)
                yield None if is_too_long else line.lstrip("\ufeff")  # joined files have several
    except UnicodeDecodeError as error:
        problem = f"begins as {encoding}, and does not go on so ({error.reason})"
        raise ValueError(f"{path} {problem}; save it again as UTF-8") from None


def _json_lines(path: Path) -> Iterator[Entry]:
    for number, line in enumerate(_lines(path), 1):
        if line is None:
            yield Entry(number, {}, TOO_LONG)
        elif UNDECODED.search(line):
            yield Entry(number, {}, "the line is not UTF-8 text")
        elif line.strip():
            yield _json_entry(number, line.rstrip())


def _json_entry(number: int, line: str) -> Entry:
    try:
        fields = pydantic_core.from_json(line)
    except ValueError as error:
        return Entry(number, {}, f"the line is not JSON: {error}".replace("line 1 ", ""))
    if not isinstance(fields, dict):
        return Entry(number, {}, "the line must be one JSON object")
    return Entry(number, _as_json(fields))


def _csv(path: Path) -> Iterator[Entry]:
    """Refuses a file whose quoting is broken, since nobody can tell where its later rows begin."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BODY_BYTES))
    lines = _whole_lines(path)
    above, delimiter, names = _header(path, lines)
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    header, line = [name.strip().strip('"') for name in names], above + 1
    try:
        for cells in reader:
            is_header = cells == names and len(names) > 1  # joined files have several
            if any(map(str.strip, cells)) and not is_header:
                yield _csv_entry(line, header, cells)
            line = above + reader.line_num + 1
    except csv.Error as error:
        problem = 'put a cell that has a " in quotes, and double each " within it'
        raise ValueError(f"{path}, line {line}: its quoting is broken; {problem}") from error


def _whole_lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(_lines(path), 1):
        if line is None:
            raise ValueError(f"{path}, line {number}: {TOO_LONG}")
        yield line


def _header(path: Path, lines: Iterable[str]) -> tuple[int, str, list[str]]:
    """Finds the line that names the prompts' column, and the delimiter with which it does."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in itertools.islice(filled, TITLE_LINES + 1):
        splits = {d: next(csv.reader([line], delimiter=d)) for d in DELIMITERS}
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            if any(plain_name(cell) in PROMPTS for cell in cells):
                _check_names(f"{path}, line {number}", cells)
                return number, delimiter if len(cells) > 1 else NO_DELIMITER, cells
    raise ValueError(f"{path} has no header with a column named messages or prompt")


def _csv_entry(line: int, header: list[str], cells: list[str]) -> Entry:
    if any(map(UNDECODED.search, cells)):
        return Entry(line, {}, f"the row {NOT_UTF8}")
    pairs = enumerate(itertools.zip_longest(header, cells, fillvalue=""), 1)
    fields = {name or f"column {at}": cell for at, (name, cell) in pairs if name or cell}
    if any(cells[len(header) :]):
        problem = f"the row has {len(cells)} cells, and the header {len(header)}"
        return Entry(line, fields, f"{problem}; put a cell that has the delimiter in quotes")
    return Entry(line, fields)


def _parquet(path: Path) -> Iterator[Entry]:
    import pyarrow.parquet

    def stored(column: pyarrow.Array) -> pyarrow.Array:
        """Or a column of Ray's or pandas' own type would be read by whether that is imported."""
        return column.storage if isinstance(column.type, pyarrow.ExtensionType) else column

    try:
        # With a buffer it reads page by page, however large a row group is.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            _check_names(str(path), names := file.schema_arrow.names)
            first = 1
            for batch in file.iter_batches(PARQUET_ROWS, use_threads=False):
                columns = list(map(stored, batch.columns))
                yield from arrow_entries(pyarrow.record_batch(columns, names), first)
                first += batch.num_rows
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _check_names(place: str, columns: list[str]) -> None:
    if any(map(UNDECODED.search, columns)):
        raise ValueError(f"{place}: the header {NOT_UTF8}")
    if len(set(names := list(filter(None, map(str.strip, columns))))) < len(names):
        raise ValueError(f"{place}: two columns have the same name")
