"""The folder for what is slow to work out, such as compiled kernels. All can be made again."""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

logger = logging.getLogger("rooftop")


def cache_folder() -> Path:
    if chosen := os.environ.get("ROOFTOP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rooftop"


def remembered(name: str, key: str, make: Callable[[], bytes]) -> bytes:
    """An entry is its content's SHA-256 and then the content. A damaged one counts as absent."""
    entry = cache_folder() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    content = make()
    keep(entry, hashlib.sha256(content).digest() + content)
    return content


def keep(entry: Path, content: bytes) -> None:
    """Writes into the cache by renaming, so that no other process sees half an entry."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            draft = Path(folder, entry.name)
            draft.write_bytes(content)
            draft.replace(entry)
    except OSError as error:
        _warn_once(f"Nothing can be cached in {entry.parent} ({error.strerror}).")


@functools.cache
def _warn_once(problem: str) -> None:
    logger.warning("%s Set ROOFTOP_CACHE to a writable folder.", problem)
