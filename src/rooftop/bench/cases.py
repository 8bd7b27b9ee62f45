"""What every benchmark reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Case:
    """Times are in seconds. The baselines are from the same run."""

    group: str
    name: str
    seconds: float
    spread: float
    baselines: dict[str, float]
    share_of_roof: float | None
    saved_bytes: dict[str, int] = field(default_factory=dict)  # for a backward: ours, baselines'
    note: str = ""
