"""The fields that every protocol has here, and the checks of text."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Field

from ...engine import Sampling
from ...engine.options import AGAINST_FORMS
from ..errors import BadField, Unsupported
from ..jobs import INHERITED, ServedModel
from ..wire import Body, Whole

MAX_ITEMS = 8192  # messages, tools, or the calls or blocks of one message
PASSED_ON = (
    *INHERITED,
    *("presence_penalty", "frequency_penalty", "ignore_eos", "cache_salt", "min_tokens"),
    *("stop_token_ids", "allowed_token_ids", "logprobs_mode"),
)

Limited = Field(max_length=MAX_ITEMS, fail_fast=True)
Objects = Annotated[list[dict[str, Any]], Limited]
TokenIds = Annotated[list[Whole], Field(fail_fast=True)]
Positive = Annotated[Whole, Field(ge=1)]


class Sampled(Body):
    """`Sampling` checks the ranges of the fields that are its own."""

    model: str | None = None
    temperature: float | None = None
    top_k: Whole | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None  # older pydantic cannot fail fast in a dict
    seed: Annotated[Whole, Field(ge=-(2**63), lt=2**64)] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    min_tokens: Whole | None = None
    stop_token_ids: TokenIds | None = None
    allowed_token_ids: TokenIds | None = None
    logprobs_mode: str | None = None
    stream: bool | None = None

    def sampling(self, model: ServedModel, **more: Any) -> Sampling:
        fields = {name: getattr(self, name) for name in PASSED_ON} | {
            "seed": None if self.seed is None else self.seed % 2**64,
            "logit_bias": self._biases(model.engine.vocab_size),
        }
        grammar = more.get("grammar")
        for name in AGAINST_FORMS:
            if fields[name] and grammar is not None:
                raise BadField(name, f"cannot be used together with {grammar.field}")
        sampling = model.sampling(**more | fields)
        for name in "stop_token_ids", "allowed_token_ids":
            if (token := max(getattr(self, name) or [0])) >= (size := model.engine.vocab_size):
                raise BadField(name, f"{token} is not a token id from 0 to {size - 1}")
        return sampling

    def _biases(self, size: int) -> dict[int, Any] | None:
        for key in self.logit_bias or ():
            if not (key.isdecimal() and len(key) < 10 and int(key) < size):
                raise BadField("logit_bias", f"{key!r:.40} is not a token id from 0 to {size - 1}")
        return {int(key): bias for key, bias in (self.logit_bias or {}).items()} or None


def text_of(path: str, content: object, kinds: Collection[str] = ("text",), gap: str = "") -> str:
    """Reads a string, or joins parts whose types are among `kinds`."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadField(path, "must be a string or a list of text parts")
    return gap.join(text_part(f"{path}[{n}]", part, kinds) for n, part in enumerate(content))


def text_part(path: str, part: object, kinds: Collection[str] = ("text",)) -> str:
    kind = part.get("type", "text") if isinstance(part, dict) else "text"
    if kind not in kinds:
        raise Unsupported(path, f"parts of type {kind!r:.40}")
    key = "refusal" if kind == "refusal" else "text"
    if not isinstance(part, dict) or not isinstance(text := part.get(key), str):
        raise BadField(path, f'must be {{"type": "{kind}", "{key}": a string}}')
    return text
