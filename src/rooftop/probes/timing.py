"""`time`: how long a callable's GPU work takes, what bounds it, and whether to believe it."""

import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, overload

from ..runtime.card import Card
from ..runtime.checks import integer, one_of
from . import limits
from .harness import Samples, Work, captured, harness_of
from .measurement import TimingWarning, median_and_spread
from .roof import PRECISIONS
from .setup import current_card
from .suite import measure

Key = TypeVar("Key")

ESCAPE_SECONDS = 12e-6  # unexplained time below this is the noise of joining streams
SLOW_HOST_SECONDS = 100e-6


@dataclass(frozen=True, kw_only=True)
class Timing:
    median: float  # seconds
    spread: float  # the samples' interquartile range over their median
    samples: tuple[float, ...]
    host: float  # seconds that the call takes to return
    bound: Literal["memory", "compute"] | None  # which floor is higher, given the counts
    share_of_roof: float | None  # that floor over the median
    warnings: tuple[str, ...]


@overload
def time(
    fn: Work,
    *,
    bytes: float | None = None,
    flops: float | None = None,
    cold: bool = True,
    graph: bool = False,
    precision: str = "bf16",
    wall: bool = False,
    samples: int | None = None,
) -> Timing: ...
@overload
def time(fn: Mapping[Key, Work], **options: Any) -> dict[Key, Timing]: ...
@overload
def time(fn: Sequence[Work], **options: Any) -> list[Timing]: ...


def time(  # type: ignore[misc]
    fn: Work | Mapping[Key, Work] | Sequence[Work],
    *,
    bytes: float | None = None,
    flops: float | None = None,
    cold: bool = True,
    graph: bool = False,
    precision: str = "bf16",
    wall: bool = False,
    samples: int | None = None,
) -> Timing | dict[Key, Timing] | list[Timing]:
    """Times a callable that launches GPU work, or a dict or list of them in turns.

    bytes, flops: what one call must move through memory and compute, for its share of the roof.
    cold: empty the L2 before each call.
    graph: capture the call once, and time the replay.
    precision: the roof for `flops`: bf16, fp16, fp8, int8, tf32, fp32 or fp64.
    wall: use the host's clock and wait for the whole card, for calls that synchronise.
    samples: how many; by default 7 to 50, for about 50 ms.
    """
    works = list(
        fn.values() if isinstance(fn, Mapping) else fn if isinstance(fn, Sequence) else [fn]
    )
    if not works or not all(map(callable, works)):
        raise TypeError(f"fn must be a callable, or a dict or list of them, not {fn!r:.60}")
    for name, count in (("bytes", bytes), ("flops", flops)):
        if count is not None and not (isinstance(count, numbers.Real) and 0 <= count < math.inf):
            raise ValueError(f"{name} must be a finite number of at least 0, not {count!r:.40}")
    one_of("precision", precision, PRECISIONS)
    samples = None if samples is None else integer("samples", samples, 1)

    card = current_card()
    floors = _floors(bytes, flops, precision)
    harness = harness_of(card)
    if graph:
        works = [captured(work) for work in works]
    results = (harness.sample_wall if wall else harness.sample)(works, cold, samples)
    wholes = [] if wall else harness.time_all_streams(works, results, cold)
    timings = []
    for number, taken in enumerate(results):
        doubts = [] if wall else _review(taken, wholes[number], harness.empty_seconds)
        median, spread = median_and_spread(taken.seconds)
        doubts += _impossibilities(card, median, bytes, flops, precision)
        for doubt in doubts:
            warnings.warn(doubt, TimingWarning, stacklevel=2)
        bound = max(floors, key=floors.__getitem__, default=None)
        timings.append(
            Timing(
                median=median,
                spread=spread,
                samples=tuple(taken.seconds),
                host=taken.host,
                bound=bound,
                share_of_roof=floors[bound] / median if bound and median else None,
                warnings=tuple(doubts),
            )
        )
    if isinstance(fn, Mapping):
        return dict(zip(fn, timings, strict=True))
    return timings if isinstance(fn, Sequence) else timings[0]


def _floors(
    size: float | None, flops: float | None, precision: str
) -> dict[Literal["memory", "compute"], float]:
    floors: dict[Literal["memory", "compute"], float] = {}
    if size:
        floors["memory"] = size / (measure(["memory"]).read_bandwidth or math.nan)
    if flops:
        rate = measure(["cores" if precision == "fp32" else "tensor"]).flops(precision)
        if rate is None:
            raise ValueError(f"precision={precision!r} is not supported by this card")
        floors["compute"] = flops / rate
    return floors


def _review(taken: Samples, whole: float, empty: float) -> list[str]:
    """Replaces the samples by `whole`, the time on all streams, where they missed the work."""
    median, _ = median_and_spread(taken.seconds)
    if taken.starved:
        return [
            "the callable waits for the GPU, or queues more than a stream holds, so this is "
            "partly the host's time. Pass wall=True if that is what you want."
        ]
    if whole - median > max(ESCAPE_SECONDS, 0.5 * median):
        taken.seconds = [whole]
        return [
            f"the card was busy for {whole * 1e6:.0f} us, but the current stream for only "
            f"{median * 1e6:.0f} us: work escapes to a side stream. Reporting the card's time."
        ]
    if median < empty / 2:
        return ["the callable launches no GPU work: it runs on the host, or its result is cached."]
    if taken.host > max(SLOW_HOST_SECONDS, 2 * median):
        return [
            f"the call takes {taken.host * 1e6:.0f} us on the host and {median * 1e6:.0f} us on "
            "the GPU, so a loop of it would run at the host's pace. Try graph=True."
        ]
    return []


def _impossibilities(
    card: Card, seconds: float, size: float | None, flops: float | None, precision: str
) -> list[str]:
    """An L2's worth of bytes may stay out of memory even when cold, since writes wait there."""
    checks = (
        ("bytes", size and size - card.l2_bytes, card.memory_bandwidth),
        ("bytes", size, limits.shared_bandwidth(card)),
        ("flops", flops, limits.operation_rate(card, precision)),
    )
    broken = {name for name, count, limit in checks if count and limit and count > limit * seconds}
    return [
        f"impossible: this card cannot get through that many {name} in {seconds * 1e6:.1f} us. "
        "The count is wrong, or the work was not done."
        for name in sorted(broken)
    ]
