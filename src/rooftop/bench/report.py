"""The cases of one run, and their JSON form."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..runtime.json_file import read_json
from .cases import Case


@dataclass(frozen=True, kw_only=True)
class Report:
    library: str  # that was timed, with its version
    card: Mapping[str, str | float | None]
    cases: list[Case] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)

    def save(self, path: Path) -> None:
        path.write_text(self.to_json() + "\n", "utf-8")

    @classmethod
    def load(cls, path: Path) -> "Report":
        content = read_json(path)
        try:
            cases = [
                Case(**case | {"seconds": float(case["seconds"])}) for case in content["cases"]
            ]
            return cls(library=str(content["library"]), card=dict(content["card"]), cases=cases)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a report of a benchmark: {cause}") from None


def side_by_side(reports: Sequence[Report]) -> list[Case]:
    """Returns the first library's cases, with the other libraries' times as their baselines.

    Of a case that one library has twice, the later counts.
    """
    latest: dict[str, dict[tuple[str, str], Case]] = {}
    for report in reports:
        latest.setdefault(report.library, {}).update({(c.group, c.name): c for c in report.cases})
    ours = latest.pop(reports[0].library)
    return [
        replace(
            case, baselines={k: cases[key].seconds for k, cases in latest.items() if key in cases}
        )
        for key, case in ours.items()
    ]
