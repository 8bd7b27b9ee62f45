"""What the card has been given, how far it has come, and what the host has yet to hand over."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt

from ...runtime.card import Card, Mark
from ..executor import Progress, Promises, Samples, Work, no_token_error
from ..reference.sampling import NOT_FINITE
from .sampler.journal import Array, Journal

MOST_RUNS = 3  # two on the card, and one whose tokens wait until the card has been given more
POLL_SECONDS, PASS_POLL_SECONDS = 20e-6, 200e-6
# Handing over costs by the sequence, hardly by the token. So after it the host pauses this long
# for each sequence, except for first and last tokens.
PAUSE_SECONDS = 30e-6
# Another thread may hold the GIL for 5 ms. Passes are queued to last through such a delay, but
# only while there are delays, since a new request waits for them all.
LONGEST_DELAY_SECONDS = 0.012
MEMORY_SECONDS = 0.5  # in which the delays and the pace of passes are forgotten


class Run:
    """Each sequence of a run reads up to its end, and then samples at most its length."""

    def __init__(self, work: list[Work], ends: Array, lengths: Array, journal: Journal) -> None:
        self.work, self.steps = work, int(lengths.max())
        self._ends, self._lengths, self._journal = ends.tolist(), lengths, journal
        self._is_fresh = ends == np.array([len(each.setup.prompt) for each in work])
        self.sampled = np.zeros_like(lengths)
        self.queued = self.done = 0  # passes
        self.count_misses: Callable[[], Array] | None = None  # if some sequences have masks

    @property
    def has_landed(self) -> bool:
        return self.done == self.queued

    @property
    def live(self) -> int:
        """Counts the sequences that another pass would serve. An end shows one pass late."""
        return int(np.count_nonzero((self._lengths > self.queued) & self._keeps_up))

    @property
    def _keeps_up(self) -> npt.NDArray[np.bool_]:
        """Each pass has given these a token, or has missed their masks."""
        steps = self.sampled + self.count_misses() if self.count_misses else self.sampled
        return steps >= self.done

    def news(self, only_urgent: bool = False) -> Array:
        """Lists the lines with tokens to hand over."""
        sampled = self.sampled = self._journal.scan()
        is_new = sampled > (taken := self._journal.taken)
        if only_urgent:
            is_first = self._is_fresh & (taken == 0)
            is_last = (sampled == self._lengths) & (self.steps > 1)
            is_new &= is_first | is_last | ~self._keeps_up
        return is_new.nonzero()[0]

    def deliver(self, lines: Array) -> Iterator[Progress]:
        for line, count, samples in self._journal.take(lines):
            work, position = self.work[line], self._ends[line] + count - 1
            if samples.tokens[-1] == NOT_FINITE:
                sound = Samples(samples.tokens[:-1], samples.logprobs[:-1], samples.rankings[:-1])
                yield Progress(work, position, sound, (), no_token_error(work.setup))
            else:
                yield Progress(work, position, samples)

    def conclude(self) -> Iterator[Progress]:
        """Hands over all that is left, once the card has done all of the run."""
        yield from self.deliver(self.news())
        if self.queued:
            for line in (self._lengths == 0).nonzero()[0].tolist():
                yield Progress(self.work[line], self._ends[line])
        if self.queued and self.count_misses:
            for line in ((self.sampled == 0) & (self.count_misses() > 0)).nonzero()[0].tolist():
                yield Progress(self.work[line], self._ends[line] - 1)

    def promises(self) -> Promises:
        further = np.maximum(np.minimum(self._lengths, self.queued) - 1, 0)
        return zip((each.slot for each in self.work), (further + self._ends).tolist(), strict=True)


class Flight:
    """Follows runs, the oldest first, until their tokens have all been handed over."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self.runs: deque[Run] = deque()
        self._marks: deque[tuple[Mark, Run]] = deque()  # one behind each pass
        self._pause_end = self._last_look = 0.0
        self._delay = self._passes = self._seconds = 0.0  # of late

    def note_pass(self) -> None:
        """Follows a pass that has just been queued for the latest run."""
        self.runs[-1].queued += 1
        if not self._marks:
            self._last_look = time.monotonic()
        self._marks.append((self._card.mark(), self.runs[-1]))

    def deliver(self, only_urgent: bool = False) -> Iterator[Progress]:
        """Hands over the tokens that are due."""
        runs = self.runs
        self._look()
        while len(runs) > 1 and runs[0].has_landed:
            if only_urgent and not runs[1].done:
                break
            yield from runs.popleft().conclude()
        now = time.monotonic()
        only_urgent |= now < self._pause_end
        if len(lines := runs[0].news(only_urgent)):
            if not only_urgent:
                self._pause_end = now + PAUSE_SECONDS * len(lines)
            yield from runs[0].deliver(lines)

    def wait_for_room(self) -> Iterator[Progress]:
        """Waits until the card would be better off with another pass."""
        return self._wait(lambda: len(self._marks) < self._depth())

    def wait_for_older_runs(self) -> Iterator[Progress]:
        """Waits until there are buffers for another run."""
        runs = self.runs
        return self._wait(lambda: len(runs) == 1 or (len(runs) < MOST_RUNS and runs[0].has_landed))

    def land(self) -> Iterator[Progress]:
        """Waits until the card has done all, and hands all over."""
        while self.runs and not self._card.is_idle():
            yield from self.deliver()
            time.sleep(POLL_SECONDS)
        for run in self.runs:
            yield from run.conclude()
        self.forget()

    def forget(self) -> None:
        self.runs.clear()
        self._marks.clear()

    def _wait(self, is_over: Callable[[], bool]) -> Iterator[Progress]:
        """Tokens wake readers who want the GIL, so most wait until the card has enough to do."""
        while not is_over():
            yield from self.deliver()
            while not (is_over() or self._look()):
                time.sleep(PASS_POLL_SECONDS)
            yield from self.deliver(only_urgent=True)

    def _look(self) -> int:
        """Counts the passes that have ended since the last look, and notes how late this one is."""
        if not self._marks:
            return 0
        ended, now = 0, time.monotonic()
        while self._marks and self._marks[0][0].is_passed():
            self._marks.popleft()[1].done += 1
            ended += 1
        gap, self._last_look = now - self._last_look, now
        kept = math.exp(-gap / MEMORY_SECONDS)
        self._delay = max(self._delay * kept, min(gap, LONGEST_DELAY_SECONDS))
        self._passes, self._seconds = self._passes * kept + ended, self._seconds * kept + gap
        return ended

    def _depth(self) -> int:
        """One pass runs and one waits, with as many more as a delay of the host would use up."""
        return 2 + int(self._delay and self._delay * self._passes / self._seconds)
