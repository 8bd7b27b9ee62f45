"""By how much the pool grows, and when it tries again after finding no memory."""

import logging
import time
from collections.abc import Callable

from ..capacity import Room

SURPLUSES = (1 / 2, 1 / 8, 1 / 32)  # since each growth copies the pool
RETRY_SECONDS = 0.5

logger = logging.getLogger("rooftop")


class Growth:
    def __init__(self, room: Room, most: Room, grow: Callable[[Room], bool]) -> None:
        self.room, self._most, self._grow = room, most, grow
        self.is_wanted = False  # somebody waits for memory
        self._refused: list[Room] = []  # which are not tried again before the time below
        self._retry_at, self._has_warned = 0.0, False

    @property
    def is_due(self) -> bool:
        return self.is_wanted and time.monotonic() >= self._retry_at

    def reach(self, needed: Room) -> bool:
        """Enlarges only what is too small, and says whether the room now holds what is needed."""
        if self.room.holds(needed):
            return True
        if not self._most.holds(needed):
            return False
        if (now := time.monotonic()) >= self._retry_at:
            self._refused.clear()
        if not any(map(needed.holds, self._refused)):  # a smaller need may still be met
            for room in dict.fromkeys(self._enlarged(needed, each) for each in SURPLUSES):
                if self._grow(room):
                    self.room, self._has_warned = room, self._has_warned and bool(self._refused)
                    return True
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "The KV pool has no memory to grow into, so sequences wait or are recomputed. "
                    "Free some, or set kv_tokens to take it when the engine loads."
                )
            if not self._refused:
                self._retry_at = now + RETRY_SECONDS
            self._refused.append(needed)
        self.is_wanted = True
        return False

    def _enlarged(self, needed: Room, surplus: float) -> Room:
        context = self.room.context
        while context < needed.context:
            context *= 2

        def enough(need: int, now: int, most: int) -> int:
            return now if need <= now else min(max(need, now + int(now * surplus)), most)

        pages = map(enough, needed.pages, self.room.pages, self._most.pages)
        states = enough(needed.states, self.room.states, self._most.states)
        return Room(min(context, self._most.context), tuple(pages), states)
