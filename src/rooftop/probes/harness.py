"""Takes samples of how long GPU work lasts. `timing.py` and every probe are built on it.

An event on a starved stream times the host, so a small kernel holds the stream until a whole
sample is queued. What the two events themselves cost is measured, and taken off.
"""

import contextlib
import functools
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter

import torch

from ..runtime import driver
from ..runtime.card import Card
from .setup import noise, source, words

Work = Callable[[], object]

SOURCE = source("harness")
BUDGET_SECONDS = 0.05  # of samples for each callable, within the counts below
FEWEST_SAMPLES, MOST_SAMPLES = 7, 50
FLUSH_BLOCK_BYTES = 256 * 4 * 16
CONTEXT_EVENTS = (12, 5)  # the first driver with events that span all streams
FENCED_SAMPLES = 3
SYNCHRONISE_JITTER = 100e-6  # seconds, as on a virtual machine

_one_at_a_time = threading.RLock()


@dataclass
class Samples:
    host: float  # seconds that one call takes to return
    tail: float  # from then until the whole card is idle
    seconds: list[float] = field(default_factory=list)
    starved: bool = False  # the call outlasted the hold, so the host's time is in the samples


class Harness:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._hold, self._flush = card.kernel(SOURCE, "hold"), card.kernel(SOURCE, "flush")
        self.empty: Work = functools.partial(card.kernel(SOURCE, "empty").launch, 1, 32)
        self._flags = card.host_memory(8).view(torch.int32)  # released, expired
        self._ticket = 0
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

        def twice() -> None:
            self.empty()
            self.empty()

        self._idle = self._rehearse(self.empty)
        self._overhead = 0.0
        one, two = (statistics.median(s.seconds) for s in self.sample([self.empty, twice], False))
        self._overhead = 2 * one - two
        self.empty_seconds = two - one

    def sample(self, works: Sequence[Work], cold: bool, count: int | None = None) -> list[Samples]:
        """The callables take turns, so that drift meets all alike."""
        with _one_at_a_time:
            results = [self._rehearse(work) for work in works]
            self._take_turns(works, results, cold, count or _count_for(results))
            return results

    def sample_wall(self, works: Sequence[Work], cold: bool, count: int | None) -> list[Samples]:
        """Times the callables by the host's clock, from an idle card to an idle card."""
        results = [Samples(*_host_and_tail(work)) for work in works]
        evict = self.evictor() if cold else None
        for _ in range(count or _count_for(results)):
            for work, result in zip(works, results, strict=True):
                if evict:
                    evict()
                result.host, result.tail = _host_and_tail(work)
                result.seconds.append(result.host + result.tail)
        return results

    def time_all_streams(
        self, works: Sequence[Work], results: Sequence[Samples], cold: bool
    ) -> list[float]:
        """Returns the least time of each sampled work, with what it sends to other streams.

        The card's clock gives it, since the host's misses work that ends before the call returns.
        """
        if self._card.cuda_version < CONTEXT_EVENTS:
            return [result.tail - self._idle.tail - SYNCHRONISE_JITTER for result in results]
        is_slow = max(result.host + result.tail for result in results) > BUDGET_SECONDS
        fenced = [functools.partial(self._fenced, work) for work in (self.empty, *works)]
        control, *own = copies = [replace(r, seconds=[]) for r in (self._idle, *results)]
        with _one_at_a_time:
            self._take_turns(fenced, copies, cold, 1 if is_slow else FENCED_SAMPLES)
        fences = statistics.median(control.seconds) - self.empty_seconds
        return [min(result.seconds) - fences for result in own]

    def evictor(self) -> Work:
        """Returns work that replaces all of the L2's contents."""
        blocks = 3 * self._card.l2_bytes // FLUSH_BLOCK_BYTES
        data = noise(self._card, blocks * FLUSH_BLOCK_BYTES)
        return functools.partial(self._flush.launch, blocks, 256, data, words(self._card))

    def _fenced(self, work: Work) -> None:
        """Makes all streams wait for the current one, and after the work the reverse."""
        context = driver.primary_context(self._card.device.index)
        before, after = torch.cuda.Event(), torch.cuda.Event()
        before.record()
        after.record()  # PyTorch makes an event on its first use
        driver.call("cuCtxWaitEvent", context, before.cuda_event)
        work()
        driver.call("cuCtxRecordEvent", context, after.cuda_event)
        after.wait()

    def _rehearse(self, work: Work) -> Samples:
        _host_and_tail(work)  # compilation and first allocations stay out of every figure
        runs = [_host_and_tail(work)]
        if sum(runs[0]) < BUDGET_SECONDS / 5:
            runs += [_host_and_tail(work) for _ in range(4)]
        return Samples(*map(statistics.median, zip(*runs, strict=True)))

    def _take_turns(
        self, works: Sequence[Work], results: Sequence[Samples], cold: bool, count: int
    ) -> None:
        evict = self.evictor() if cold else None
        for _ in range(count):
            for work, result in zip(works, results, strict=True):
                result.seconds.append(self._time(work, result, evict))

    def _time(self, work: Work, result: Samples, evict: Work | None) -> float:
        start, end = self._events
        for _ in range(2):  # one expiry may be a hiccup of the host
            self._flags[1] = 0
            with contextlib.nullcontext() if result.starved else self._held(2 * result.host + 0.01):
                if evict:
                    evict()
                start.record()
                work()
                end.record()
            torch.cuda.synchronize()
            if not self._flags[1]:
                break
        else:
            result.starved = True
        return max(float(start.elapsed_time(end)) / 1e3 - self._overhead, 0.0)

    @contextlib.contextmanager
    def _held(self, timeout: float) -> Iterator[None]:
        self._ticket += 1
        self._hold.launch(1, 1, self._flags, self._ticket, int(timeout * 1e9), self._flags[1:])
        try:
            yield
        finally:
            self._flags[0] = self._ticket


@functools.cache
def harness_of(card: Card) -> Harness:
    return Harness(card)


def rates(card: Card, amount: float, work: Work, cold: bool = False) -> list[float]:
    (samples,) = harness_of(card).sample([work], cold)
    return [amount / max(seconds, 1e-9) for seconds in samples.seconds]


def captured(work: Work) -> Work:
    """Returns `work` as the replay of a CUDA graph."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        work()
    return graph.replay


def _host_and_tail(work: Work) -> tuple[float, float]:
    torch.cuda.synchronize()
    start = perf_counter()
    work()
    returned = perf_counter()
    torch.cuda.synchronize()
    return returned - start, perf_counter() - returned


def _count_for(results: list[Samples]) -> int:
    longest = max(result.host + result.tail for result in results)
    return min(max(int(BUDGET_SECONDS / longest), FEWEST_SAMPLES), MOST_SAMPLES)
