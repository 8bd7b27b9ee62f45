"""The host memory in which running kernels leave their tokens."""

import functools
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from ....runtime.card import Card
from ...executor import Sampled
from ...options import MAX_TOP_LOGPROBS

ENTRY = np.dtype([("token", "<i4"), ("logprob", "<f4")])  # one store, so that none is torn
UNWRITTEN = -1  # as a token, or as a whole entry
LOOKAHEAD = np.arange(32)

Array = npt.NDArray[np.int64]


class Journal:
    """Each sequence of a run has a line, with an entry for each token that it may sample."""

    def __init__(self, card: Card, entries: int) -> None:
        self._card, self.size = card, entries
        self._entries = self._host_entries(entries + len(LOOKAHEAD))

    def open(self, lengths: Array, top_counts: list[int]) -> tuple[Array, Array | int]:
        """Returns the lines' addresses, and their rankings'. No kernel may be running.

        A line ends in an entry that is never written, so a run takes `lengths + 1` of each.
        """
        ends = np.cumsum(lengths + 1)
        self._next, self._top_counts = ends - lengths - 1, top_counts
        self._entries[: ends[-1]] = UNWRITTEN
        lines = self._entries.ctypes.data + self._entries.strides[0] * self._next
        if not any(top_counts):
            return lines, 0
        self._rankings[: ends[-1]] = UNWRITTEN
        return lines, self._rankings.ctypes.data + self._rankings.strides[0] * self._next

    def read(self) -> Iterator[tuple[int, list[Sampled]]]:
        """Yields the samples that have arrived since the last call, by the number of the line."""
        is_written = self._entries[self._next] != UNWRITTEN
        while len(lines := np.flatnonzero(is_written)):
            entries = self._entries[self._next[lines, None] + LOOKAHEAD]
            counts = (entries != UNWRITTEN).cumprod(1).sum(1)
            found = entries[:, : counts.max()].view(ENTRY).tolist()
            for line, count, pairs in zip(lines.tolist(), counts.tolist(), found, strict=True):
                if samples := self._samples(line, pairs[:count]):
                    self._next[line] += len(samples)
                    yield line, samples
                is_written[line] = len(samples) == len(LOOKAHEAD)

    def _samples(self, line: int, pairs: list[tuple[int, float]]) -> list[Sampled]:
        if not (count := self._top_counts[line]):
            return [Sampled(*pair) for pair in pairs]
        samples = []
        for at, (token, logprob) in enumerate(pairs, self._next[line]):
            ranking = dict(self._rankings[at, :count].copy().view(ENTRY).tolist())
            if UNWRITTEN in ranking and token >= 0:  # it is still on its way
                break
            samples.append(Sampled(token, logprob, ranking))
        return samples

    @functools.cached_property
    def _rankings(self) -> Array:
        return self._host_entries(self.size * MAX_TOP_LOGPROBS).reshape(self.size, -1)

    def _host_entries(self, count: int) -> Array:
        return self._card.host_memory(ENTRY.itemsize * count).numpy().view(np.int64)
