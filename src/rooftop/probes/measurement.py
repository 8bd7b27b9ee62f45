"""One probe's result."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

Parameters = Mapping[str, int | str]


class TimingWarning(UserWarning):
    """Warns of a figure that is impossible, or that is not what it seems."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    name: str
    parameters: Parameters = field(default_factory=dict)
    value: float | None  # the median, in `unit`; None where the card lacks the feature
    unit: str
    spread: float = 0.0  # the samples' interquartile range over their median
    limit: float | None = None  # the hardware's nominal one, where its attributes give it

    @property
    def share_of_limit(self) -> float | None:
        return self.value / self.limit if self.value is not None and self.limit else None


def median_and_spread(samples: Iterable[float]) -> tuple[float, float]:
    low, median, high = np.percentile(list(samples), [25, 50, 75]).tolist()
    return median, (high - low) / median if median else 0.0


def summarise(
    name: str,
    samples: Iterable[float],
    unit: str,
    parameters: Parameters,
    limit: float | None = None,
) -> Measurement:
    value, spread = median_and_spread(samples)
    if limit and value > 1.01 * limit:  # the clocks behind a limit are rounded
        problem = f"{name} measured {value:.4g} {unit}, above the hardware's limit of {limit:.4g}"
        warnings.warn(problem, TimingWarning, stacklevel=3)
    return Measurement(
        name=name, parameters=parameters, value=value, unit=unit, spread=spread, limit=limit
    )


def unsupported(name: str, unit: str, parameters: Parameters) -> Measurement:
    return Measurement(name=name, parameters=parameters, value=None, unit=unit)
