"""The output file, which is also the journal from which a run resumes."""

import contextlib
import itertools
import json
import os
import shutil
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from ..runtime.json_file import read_json
from ..serve.wire import Json
from .records import Record, read_line
from .rows import Input

ABSENT = -1


class Output:
    """Records are appended as they come. Any other change replaces the whole file at once."""

    def __init__(self, path: Path, size: int, column: str | None) -> None:
        self._path = path
        self._offsets = array("q", [ABSENT]) * size  # of each row's record
        if not self._find_answers(column):
            self._rewrite()
        self._file = path.open("ab")

    def __contains__(self, number: int) -> bool:
        return self._offsets[number - 1] != ABSENT

    @property
    def missing(self) -> int:
        return self._offsets.count(ABSENT)

    def add(self, record: Record) -> None:
        if record.number in self:
            raise RuntimeError(f"row {record.number} was answered twice")
        self._offsets[record.number - 1] = self._file.tell()
        try:
            self._file.write(f"{record.text}\n".encode("ascii"))
            self._file.flush()
        except OSError as error:
            with contextlib.suppress(OSError):
                self.close()  # so that no record follows the torn one
            raise _unwritten(self._path, error) from None

    def close(self) -> None:
        self._file.close()

    def finish(self) -> None:
        """Puts the records into the input's order."""
        if self.missing:
            raise RuntimeError(f"{self.missing} rows got no record; run the same command again")
        self.close()
        if any(before > after for before, after in itertools.pairwise(self._offsets)):
            self._rewrite()

    def _find_answers(self, column: str | None) -> bool:
        """Tells whether that is all the file holds. Failed rows and a torn one are done again."""
        offset, is_clean = 0, True
        with self._path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                number = self._answered(line_number, line, column)
                if number is None:
                    is_clean = False
                else:
                    self._offsets[number - 1] = offset
                offset += len(line)
        return is_clean

    def _answered(self, line_number: int, line: bytes, column: str | None) -> int | None:
        if not line.endswith(b"\n") or not line.strip():
            return None
        with contextlib.suppress(ValueError, LookupError, TypeError):
            number, has_failed = read_line(line, column)
            if 0 < number <= len(self._offsets) and number not in self:
                return None if has_failed else number
        raise ValueError(
            f"{self._path}, line {line_number}: this is not a record of the run, or it repeats "
            "one; delete the line, and run the same command again"
        )

    def _rewrite(self) -> None:
        def copy(new: BinaryIO) -> None:
            with self._path.open("rb") as old:
                for index, offset in enumerate(self._offsets):
                    if offset != ABSENT:
                        old.seek(offset)
                        self._offsets[index] = new.tell()
                        new.write(old.readline())

        _replace(self._path, copy)


@contextlib.contextmanager
def resuming(path: Path, source: Input, column: str, settings: Json) -> Iterator[Output]:
    """Opens an output that is new, or that was made from this input with these settings."""
    path = path.resolve()
    for own in path, *(_beside(path, suffix) for suffix in ("lock", "run", "tmp", "run.tmp")):
        if own.exists() and (not own.is_file() or own.samefile(source.path)):
            raise ValueError(
                f"the run writes {own}, which must be a regular file, and not the input"
            )
    if path.suffix.lower() in (".csv", ".tsv", ".parquet"):
        raise ValueError(f"the output is JSON Lines, so do not name it {path.suffix}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    try:
        held = filelock.FileLock(_beside(path, "lock"), blocking=False).acquire()
    except filelock.Timeout:
        raise RuntimeError(f"another run is writing {path}") from None
    with held:
        _claim(path, {"input": source.digest, **settings})
        output = Output(path, source.size, None if source.is_openai else column)
        with contextlib.closing(output):
            yield output


def _claim(path: Path, run: Json) -> None:
    manifest, way_out = _beside(path, "run"), "delete it to start again, or choose another -o"
    if not path.exists() or not path.stat().st_size:
        path.touch()
        _replace(manifest, lambda file: file.write(json.dumps(run, indent=1).encode()))
        return
    if not manifest.exists():
        raise ValueError(f"{path} exists, and no {manifest.name} says what made it; {way_out}")
    earlier = read_json(manifest)
    for name in run | earlier:
        if (was := earlier.get(name)) != (now := run.get(name)):
            change = "" if name == "input" else f" ({was!r:.80}, and now {now!r:.80})"
            raise ValueError(f"{path} holds results for another {name}{change}; {way_out}")


def _replace(path: Path, write: Callable[[BinaryIO], object]) -> None:
    draft = _beside(path, "tmp")
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise _unwritten(draft, error) from None
    finally:
        draft.unlink(missing_ok=True)


def _unwritten(path: Path, error: OSError) -> OSError:
    return OSError(f"cannot write {path}: {error.strerror}; the same command goes on from here")


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{path}.{suffix}")
