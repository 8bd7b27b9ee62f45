"""Reading JSON files, however they were saved."""

import json
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 64 << 20


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())  # given bytes, it allows a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content
