"""What every benchmark reports."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Case:
    """Times are median seconds. The baselines are from the same run."""

    group: str
    name: str
    seconds: float
    spread: float
    baselines: dict[str, float]
    share_of_roof: float | None
