"""How the engines of one process take turns on a card.

A pass is hundreds of kernels, and between any two it can lose the card to another engine's
persistent kernel, for a whole slice of time. So that engine holds its next launch back.
"""

import time
from collections import defaultdict

import torch

from .decode.kernel import SLICE_SECONDS
from .flight import POLL_SECONDS

_in_passes: dict[torch.device, set["Turn"]] = defaultdict(set)


class Turn:
    def __init__(self, device: torch.device) -> None:
        self._all = _in_passes[device]

    def begin_passes(self) -> None:
        self._all.add(self)

    def end_passes(self) -> None:
        self._all.discard(self)

    @property
    def is_wanted(self) -> bool:
        """Another engine has passes on the card, and this one has none."""
        return bool(self._all) and self not in self._all

    def give_way(self) -> None:
        """Waits for the others' passes, for as long as they may have waited for a launch."""
        deadline = time.monotonic() + SLICE_SECONDS
        while self.is_wanted and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
