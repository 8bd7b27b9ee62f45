"""What a request can ask of the form of its answer, in the terms of no protocol."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ..forms import FORMS
from ..forms import Form as Form  # for the server
from ..options import Sampling
from .prompts import FieldError

# The value of "strict" is a tool's name, and so is that of "forced", unless any tool will do.
# "taught" marks tools that the model knows only from our prompt, and names any that it is stuck on.
# "budget" bounds its thinking.
Kind = Form | Literal["strict", "forced", "taught", "budget"]


@dataclass(frozen=True)
class Constraint:
    """A request asks for a form in `field`, which is spelt as its own protocol does."""

    field: str
    kind: Kind
    value: Any = None


def form(field: str, kind: Form, value: object) -> Constraint:
    """Checks a value as `Sampling` does."""
    try:
        return Constraint(field, kind, FORMS[kind](kind, value))
    except (TypeError, ValueError) as error:
        raise FieldError(field, str(error).removeprefix(f"{kind} ")) from None


def forced(choice: object) -> list[Constraint]:
    """Reads a `tool_choice`, as chats and responses have it."""
    if choice in (None, "auto", "none"):
        return []
    if choice == "required":
        return [Constraint("tool_choice", "forced")]
    match choice:
        case {"type": "function", "function": {"name": str(name)}} | {
            "type": "function",
            "name": str(name),
        }:
            return [Constraint("tool_choice", "forced", name)]
    raise FieldError("tool_choice", 'must be "auto", "none", "required" or a named function')


def constraints_of(sampling: Sampling) -> list[Constraint]:
    values = ((kind, getattr(sampling, kind)) for kind in FORMS)
    return [Constraint(kind, kind, value) for kind, value in values if value is not None]


def only_form(constraints: Iterable[Constraint]) -> Constraint | None:
    forms = [each for each in constraints if each.kind in FORMS]
    if len(forms) > 1:
        raise FieldError(forms[1].field, f"cannot be used together with {forms[0].field}")
    return forms[0] if forms else None
