"""An emulated card that keeps a queue, as a real one does, and works it off late.

So it sees what the host has meanwhile done to the memory that a launch or a copy reads.
"""

import contextlib
import functools
import random
from collections import deque
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import EmulatedCard


class LaggingCard(EmulatedCard):
    """It does a little whenever the host asks how far it has come, and all when the host waits."""

    def __init__(self, seed=0):
        self.queue, self._chance = deque(), random.Random(seed)
        self.made = []  # on a GPU, PyTorch reuses freed memory only behind what is queued

    @contextlib.contextmanager
    def current(self):
        with Stream(self):
            yield

    def kernel(self, source, name):
        kernel = EmulatedCard.kernel(source, name)

        def launch(blocks, threads, arguments, **how):
            given = blocks, threads, bytes(arguments)
            self.queue.append(functools.partial(kernel.launch, *given, **how))

        return SimpleNamespace(launch=launch, resident_blocks=kernel.resident_blocks)

    def mark(self):
        passed = []
        self.queue.append(lambda: passed.append(True))
        return SimpleNamespace(is_passed=lambda: self._work_a_little() or bool(passed))

    def is_idle(self):
        self._work_a_little()
        return not self.queue

    def synchronize(self):
        while self.queue:
            self.queue.popleft()()

    def copy(self, *given):
        self.queue.append(functools.partial(super().copy, *given))

    def _work_a_little(self):
        for _ in range(min(len(self.queue), self._chance.choice([0, 1, 3, 10, 40]))):
            self.queue.popleft()()


class Stream(TorchDispatchMode):
    """Puts PyTorch's operations behind a card's queue."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        only_allocates = operation is torch.ops.aten.empty.memory_format
        if not (only_allocates or operation.is_view):
            self._card.synchronize()
        result = operation(*args, **kwargs or {})
        if only_allocates:
            self._card.made.append(result)
        return result
