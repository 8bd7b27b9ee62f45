"""What an executor does between requests: it sleeps, wakes, and takes new weights.

These run in the worker's thread. Whichever fails, no request then runs on mixed weights.
"""

from collections.abc import Iterable

from ..executor import Executor
from ..weights.binding import Parts
from .policy import Policy

DISCARDED = "the weights were discarded"
BROKEN_OFF = "an update of the weights failed part of the way"


def sleep(policy: Policy, executor: Executor, discards: bool) -> None:
    readiness = policy.readiness
    if readiness.is_asleep and not discards:
        return
    executor.sleep(keeps_weights=not discards)
    policy.start_afresh()
    readiness.is_asleep = True
    if discards:
        readiness.lacking, readiness.cause = executor.program.needed_names(), DISCARDED


def wake(policy: Policy, executor: Executor) -> None:
    if policy.readiness.is_asleep:
        executor.wake()
        policy.readiness.is_asleep = False


def update(policy: Policy, executor: Executor, groups: Iterable[Parts]) -> None:
    """A tensor that has been written counts as lacking until the last group has come."""
    readiness, written, everything = policy.readiness, set[str](), executor.program.needed_names()
    was_asleep, cause = readiness.is_asleep, readiness.cause
    wake(policy, executor)
    policy.cache.forget()
    try:
        for parts in groups:
            before = readiness.lacking
            readiness.lacking, readiness.cause = everything, BROKEN_OFF
            executor.update(parts)
            written.update(parts)
            readiness.lacking = before | (written & everything)
        readiness.lacking, readiness.cause = readiness.lacking - written, cause
        readiness.version += 1
    finally:
        if was_asleep:
            sleep(policy, executor, discards=False)
