"""The recurrent states: one for each running request, and snapshots for the prefix cache.

KV can be resumed after any page, but a state only where it was saved. So a prefix of a recurrent
model is a hit only as far as a snapshot hangs on it.
"""

from collections import Counter, OrderedDict

from .pages import Prefix
from .request import Request

# A chat's next turn parts from this one in its last few tokens, where the template opens an answer.
LAST_TOKENS = 8
LEAST_GAIN = 64  # tokens that a snapshot must save, unless it is at a prompt's end
PERIOD = 8192


class States:
    """A state is free, or a request's, or a snapshot. Those that nobody reads go oldest first."""

    def __init__(self, count: int, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._snapshots: OrderedDict[Prefix, int] = OrderedDict()
        self._readers: Counter[int] = Counter()  # requests that have yet to copy a snapshot
        self.free, self.size = list[int](), 0
        self.grow(count)

    @property
    def available(self) -> int:
        return len(self.free) + len(self._snapshots) - len(self._readers)

    def grow(self, count: int) -> None:
        self.free[:0], self.size = reversed(range(self.size, count)), count

    def shrink(self, count: int) -> None:
        """All states must be free."""
        self.free, self.size = list(reversed(range(count))), count

    def resumable(self, found: list[Prefix], end: int) -> int:
        """Returns the most pages, up to `end`, after which there is a snapshot."""
        return next((n for n in range(end, 0, -1) if found[n - 1] in self._snapshots), 0)

    def can_start(self, prefix: Prefix | None) -> bool:
        return self.available > (
            prefix is not None and self._snapshots[prefix] not in self._readers
        )

    def start(self, request: Request, prefix: Prefix | None, known: int, kept: int) -> None:
        """`known` counts the tokens whose KV was found, and `kept` those that are to be cached."""
        if prefix is not None:
            self._snapshots.move_to_end(prefix)
            request.origin = request.position, self._snapshots[prefix]
            self._readers[self._snapshots[prefix]] += 1
        request.state = self._take()
        for position in self._worth_saving(request.position, known, kept):
            if self.available:
                request.snapshots[position] = self._take()

    def settle(self, request: Request) -> None:
        """Lets go of the snapshot that a request started from, once it has moved on."""
        if request.origin and request.position > request.origin[0]:
            self._stop_reading(request)

    def commit(self, request: Request, position: int, prefix: Prefix) -> None:
        """Caches the request's snapshot at this position, if it has one."""
        state = request.snapshots.pop(position, None)
        if state is not None and self._snapshots.setdefault(prefix, state) != state:
            self.free.append(state)

    def release(self, request: Request) -> None:
        self._stop_reading(request)
        self.free += (*request.snapshots.values(), request.state)
        request.snapshots.clear()

    def forget(self) -> None:
        """Drops all snapshots. No request may be running."""
        self.free += self._snapshots.values()
        self._snapshots.clear()

    def _worth_saving(self, start: int, known: int, kept: int) -> list[int]:
        """Lists positions, the most useful first: the prompt's end, a junction, and milestones.

        At a junction this prompt parts from an earlier one, as after a common system message.
        """
        page = self._page_tokens
        if (end := (kept - LAST_TOKENS) // page * page) <= start:
            return []
        milestones = reversed(range(start // PERIOD * PERIOD + PERIOD, end, PERIOD))
        others = [at for at in (known, *milestones) if start + LEAST_GAIN <= at < end]
        return [end, *list(dict.fromkeys(others))[: self.size // 4]]

    def _take(self) -> int:
        if self.free:
            return self.free.pop()
        oldest = next(p for p, state in self._snapshots.items() if state not in self._readers)
        return self._snapshots.pop(oldest)

    def _stop_reading(self, request: Request) -> None:
        if request.origin:
            self._readers -= Counter([request.origin[1]])
            request.origin = None
