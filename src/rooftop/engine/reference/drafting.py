"""The rules of guessing in plain PyTorch: the reference for lookup.cuh and drafter.cuh."""

from collections.abc import Sequence

import torch

from ..options import Sampling
from .sampling import gumbel_noise, inverse_temperature

LONGEST_MATCH = 8
SEARCHED_TOKENS = 1 << 15  # the latest; the sequences of a step share them


def look_up(tokens: Sequence[int], count: int) -> list[int]:
    """Copies what followed the latest earlier occurrence of the longest suffix, if there is one."""
    for length in range(LONGEST_MATCH, 0, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return [tokens[end + ahead % (len(tokens) - end)] for ahead in range(count)]
    return []


def guess(logits: torch.Tensor, ids: torch.Tensor, sampling: Sampling, seed: int, at: int) -> int:
    """Draws the token at this position from a drafter's logits for `ids`, with no filter."""
    scores = logits.double()
    if sampling.temperature:
        noise = gumbel_noise(seed, at - 1, int(ids.max()) + 1)
        scores = scores * inverse_temperature(sampling) + noise[ids]
    return int(ids[scores.argmax()])
