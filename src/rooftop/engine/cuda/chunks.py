"""Which prompt tokens go through prefill next, and which through decoding's steps."""

from typing import NamedTuple

from ..options import PREFILL_ROWS, ROWS
from ..scheduler.request import Request

FEWEST_ROWS = 2 * ROWS + 1  # two steps are quicker than a pass
ROWS_BESIDE_DECODING = 512  # which bounds the pause between another sequence's tokens


class Chunk(NamedTuple):
    request: Request
    start: int
    end: int
    row: int  # of `start`, in the pass

    @property
    def yields_token(self) -> bool:
        return self.end == len(self.request.tokens) < self.request.limit


def divide(requests: list[Request], chunk: int | None) -> tuple[list[Chunk], list[Request]]:
    """The next pass, first come first served, and the requests that are left to the steps."""
    prompts = [r for r in requests if _unread(r) > 1 and (chunk or PREFILL_ROWS) > ROWS]
    if sum(map(_unread, prompts)) < FEWEST_ROWS:
        prompts = []
    prompts = [r for r in requests if r in prompts or _awaits_scores(r)]
    stepping = [r for r in requests if r not in prompts]

    chunks, row, rows = [], 0, ROWS_BESIDE_DECODING if stepping else PREFILL_ROWS
    for request in prompts:
        if count := min(_unread(request), chunk or PREFILL_ROWS, rows - row):
            chunks.append(Chunk(request, request.position, request.position + count, row))
            row += count
    return chunks, stepping


def _unread(request: Request) -> int:
    return len(request.tokens) - request.position


def _awaits_scores(request: Request) -> bool:
    return request.scores is not None and not request.scores.is_complete
