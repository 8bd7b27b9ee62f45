"""Drives the executor from a thread of its own, and plans the batch between its runs.

Callers only submit, read events and set `cancelled`, so Ctrl-C never lands in the bookkeeping.
"""

import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Protocol

import torch

from ..program import Program
from ..weights.binding import Bound
from .pages import Capacity, PagePool
from .policy import Policy
from .request import Request
from .updates import Update


class Executor(Protocol):
    name: str
    device: torch.device
    program: Program
    capacity: Capacity
    page_tokens: int

    def run(self, requests: list[Request], interrupted: Callable[[], bool]) -> None:
        """Takes one step or more, and returns soon after `interrupted` turns true."""

    def update(self, weights: Bound) -> None:
        """Replaces some of the program's tensors, already checked. Nothing may be running."""


class Worker:
    def __init__(self, executor: Executor, prefix_cache: bool = True) -> None:
        self.executor: Executor | None = executor
        self.pool = PagePool(executor.capacity.pages(executor.page_tokens), executor.page_tokens)
        self.policy = Policy(self.pool, prefix_cache)
        self.fault: str | None = None  # why the executor's last run failed, if it did
        self._be_without_thread()
        _workers.add(self)

    def _be_without_thread(self) -> None:
        self._lock = threading.Lock()
        # It stays from the first request until the close, since a new one costs a millisecond.
        self._thread: threading.Thread | None = None
        self._bell: SimpleQueue[None] = SimpleQueue()  # which even a finaliser may ring
        self._idle = threading.Event()  # since Ctrl-C during a join makes later ones return early
        self._idle.set()

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            if self.executor is None:
                raise closed_error()
            self.policy.waiting.extend(requests)
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="rooftop", daemon=True)
                thread.start()
                self._thread = thread
            if self._idle.is_set():
                self._bell.put(None)
                self._idle.clear()

    def close(self) -> None:
        """Fails the open requests and lets go of the executor, once nothing runs."""
        self.executor, thread = None, self._thread
        self._bell.put(None)
        if thread is not None and thread is not threading.current_thread():  # as in a finaliser
            self.join()
            thread.join()

    def join(self) -> None:
        self._idle.wait()

    def _work(self) -> None:
        while (has_work := self._reschedule()) or self._thread is threading.current_thread():
            if not has_work:
                self._bell.get()
                continue
            try:
                self._run()
                self.fault = None
            except BaseException as error:  # every caller must hear of it
                self.fault = f"{type(error).__name__}: {error}"
                # As text, because the frames would keep the weights alive for as long as the error.
                error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
                for request in self.policy.running:
                    request.position = 0  # its newest pages are not to be trusted, nor cached
                    request.fail(error.with_traceback(None))

    @torch.inference_mode()
    def _run(self) -> None:
        if (executor := self.executor) is None:
            return
        if isinstance(update := self.policy.running[0], Update):
            self.pool.forget()
            try:
                executor.update(update.weights)
                if executor.device.type != "cpu":
                    torch.accelerator.synchronize(executor.device)
            except BaseException as error:
                self.executor = None
                error.add_note("The engine has closed, since only some of its weights are new.")
                raise
            update.reach(update.max_length)
        else:
            executor.run(self.policy.running, self._should_reschedule)

    def _forget_parent(self) -> None:
        """A forked child has the requests, but not the thread that would finish them."""
        self._be_without_thread()
        self.policy.fail(RuntimeError("this request stayed in the parent when the process forked"))

    def _reschedule(self) -> bool:
        with self._lock:
            if self._thread is not threading.current_thread():
                return False  # Ctrl-C came between this thread's start and its appointment
            if self.executor is None:
                self.policy.fail(closed_error())
            try:
                self.policy.plan()
            except BaseException as error:  # the pages can no longer be trusted
                self.executor, self.fault = None, f"{type(error).__name__}: {error}"
                self.policy.fail(RuntimeError(f"the engine has closed after {self.fault}"))
                self.policy.running.clear()
            if not self.policy.running:
                if self.executor is None:
                    self._thread = None
                self._idle.set()
            return bool(self.policy.running)

    def _should_reschedule(self) -> bool:
        return self.executor is None or self.policy.is_stale()


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _after_fork() -> None:
    for worker in _workers:
        worker._forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def closed_error() -> RuntimeError:
    return RuntimeError("the engine is closed")
