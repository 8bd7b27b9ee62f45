"""Admits requests, first come first served, and drives the executor from a thread of its own.

Callers only submit, read events and set `cancelled`, so Ctrl-C never lands in the bookkeeping.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from .options import ROWS
from .pages import Capacity, PagePool
from .program import Program
from .request import Request


class Executor(Protocol):
    name: str
    device: torch.device
    program: Program
    capacity: Capacity
    page_tokens: int

    def run(self, requests: list[Request], interrupted: Callable[[], bool]) -> None:
        """Takes one step or more, and returns soon after `interrupted` turns true."""


class Scheduler:
    def __init__(self, executor: Executor) -> None:
        self.executor: Executor | None = executor
        self.pool = PagePool(executor.capacity.pages(executor.page_tokens), executor.page_tokens)
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._lock = threading.Lock()
        self._worker: threading.Thread | None = None  # exists only while there is work

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            if self.executor is None:
                raise closed_error()
            self._waiting.extend(requests)
            if self._worker is None or not self._worker.is_alive():
                self._worker = threading.Thread(
                    target=self._work, args=(self.executor,), name="rooftop", daemon=True
                )
                self._worker.start()

    def close(self) -> None:
        """Fails the open requests and lets go of the executor, once nothing runs."""
        self.executor = None
        if self._worker is not threading.current_thread():  # a finaliser may run anywhere
            self.join()

    def join(self) -> None:
        with self._lock:
            worker = self._worker
        if worker is not None and worker.is_alive():
            worker.join()

    @torch.inference_mode()
    def _work(self, executor: Executor) -> None:
        while self._reschedule():
            try:
                executor.run(self._running, self._should_reschedule)
            except BaseException as error:  # every caller must hear of it
                for request in self._running:
                    request.fail(error)

    def _reschedule(self) -> bool:
        with self._lock:
            if self.executor is None:
                for request in (*self._running, *self._waiting):
                    request.fail(closed_error())
            for request in [r for r in self._running if _is_over(r)]:
                self._running.remove(request)
                self.pool.give_back(request.pages)
            while self._can_admit():
                request = self._waiting.popleft()
                if not _is_over(request):
                    # All pages at once: a running request can then never run out.
                    request.pages = self.pool.take(request.limit)
                    self._running.append(request)
            if not self._running:
                self._worker = None
            return bool(self._running)

    def _can_admit(self) -> bool:
        if not self._waiting:
            return False
        first = self._waiting[0]
        return _is_over(first) or (len(self._running) < ROWS and self.pool.fits(first.limit))

    def _should_reschedule(self) -> bool:
        if self.executor is None or self._can_admit():
            return True
        return any(bool(self._waiting) if r.finished else r.cancelled for r in self._running)


def _is_over(request: Request) -> bool:
    return request.finished or request.cancelled


def closed_error() -> RuntimeError:
    return RuntimeError("the engine is closed")
