"""A card's measurements, and their JSON form."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..runtime.checks import one_of
from ..runtime.json_file import read_json
from .measurement import Measurement

FORMAT_VERSION = 1
PRECISIONS = ("bf16", "fp16", "fp8", "int8", "tf32", "fp32", "fp64")


@dataclass(frozen=True, kw_only=True)
class Roof:
    """Each named figure is None if its group was not measured, or the card lacks the feature."""

    card: Mapping[str, str | float | None]  # name, clocks, power limit, versions
    groups: Mapping[str, tuple[Measurement, ...]]

    @property
    def read_bandwidth(self) -> float | None:
        """Gives the bytes read per second, by loads or by bulk copies, whichever is faster."""
        return self._best("read", "bulk read")

    @property
    def copy_bandwidth(self) -> float | None:
        """Gives a copy's bytes per second, read and written together."""
        return self._best("copy")

    @property
    def bf16_flops(self) -> float | None:
        return self.flops("bf16")

    @property
    def fp32_flops(self) -> float | None:
        return self.flops("fp32")

    @property
    def shared_latency(self) -> float | None:
        """Gives the latency of shared memory, in cycles."""
        return self._best("shared latency")

    @property
    def l2_latency(self) -> float | None:
        """Gives the latency of the L2, in cycles."""
        return self._best("L2 latency")

    @property
    def dram_latency(self) -> float | None:
        """Gives the latency of DRAM, in cycles."""
        return self._best("DRAM latency")

    @property
    def grid_barrier(self) -> float | None:
        """Gives a barrier's seconds, with a block on every multiprocessor of an idle card."""
        barriers = self.series("grid barrier")
        return barriers[-1].value if barriers else None

    def flops(self, precision: str) -> float | None:
        """Returns the best rate of any unit at bf16, fp16, fp8, int8, tf32, fp32 or fp64."""
        one_of("precision", precision, PRECISIONS)
        return self._best(*(f"{unit} {precision}" for unit in ("fma", "mma", "wgmma", "cuBLAS")))

    def measurements(self) -> Iterator[Measurement]:
        return (measurement for group in self.groups.values() for measurement in group)

    def series(self, name: str) -> list[Measurement]:
        """Lists the measurements of that name that have a value."""
        return [m for m in self.measurements() if m.name == name and m.value is not None]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_json() + "\n", "utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Roof":
        content = read_json(Path(path))
        if "format_version" not in content:
            raise ValueError(f"{path} is not a probe report: it has no format_version")
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format_version {version!r}, and this Rooftop reads {FORMAT_VERSION}"
            )
        try:
            groups = {g: tuple(map(_measurement, items)) for g, items in content["groups"].items()}
            return cls(card=dict(content["card"]), groups=groups)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is a damaged probe report: {cause}") from None

    def _best(self, *names: str) -> float | None:
        return max((m.value or 0 for name in names for m in self.series(name)), default=None)


def _measurement(stored: Mapping[str, Any]) -> Measurement:
    def number(key: str) -> float | None:
        value = stored.get(key)
        if value is not None and not (type(value) in (int, float) and math.isfinite(value)):
            raise ValueError(f"the {key} of {stored['name']} is {value!r:.40}, not a number")
        return value

    def parameter(value: Any) -> int | str:
        return value if isinstance(value, str) else int(value)

    return Measurement(
        name=str(stored["name"]),
        parameters={key: parameter(value) for key, value in stored["parameters"].items()},
        value=None if stored["value"] is None else number("value"),
        unit=str(stored["unit"]),
        spread=number("spread") or 0.0,
        limit=number("limit"),
    )
