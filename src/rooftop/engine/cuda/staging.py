"""Host memory on its way to the card, which reads it only when it gets to the upload.

The host prepares a run while the card works on the one before. So whatever a run uploads is kept
in one of two buffers in turn, and the run before last must have ended.
"""

import itertools

import torch

from ...runtime.card import Card


class Staging:
    """`host` may be changed as soon as it has been given to `upload`, once for each run."""

    def __init__(self, card: Card, size: int) -> None:
        self._card, self.host = card, card.host_memory(size)
        self.device = torch.zeros_like(self.host, device=card.device)
        self._content = self.host.numpy().data
        self._buffers = itertools.cycle([card.host_memory(size).numpy() for _ in range(2)])

    def upload(self, size: int) -> None:
        buffer = next(self._buffers)
        buffer.data[:size] = self._content[:size]
        self._card.copy(self.device.data_ptr(), buffer.ctypes.data, size)

    def read_back(self, size: int) -> None:
        self._card.copy(self.host.data_ptr(), self.device.data_ptr(), size)
