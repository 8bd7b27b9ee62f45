"""The sampling rule in plain PyTorch: the reference for cuda/sampling.cuh.

The sample is the kept token with the largest logit / temperature + Gumbel noise. The noise is a
function of (seed, position, token id) alone, so no filter and no neighbour can change it.
"""

import math

import numpy as np
import numpy.typing as npt
import torch

from .options import Sampling

NOT_FINITE = -2  # in place of a token, where the logits hold NaN or have no finite maximum

Words = npt.NDArray[np.uint64]


def inverse_temperature(sampling: Sampling) -> float:
    """0 for greedy. It stays within float32, so that no product with it is NaN."""
    return min(max(1 / sampling.temperature, 1e-30), 1e30) if sampling.temperature else 0.0


def log_min_p(sampling: Sampling) -> float:
    return math.log(sampling.min_p) if sampling.min_p else -math.inf


def gumbel_noise(seed: int, position: int, vocabulary: int) -> torch.Tensor:
    key = _branch(np.array([seed], np.uint64), np.array([0], np.uint64))
    key = _branch(key, np.array([position], np.uint64))
    bits = _branch(key, np.arange(vocabulary, dtype=np.uint64)) >> np.uint64(32)
    uniform = np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


def kept_tokens(log_ratios: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """The mask of the filters, given log(p / largest p). Equal tokens stay or go together."""
    floor = log_min_p(sampling)
    top_k = min(sampling.top_k or len(log_ratios), len(log_ratios))
    if top_k < len(log_ratios):
        floor = max(floor, last_of_top_k := log_ratios.topk(top_k).values[-1].item())
    else:
        last_of_top_k = -math.inf
    if sampling.top_p < 1:
        ranked = log_ratios[log_ratios >= last_of_top_k].sort(descending=True).values
        mass = ranked.exp().cumsum(0)
        floor = max(floor, ranked[torch.searchsorted(mass, sampling.top_p * mass[-1])].item())
    return log_ratios >= floor


def sample(logits: torch.Tensor, sampling: Sampling, seed: int, position: int) -> tuple[int, float]:
    """The token that follows `position`, and its log-prob before temperature and filters."""
    logits = logits.cpu()
    top = logits.max().item()
    if not math.isfinite(top):
        return NOT_FINITE, 0.0
    scores = logits
    if sampling.temperature:
        log_ratios = (logits.double() - top) * inverse_temperature(sampling)
        scores = log_ratios + gumbel_noise(seed, position, len(logits))
        scores.masked_fill_(~kept_tokens(log_ratios, sampling), -math.inf)
    token = int(scores.argmax())
    return token, logits.double().log_softmax(0)[token].item() if sampling.logprobs else 0.0


def _branch(key: Words, index: Words) -> Words:
    """Output `index` of the SplitMix64 generator that starts at `key`."""
    x = key + (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
