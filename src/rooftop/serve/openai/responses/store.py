"""The conversations that `previous_response_id` can continue."""

import threading
from collections import OrderedDict

from ...errors import ApiError

STORE_BYTES = 128 << 20
ENTRY_BYTES = 300  # what an id and its place take


class Store:
    """Keeps each response's items, and all before them, as the inside of a JSON array.

    The least recently used go first.
    """

    def __init__(self) -> None:
        self._items = OrderedDict[str, bytes]()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, id: str) -> bytes:
        with self._lock:
            if id not in self._items:
                message = f"Previous response with id {id!r:.80} not found."
                code, field = "previous_response_not_found", "previous_response_id"
                raise ApiError(400, message, code=code, field=field)
            self._items.move_to_end(id)
            return self._items[id]

    def keep(self, id: str, items: bytes) -> None:
        with self._lock:
            self._items[id] = items
            self._bytes += len(items) + ENTRY_BYTES
            while self._bytes > STORE_BYTES:
                self._bytes -= len(self._items.popitem(last=False)[1]) + ENTRY_BYTES
