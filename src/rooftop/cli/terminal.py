"""Writing text that came from a model or a file."""

import re
import sys
from typing import TextIO

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str, stream: TextIO) -> None:
    """A terminal would obey control characters, so it gets them spelt out. A pipe does not."""
    if stream.isatty():
        text = CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def note(line: str) -> None:
    write(line + "\n", sys.stderr)
