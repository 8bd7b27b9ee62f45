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
        self._retry_at = 0.0  # zero unless the last attempt failed

    @property
    def is_due(self) -> bool:
        return self.is_wanted and time.monotonic() >= self._retry_at

    def reach(self, needed: Room) -> bool:
        """Enlarges only what is too small, and says whether the room now holds what is needed."""
        if self.room.holds(needed):
            return True
        if not self._most.holds(needed):
            return False
        if time.monotonic() >= self._retry_at:
            for room in dict.fromkeys(self._enlarged(needed, each) for each in SURPLUSES):
                if self._grow(room):
                    self.room, self._retry_at = room, 0.0
                    return True
            if not self._retry_at:
                logger.warning(
                    "The KV pool has no memory to grow into, so sequences wait or are recomputed. "
                    "Free some, or set kv_tokens to take it when the engine loads."
                )
            self._retry_at = time.monotonic() + RETRY_SECONDS
        self.is_wanted = True
        return False

    def _enlarged(self, needed: Room, surplus: float) -> Room:
        context = self.room.context
        while context < needed.context:
            context *= 2
        pages = (
            now if need <= now else min(max(need, now + int(now * surplus)), most)
            for need, now, most in zip(needed.pages, self.room.pages, self._most.pages, strict=True)
        )
        return Room(min(context, self._most.context), tuple(pages))
