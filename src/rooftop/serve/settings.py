"""What an operator chooses, and the limits that nobody does."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine import Sampling
from ..runtime.checks import integer

MAX_BODY_BYTES = 8 << 20
MAX_CHOICES = 128  # of one request: its prompts times n
MAX_LOGPROBS = 1 << 22  # that one reply could hold
DEFAULT_QUEUE = 1024
DEFAULT_GRACE_SECONDS = 10

OPENAI_DEFAULTS = Sampling(temperature=1.0)
INHERITED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str  # of the model
    defaults: Sampling = OPENAI_DEFAULTS
    default_max_tokens: int | None = None
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = DEFAULT_QUEUE  # sequences, running or waiting
    grace_seconds: int = DEFAULT_GRACE_SECONDS


def checkpoint_defaults(generation_config: Mapping[str, Any]) -> tuple[Sampling, int | None]:
    """For the fields that a request leaves out: all but `max_tokens`, and that."""
    given = {key: value for key, value in generation_config.items() if value is not None}
    fields = {key: given[key] for key in INHERITED if key in given}
    if given.get("do_sample") is False:
        fields["temperature"] = 0.0
    max_tokens = given.get("max_new_tokens")
    try:
        checked = None if max_tokens is None else integer("max_new_tokens", max_tokens, 1)
        return replace(OPENAI_DEFAULTS, **fields), checked
    except (TypeError, ValueError) as error:
        raise ValueError(f"generation_config.json: {error}") from None
