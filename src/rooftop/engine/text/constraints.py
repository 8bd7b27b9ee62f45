"""The one place for whatever holds a model to a form, which would take a mask on its tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from .prompts import FieldError

Kind = Literal["format", "grammar", "strict", "forced", "untaught"]

NEEDS: dict[Kind, str] = {
    "format": "JSON mode or a schema",
    "grammar": "constrained output",
    "strict": "holding arguments to a schema",
    "forced": 'a forced tool; use "auto" or "none"',
    "untaught": "tools with this model's chat template",
}


@dataclass(frozen=True)
class Constraint:
    """A request asks for a form in `field`, which is spelt as its own protocol does."""

    field: str
    kind: Kind
    value: Any


def enforce(constraints: Iterable[Constraint]) -> None:
    """Refuses what cannot be enforced, before anything is queued. No executor takes masks."""
    for constraint in constraints:
        raise FieldError(constraint.field, unsupported=NEEDS[constraint.kind])
