"""The folder for compiled kernels and measured roofs. All of it can be made again."""

import functools
import logging
import os
import tempfile
from pathlib import Path

logger = logging.getLogger("rooftop")


def cache_folder() -> Path:
    if chosen := os.environ.get("ROOFTOP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rooftop"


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
