"""The host memory in which running kernels leave their tokens."""

import functools
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from ....runtime.card import Card
from ...executor import Samples
from ...options import MAX_TOP_LOGPROBS
from ...reference.sampling import NOT_FINITE
from .structs import FROM_DRAFT, TOKEN_BITS

ENTRY = np.dtype([("token", "<i4"), ("logprob", "<f4")])  # one store, so that none is torn
UNWRITTEN = -1  # as a token, or as a whole entry

Array = npt.NDArray[np.int64]


class Journal:
    """Each sequence of a run has a line, with an entry for each token that it may sample."""

    def __init__(self, card: Card, entries: int) -> None:
        self._card, self.size = card, entries
        self._entries = self._host_entries(entries)
        self._tokens = self._entries.view(np.int32).data[::2]
        self._logprobs = self._entries.view(np.float32).data[1::2]

    def open(self, lengths: Array, top_counts: list[int]) -> tuple[Array, Array | int]:
        """Returns the lines' addresses, and their rankings'. No kernel may be using the journal.

        A line ends in an entry that is never written, so a run takes `lengths + 1` of each.
        """
        ends = np.cumsum(lengths + 1)
        self._starts, self._top_counts = ends - lengths - 1, top_counts
        self._unwritten, self._unread = self._starts.copy(), self._starts.copy()
        self._entries[: ends[-1]] = UNWRITTEN
        lines = self._entries.ctypes.data + self._entries.strides[0] * self._starts
        if not any(top_counts):
            return lines, 0
        self._rankings[: ends[-1]] = UNWRITTEN
        return lines, self._rankings.ctypes.data + self._rankings.strides[0] * self._starts

    def scan(self) -> Array:
        """Counts the entries that have arrived in each line."""
        while np.count_nonzero(is_written := self._entries[self._unwritten] != UNWRITTEN):
            self._unwritten += is_written
        return self._unwritten - self._starts

    @property
    def taken(self) -> Array:
        return self._unread - self._starts

    def take(self, lines: Array) -> Iterator[tuple[int, int, Samples]]:
        """Yields these lines, each with its count and the samples that scans have found anew."""
        places = [each[lines].tolist() for each in (self._starts, self._unread, self._unwritten)]
        self._unread[lines] = self._unwritten[lines]
        for line, start, first, end in zip(lines.tolist(), *places, strict=True):
            rankings = self._arrived_rankings(line, first, end) if self._top_counts[line] else None
            if rankings is not None:
                end = self._unread[line] = first + len(rankings)
            if first < end:
                tokens, logprobs = tuple(self._tokens[first:end]), tuple(self._logprobs[first:end])
                samples = Samples(tokens, logprobs, rankings or ())
                has_marks = max(tokens) >= 1 << TOKEN_BITS
                yield line, end - start, _unmarked(samples) if has_marks else samples

    def _arrived_rankings(self, line: int, first: int, end: int) -> tuple[dict[int, float], ...]:
        rankings = []
        for at in range(first, end):
            entries = self._rankings[at, : self._top_counts[line]].copy()
            ranking = dict(entries.view(ENTRY).tolist())
            if UNWRITTEN in ranking and self._tokens[at] >= 0:  # it is still on its way
                break
            ranking.pop(NOT_FINITE, None)  # the filters left fewer tokens than places
            rankings.append(ranking)
        return tuple(rankings)

    @functools.cached_property
    def _rankings(self) -> Array:
        return self._host_entries(self.size * MAX_TOP_LOGPROBS).reshape(self.size, -1)

    def _host_entries(self, count: int) -> Array:
        return self._card.host_memory(ENTRY.itemsize * count).numpy().view(np.int64)


def _unmarked(samples: Samples) -> Samples:
    """Takes the counts of drafts out of the tokens' upper bits."""
    marks = [max(token, 0) >> TOKEN_BITS for token in samples.tokens]
    tokens = (
        token - (mark << TOKEN_BITS) for token, mark in zip(samples.tokens, marks, strict=True)
    )
    drafted, accepted = sum(mark % FROM_DRAFT for mark in marks), marks.count(FROM_DRAFT)
    return samples._replace(tokens=tuple(tokens), drafted=drafted, accepted=accepted)
