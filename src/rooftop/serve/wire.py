"""JSON as every protocol reads and writes it."""

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from .errors import ApiError, BadField

Json = dict[str, Any]

SLICE_BYTES = 64 << 10  # a client makes progress when it has sent or taken this much

# Parsing holds the GIL, and a value takes many times the memory of its text.
MAX_COMMAS = 1 << 21
MAX_NESTED = 1 << 19  # lists, objects and their members

# It writes ASCII only: some clients split a stream's lines at U+2028 too.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def whole(value: Any) -> Any:
    """Reads 12.0 as 12, since JSON has one kind of number. Any other value is left alone."""
    is_whole = type(value) is float and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


Whole = Annotated[int, BeforeValidator(whole)]


class Body(BaseModel):
    """A body's known fields have strict types, and its others are kept as they are.

    Its lists must fail fast, since pydantic holds the GIL while it builds an error for each item.
    """

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        _check_counts(content)
        try:
            return cls.model_validate_json(content.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise _first_of(error) from None

    @classmethod
    def at(cls, path: str, value: Json) -> Self:
        """Checks an object within a body, once its kind is known."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _first_of(error, f".{path}") from None


def _first_of(error: ValidationError, path: str = "") -> ApiError:
    first = error.errors(include_input=False)[0]
    path += "".join(f"[{p}]" if isinstance(p, int) else f".{p:.40}" for p in first["loc"])
    if not path:
        return ApiError(400, f"the body must be a JSON object. {first['msg']}")
    return BadField(path[1:], first["msg"])


def _check_counts(content: bytes) -> None:
    if content.count(b",") > MAX_COMMAS or sum(map(content.count, b"[{:")) > MAX_NESTED:
        problem = f"the body has over {MAX_COMMAS} commas, or over {MAX_NESTED} of '[{{:'"
        raise ApiError(413, problem, code="body_too_large")


def to_utf8(value: object) -> bytes:
    """Writes JSON to be kept. `from_json` reads it back, under the limits of a body."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def from_json(content: bytes) -> Any:
    _check_counts(content)
    return json.loads(content)


def sliced(text: str) -> Iterator[str]:
    return (text[start : start + SLICE_BYTES] for start in range(0, len(text), SLICE_BYTES))


def json_array(items: Iterable[object], at_a_time: int = 32) -> Iterator[str]:
    """Writes a JSON array in fragments, and makes its items only as they are needed."""
    rest, opening = iter(items), "["
    while some := list(itertools.islice(rest, at_a_time)):
        yield opening + to_json(some)[1:-1]
        opening = ","
    yield "[]" if opening == "[" else "]"


def event(data: str) -> str:
    """Frames one server-sent event."""
    return f"data: {data}\n\n"


def typed_event(type: str, /, **fields: object) -> str:
    """Frames an event whose data repeats its name."""
    return f"event: {type}\n{event(to_json({'type': type, **fields}))}"
