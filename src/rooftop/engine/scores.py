"""The log-probs of a prompt's own tokens, gathered from a few rows of logits at a time."""

from dataclasses import dataclass, field

import torch

from .reference.sampling import likeliest_tokens

SCORED_ROWS = 256  # the most logits that an executor holds at once
RANKED_ROWS = 32  # ranking takes several times the memory of the logits


@dataclass(eq=False)
class Scores:
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)  # of tokens[1:], as far as they are known
    top_count: int = 0
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # likewise, if `top_count`

    @property
    def is_complete(self) -> bool:
        return len(self.logprobs) == len(self.tokens) - 1

    def wanted(self, start: int, end: int) -> list[range]:
        """Those of the positions from `start` to `end` whose logits it needs, in pieces."""
        start, end = max(start, len(self.logprobs)), min(end, len(self.tokens) - 1)
        return [range(at, min(at + SCORED_ROWS, end)) for at in range(start, end, SCORED_ROWS)]

    def take(self, logits: torch.Tensor, top: torch.Tensor, log_mass: torch.Tensor) -> None:
        """The next rows. A log-prob is (logit - top) - log_mass in float32, as in sampling."""
        first = len(self.logprobs) + 1
        tokens = torch.tensor(self.tokens[first : first + len(logits)], device=logits.device)
        self.logprobs += ((logits.gather(1, tokens[:, None])[:, 0] - top) - log_mass).tolist()
        if self.top_count:
            best = torch.cat(
                [likeliest_tokens(x, self.top_count) for x in logits.split(RANKED_ROWS)]
            )
            values = (logits.gather(1, best) - top[:, None]) - log_mass[:, None]
            self.top_logprobs += map(dict, map(zip, best.tolist(), values.tolist()))
