"""What a caller can choose, checked where it is written."""

import hashlib
import math
import numbers
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ..runtime.checks import integer, one_of
from .forms import FORMS

WeightFormat = Literal["auto", "bf16", "packed", "fp8", "nf4", "int4", "nvfp4"]
LogprobsMode = Literal["raw", "processed"]

DEFAULT_DRAFTER = "auto"
PASS_ROWS = 2048  # the most tokens that an executor is given to read at once, of all sequences
MAX_STEPS = 65536
MAX_DRAFTS = 15
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 64
MAX_MIN_TOKENS = 1 << 30
MAX_SALT_CHARACTERS = 1024
SEED_BITS = 53  # of a seed that we choose, so that it is exact in any reader of JSON
# These fields could rule out every token that a form allows.
AGAINST_FORMS = "ignore_eos", "min_tokens", "allowed_token_ids"


def _real(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r:.40}")
    if not low <= value <= min(high, sys.float_info.max):  # type: ignore[operator]
        bounds = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, not {value!s:.40}")
    return float(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r:.40}")
    return value


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(s, str) for s in strings):
        raise TypeError(f"stop must be a string or a list of strings, not {stop!r:.40}")
    if "" in strings:
        raise ValueError("stop holds an empty string, which would match before any text")
    if len(strings) > MAX_STOP_STRINGS or any(len(s) > MAX_STOP_CHARACTERS for s in strings):
        raise ValueError(
            f"stop may hold {MAX_STOP_STRINGS} strings of {MAX_STOP_CHARACTERS} characters at most"
        )
    return tuple(strings)


def _shown_tokens(shown: object) -> bool | tuple[str, ...]:
    if isinstance(shown, bool):
        return shown
    if isinstance(shown, list | tuple) and all(isinstance(token, str) for token in shown):
        return tuple(shown)
    raise TypeError(
        f"show_special_tokens must be True, False or a list of spellings, not {shown!r:.40}"
    )


def _salt(salt: object) -> str | None:
    if not isinstance(salt, str | None):
        raise TypeError(f"cache_salt must be a string, not {salt!r:.40}")
    if salt is not None and not 0 < len(salt) <= MAX_SALT_CHARACTERS:
        raise ValueError(f"cache_salt must have from 1 to {MAX_SALT_CHARACTERS} characters")
    return salt


class _Biases(dict[int, float]):
    """Holds a private copy of the biases, which hashes so that a `Sampling` does."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _biases(biases: object) -> _Biases:
    if isinstance(biases, _Biases):  # checked already, and it may be as long as the vocabulary
        return biases
    if not isinstance(biases, Mapping | None):
        raise TypeError(f"logit_bias must map token ids to numbers, not {biases!r:.40}")
    return _Biases(
        (integer("logit_bias key", token, 0), _real(f"logit_bias of {token}", bias, -100, 100))
        for token, bias in (biases or {}).items()
    )


class _TokenIds(tuple[int, ...]):
    """These are checked, distinct and in rising order."""


def _token_ids(name: str, ids: Any, most: float = math.inf) -> _TokenIds:
    if isinstance(ids, _TokenIds) and len(ids) <= most:
        return ids
    ids = ids.tolist() if getattr(ids, "ndim", None) == 1 else () if ids is None else ids
    if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Collection):
        raise TypeError(f"{name} must be a list of token ids, not {ids!r:.40}")
    if len(ids) > most:
        raise ValueError(f"{name} may hold {most} ids at most")
    return _TokenIds(sorted({integer(f"each of {name}", token, 0) for token in ids}))


def _allowed_ids(ids: object) -> _TokenIds | None:
    if ids is None:
        return None
    if not (checked := _token_ids("allowed_token_ids", ids)):
        raise ValueError("allowed_token_ids is empty, which allows no token; None allows all")
    return checked


def seed_of_sample(seed: int, number: int) -> int:
    """Gives the seed of a prompt's n-th sample. With a sum, the seeds 0 and 1 would share most."""
    if number == 0:
        return seed
    digest = hashlib.sha256(f"{seed}/{number}".encode()).digest()
    return int.from_bytes(digest[:8]) >> (64 - SEED_BITS)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Says how to choose tokens and when to stop.

    The bias and the penalties change the logits first. Temperature 0 is then greedy. Otherwise
    temperature, top-k, top-p and min-p apply in that order. Log-probs are "raw", from before all
    of these, or "processed": those of the distribution that the token was drawn from.

    One of `json_schema`, `regex`, `choices` and `grammar` may hold the answer to a form.
    """

    max_tokens: int | None = 256  # None: as many as the context holds
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop: bool = False
    ignore_eos: bool = False
    show_special_tokens: bool | Sequence[str] = False
    logprobs: bool = False
    logprobs_mode: LogprobsMode = "raw"
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    cache_salt: str | None = None
    json_schema: Mapping[str, Any] | type | str | None = None  # it is kept as JSON text
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        if (most := self.max_tokens) is not None:
            most = integer("max_tokens", most, 0 if self.prompt_logprobs else 1)
        least = integer("min_tokens", self.min_tokens, 0, MAX_MIN_TOKENS)
        if most is not None and least > most:
            raise ValueError(f"min_tokens={least} is more than max_tokens={most}")
        checked = {
            "max_tokens": most,
            "min_tokens": least,
            "temperature": _real("temperature", self.temperature, 0, math.inf),
            "top_k": max(0, integer("top_k", self.top_k, -1)),
            "top_p": _real("top_p", self.top_p, 0, 1),
            "min_p": _real("min_p", self.min_p, 0, 1),
            "repetition_penalty": _real("repetition_penalty", self.repetition_penalty, 0.01, 100),
            "presence_penalty": _real("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": _real("frequency_penalty", self.frequency_penalty, -2, 2),
            "logit_bias": _biases(self.logit_bias),
            "allowed_token_ids": _allowed_ids(self.allowed_token_ids),
            "seed": None if self.seed is None else integer("seed", self.seed, 0, 2**64 - 1),
            "stop": _stop_strings(self.stop),
            "stop_token_ids": _token_ids("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKENS),
            "include_stop": _flag("include_stop", self.include_stop),
            "ignore_eos": _flag("ignore_eos", self.ignore_eos),
            "show_special_tokens": _shown_tokens(self.show_special_tokens),
            "logprobs": _flag("logprobs", self.logprobs) or bool(self.top_logprobs),
            "logprobs_mode": one_of("logprobs_mode", self.logprobs_mode, get_args(LogprobsMode)),
            "top_logprobs": integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS),
            "prompt_logprobs": _flag("prompt_logprobs", self.prompt_logprobs),
            "cache_salt": _salt(self.cache_salt),
        }
        forms = [name for name in FORMS if getattr(self, name) is not None]
        checked |= {name: FORMS[name](name, getattr(self, name)) for name in forms}
        if len(forms) > 1:
            raise ValueError(f"{forms[1]} cannot be used together with {forms[0]}")
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if forms:
            check_beside_form(self, forms[0])


def check_beside_form(sampling: Sampling, form: str) -> None:
    for name in AGAINST_FORMS:
        if getattr(sampling, name):
            raise ValueError(f"{name} cannot be used together with {form}")


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Says how the kernel is launched, for tuning and testing. No setting changes a result's bits.

    steps: the most steps between two plans of the scheduler (default 1024).
    chunk: prompt tokens of one sequence at a time, from 1 to 2048.
    blocks: thread blocks (default: one for each multiprocessor).
    per_phase: one launch for each phase, so that no block waits for another.
    drafts: a drafter's guesses in each step, up to 15 (default: as many as it measures to pay).
    """

    steps: int | None = None
    chunk: int | None = None
    blocks: int | None = None
    per_phase: bool = False
    drafts: int | None = None

    def __post_init__(self) -> None:
        limits = {"steps": MAX_STEPS, "chunk": PASS_ROWS, "blocks": math.inf, "drafts": MAX_DRAFTS}
        for name, high in limits.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, integer(name, value, 1, high))
        _flag("per_phase", self.per_phase)
