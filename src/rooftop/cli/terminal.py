"""Writing text that came from a model or a file."""

import re
import sys
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def spelt_out(text: str) -> str:
    return CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str, stream: TextIO) -> None:
    """A terminal would obey control characters, so it gets them spelt out. A pipe does not."""
    if stream.isatty():
        text = spelt_out(text)
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def note(line: str) -> None:
    write(line + "\n", sys.stderr)


class _TextOnly(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(spelt_out(text), **options)


def show(table: Table) -> None:
    """Cells may come from a file, so they are neither markup nor control sequences."""
    width = None if sys.stdout.isatty() else 100
    _TextOnly(markup=False, emoji=False, highlight=False, width=width).print(table)
