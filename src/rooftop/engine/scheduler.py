"""Admits requests, first come first served, and drives the executor from a thread of its own.

Callers only submit, read events and set `cancelled`, so Ctrl-C never lands in the bookkeeping.
"""

import os
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from .checkpoint import Weights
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

    def update(self, weights: Weights) -> None:
        """Replaces some of the program's tensors, already checked. Nothing may be running."""


class Scheduler:
    def __init__(self, executor: Executor) -> None:
        self.executor: Executor | None = executor
        self.pool = PagePool(executor.capacity.pages(executor.page_tokens), executor.page_tokens)
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._lock = threading.Lock()
        self._worker: threading.Thread | None = None  # exists only while there is work
        self._idle = threading.Event()  # since Ctrl-C during a join makes later ones return early
        self._idle.set()
        _schedulers.add(self)

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            if self.executor is None:
                raise closed_error()
            self._waiting.extend(requests)
            if self._worker is None:
                worker = threading.Thread(target=self._work, name="rooftop", daemon=True)
                worker.start()
                self._worker = worker
                self._idle.clear()

    def close(self) -> None:
        """Fails the open requests and lets go of the executor, once nothing runs."""
        self.executor = None
        if self._worker is not threading.current_thread():  # a finaliser may run anywhere
            self.join()

    def join(self) -> None:
        self._idle.wait()

    def _work(self) -> None:
        while self._reschedule():
            try:
                self._run()
            except BaseException as error:  # every caller must hear of it
                # As text, because the frames would keep the weights alive for as long as the error.
                error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
                for request in self._running:
                    request.fail(error.with_traceback(None))

    @torch.inference_mode()
    def _run(self) -> None:
        if (executor := self.executor) is not None:
            executor.run(self._running, self._should_reschedule)

    def _forget_parent(self) -> None:
        """A forked child has the requests, but not the thread that would finish them."""
        self._lock, self._worker, self._idle = threading.Lock(), None, threading.Event()
        self._idle.set()
        for request in (*self._running, *self._waiting):
            request.fail(
                RuntimeError("this request stayed with the parent when the process forked")
            )

    def _reschedule(self) -> bool:
        with self._lock:
            if self._worker is not threading.current_thread():
                return False  # Ctrl-C came between this thread's start and its appointment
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
                self._idle.set()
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


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def _after_fork() -> None:
    for scheduler in _schedulers:
        scheduler._forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _is_over(request: Request) -> bool:
    return request.finished or request.cancelled


def closed_error() -> RuntimeError:
    return RuntimeError("the engine is closed")
