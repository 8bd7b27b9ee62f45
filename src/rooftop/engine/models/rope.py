"""Rotary position embeddings: every kind is a list of frequencies and an amplitude.

A kind whose table changes with length (dynamic, longrope) is fixed at load, as it is for a
sequence of `max_context` tokens. Cached keys then never go stale.

Powers and sines are rounded from float64, because float32's last bit depends on the host's CPU.
"""

import math
from dataclasses import dataclass

import torch

from .config import Config, refuse


def _blend(start: torch.Tensor, end: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    return (1 - share) * start + share * end  # torch.lerp fuses on some CPUs only


@dataclass(frozen=True)
class Rope:
    theta: float
    size: int  # it turns a head's first dimensions, i together with i + size / 2
    longest: int  # the most positions that the model is meant for

    def frequencies(self, context: int) -> torch.Tensor:
        return self._plain(self.theta)

    def amplitude(self) -> float:
        return 1.0

    def steady_context(self) -> int:
        """Gives the longest context on whose length the table does not depend."""
        return self.longest

    def table(self, context: int) -> torch.Tensor:
        """Gives [context, size / 2, (cosine, sine)]. Angles round in float32, as in training."""
        positions = torch.arange(context, dtype=torch.float32, device="cpu")
        angles = (positions[:, None] * self.frequencies(context)).double()
        return torch.stack([angles.cos().float(), angles.sin().float()], -1) * self.amplitude()

    def _pairs(self) -> torch.Tensor:
        return torch.arange(self.size // 2, dtype=torch.float32, device="cpu")

    def _plain(self, theta: float) -> torch.Tensor:
        return torch.pow(theta, (2 * self._pairs() / self.size).double()).float().reciprocal()


@dataclass(frozen=True)
class Linear(Rope):
    factor: float

    def frequencies(self, context: int) -> torch.Tensor:
        return self._plain(self.theta) / self.factor


@dataclass(frozen=True)
class Proportional(Linear):
    turned: int  # pairs; the others stand still

    def frequencies(self, context: int) -> torch.Tensor:
        return super().frequencies(context) * (self._pairs() < self.turned)


@dataclass(frozen=True)
class Dynamic(Rope):
    factor: float
    original: int

    def steady_context(self) -> int:
        return self.original

    def frequencies(self, context: int) -> torch.Tensor:
        stretch = 1 + self.factor * max(0, context / self.original - 1)
        return self._plain(self.theta * stretch ** (self.size / (self.size - 2)))


@dataclass(frozen=True)
class Llama3(Rope):
    factor: float
    original: int
    slow_turns: float
    fast_turns: float

    def frequencies(self, context: int) -> torch.Tensor:
        plain = self._plain(self.theta)
        turns = plain * (self.original / math.tau)
        kept = (turns - self.slow_turns) / max(self.fast_turns - self.slow_turns, 1e-9)
        return _blend(plain / self.factor, plain, kept.clamp(0, 1))


@dataclass(frozen=True)
class Scaled(Rope):
    original: int
    scale: float

    def amplitude(self) -> float:
        return self.scale


@dataclass(frozen=True)
class Yarn(Scaled):
    factor: float
    slow_turns: float
    fast_turns: float
    truncate: bool

    def frequencies(self, context: int) -> torch.Tensor:
        first, last = (
            self.size / 2 * math.log(self.original / (turns * math.tau), self.theta)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.size - 1)
        stretched = ((self._pairs() - first) / (last - first or 1e-3)).clamp(0, 1)
        plain = self._plain(self.theta)
        return _blend(plain, plain / self.factor, stretched)


@dataclass(frozen=True)
class LongRope(Scaled):
    short: tuple[float, ...]
    long: tuple[float, ...]

    def steady_context(self) -> int:
        return self.original

    def frequencies(self, context: int) -> torch.Tensor:
        plain = self._plain(self.theta)
        return plain / plain.new_tensor(self.long if context > self.original else self.short)


def rope_key(config: Config) -> str:
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def rope_kind(rope: Config) -> object:
    return rope.get("rope_type", rope.get("type", "default"))


def read_rope(config: Config, size: int, partial: bool) -> Rope:
    """Takes the spellings of transformers 4 and 5. Few families can turn `partial` heads."""
    key = rope_key(config)
    rope = config.section(key)
    if any(isinstance(value, dict) for value in rope.values.values()):
        refuse(key, rope.values, ": it differs by layer")
    kind = rope_kind(rope)
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    if share != 1 and kind != "proportional":
        size = int(size * share)
        if not partial or size % 2 or size < 4:
            refuse("partial_rotary_factor", share)
    if share > 1:
        refuse("partial_rotary_factor", share)

    theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
    if theta <= 1:
        raise ValueError(f"the config's rope_theta must be above 1, but it is {theta}")
    stated = config.count("max_position_embeddings", low=2)
    if kind == "default":
        return Rope(theta, size, stated)
    if kind == "proportional":
        return Proportional(theta, size, stated, rope.number("factor", 1), int(share * size // 2))
    if kind not in ("linear", "dynamic", "llama3", "yarn", "longrope"):
        refuse(f"{key}.rope_type", kind)

    original_key = "original_max_position_embeddings"
    original = config.count(original_key, rope.count(original_key, stated), low=2)
    factor = rope.number("factor", stated / original if kind in ("yarn", "longrope") else None)
    if kind == "llama3":
        slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        return Llama3(theta, size, stated, factor, original, slow, fast)

    # Published configs disagree on whether max_position_embeddings counts the factor.
    longest = max(stated, int(original * factor))
    if kind == "linear":
        return Linear(theta, size, longest, factor)
    if kind == "dynamic":
        return Dynamic(theta, size, longest, factor, stated)
    growth = math.log(max(factor, 1))
    if kind == "longrope":
        scale = rope.number("attention_factor", math.sqrt(1 + growth / math.log(original)))
        short, long = (rope.numbers(f"{name}_factor", size // 2) for name in ("short", "long"))
        return LongRope(theta, size, longest, original, scale, short, long)

    scale = 1 + 0.1 * growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (1 + 0.1 * growth * rope.number(k) for k in ("mscale", "mscale_all_dim"))
        scale = above / below
    scale = rope.number("attention_factor", scale)
    slow, fast = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
    truncate = rope.flag("truncate", True)
    return Yarn(theta, size, longest, original, scale, factor, slow, fast, truncate)
