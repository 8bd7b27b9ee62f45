"""Drives the executor from a thread of its own, and has the policy plan between its runs.

Callers only submit, read events and cancel, so Ctrl-C never lands in the bookkeeping.
"""

import contextlib
import os
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from queue import Empty, SimpleQueue

import torch

from ..capacity import Room
from ..executor import Executor, Promises, Stop, Work
from .growth import RETRY_SECONDS
from .policy import MustLand, Policy
from .request import Command, Ticket


class Worker:
    def __init__(self, executor: Executor, prefix_cache: bool = True) -> None:
        self.executor: Executor | None = executor
        self.policy = Policy(
            executor.program, executor.capacity, executor.page_tokens, prefix_cache, self._grow
        )
        self.cache = self.policy.cache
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
        self._feeders: set[int] = set()

    def submit(self, tickets: Iterable[Ticket]) -> None:
        if threading.get_ident() in self._feeders:
            raise RuntimeError(
                "the iterator of an update cannot use the engine, which waits for it"
            )
        with self._lock:
            self.check_open()
            self.policy.drop_cancelled()
            self.policy.enqueue(tickets)
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="rooftop", daemon=True)
                thread.start()
                self._thread = thread
            if self._idle.is_set():
                self._bell.put(None)
                self._idle.clear()

    def check_open(self) -> None:
        if self.executor is None:
            raise closed_error()

    @contextlib.contextmanager
    def fed_by_this_thread(self) -> Iterator[None]:
        """A command waits for this thread meanwhile, so a ticket of its own would never start."""
        self._feeders.add(threading.get_ident())
        try:
            yield
        finally:
            self._feeders.discard(threading.get_ident())

    def close(self) -> None:
        """Fails the open requests and lets go of the executor, once nothing runs."""
        self.executor, thread = None, self._thread
        self._bell.put(None)
        if command := self.policy.command:  # it may be waiting for this very thread
            command.cancel()
        if thread is not None and thread is not threading.current_thread():  # as in a finaliser
            self.join()
            thread.join()

    def join(self) -> None:
        self._idle.wait()

    def _work(self) -> None:
        while (has_work := self._reschedule()) or self._thread is threading.current_thread():
            if not has_work:
                with contextlib.suppress(Empty):  # whoever still waits does so for memory
                    self._bell.get(timeout=RETRY_SECONDS if self.policy.waiting else None)
                continue
            try:
                self._run()
                self.fault = None
            except BaseException as error:  # every caller must hear of it
                self.fault = f"{type(error).__name__}: {error}"
                self.policy.fail_running(_without_frames(error))

    @torch.inference_mode()
    def _grow(self, room: Room) -> bool:
        return (executor := self.executor) is not None and executor.grow(room)

    @torch.inference_mode()
    def _run(self) -> None:
        if (executor := self.executor) is None:
            return
        if self.policy.command:
            self._obey(self.policy.command, executor)
            return
        if not (work := self.policy.work(executor.chunk)):
            raise RuntimeError("the executor promised tokens that never came")
        with contextlib.closing(executor.run(work, self._should_stop, self._plan_ahead)) as run:
            for progress in run:
                self.policy.advance(progress)

    def _obey(self, command: Command, executor: Executor) -> None:
        try:
            command.action(executor)
        except Exception as error:  # the command's own, which says nothing of the next step
            command.finish(_without_frames(error))
        command.finish()

    def _forget_parent(self) -> None:
        """A forked child has the requests, but not the thread that would finish them."""
        self._be_without_thread()
        self.policy.fail(RuntimeError("this request stayed in the parent when the process forked"))

    def _reschedule(self) -> bool:
        with self._lock:
            if self._thread is not threading.current_thread():
                return False  # Ctrl-C came between this thread's start and its appointment
            policy = self.policy
            if self.executor is None:
                policy.fail(closed_error())
            try:
                policy.plan()
            except BaseException as error:  # the pages can no longer be trusted
                self.executor, self.fault = None, f"{type(error).__name__}: {error}"
                policy.fail(RuntimeError(f"the engine has closed after {self.fault}"))
                policy.running, policy.command = [], None
            if policy.running or policy.command:
                return True
            if self.executor is None:
                self._thread = None
            self._idle.set()
            return False

    def _plan_ahead(self, promises: Promises) -> list[Work]:
        """Without work the executor lands what is in flight, and then the plan is made again."""
        with self._lock:
            if (executor := self.executor) is None:
                return []
            try:
                self.policy.count_on(promises)
                self.policy.plan(is_ahead=True)
            except MustLand:
                return []
            except BaseException as error:
                self.executor = None
                error.add_note("The engine has closed, since its pages can no longer be trusted.")
                raise
        self.fault = None
        return self.policy.work(executor.chunk)

    def _should_stop(self) -> Stop:
        if not self.policy.cancellations.empty():
            with self._lock:
                self.policy.drop_cancelled()
        if self.executor is None or all(request.cancelled for request in self.policy.running):
            return Stop.NOW
        return Stop.SOON if self.policy.is_stale() else Stop.NO


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _after_fork() -> None:
    for worker in _workers:
        worker._forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _without_frames(error: BaseException) -> BaseException:
    """Keeps them as text, because they would keep the weights alive for as long as the error."""
    error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    return error.with_traceback(None)


def closed_error() -> RuntimeError:
    return RuntimeError("the engine is closed")
