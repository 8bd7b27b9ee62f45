"""The sampling rule in plain PyTorch: the reference for cuda/sampler/sampling.cuh.

The sample is the kept token with the largest logit / temperature + Gumbel noise. The noise is a
function of (seed, position, token id) alone, so no filter and no neighbour can change it.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from ..executor import Sampled, Setup
from ..options import Sampling

NOT_FINITE = -2  # in place of a token, where the logits hold NaN or have no finite maximum
RANKED_ROWS = 32  # at a time, since ranking takes several times the memory of the logits

Words = npt.NDArray[np.uint64]


class History(NamedTuple):
    """The bias and the penalties need to know this of each token of the vocabulary."""

    bias: npt.NDArray[np.float32]
    prompted: npt.NDArray[np.bool_]
    generated: npt.NDArray[np.int32]  # how often


def adjusts_logits(sampling: Sampling, suppressed: Collection[int]) -> bool:
    penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
    is_biased = sampling.logit_bias or sampling.allowed_token_ids or suppressed
    return bool(is_biased) or penalties != (1, 0, 0)


def history_of(
    sampling: Sampling,
    prompt: Sequence[int],
    generated: Sequence[int],
    vocabulary: int,
    suppressed: Collection[int] = (),
) -> History:
    bias, prompted = np.zeros(vocabulary, np.float32), np.zeros(vocabulary, np.bool_)
    if sampling.allowed_token_ids:
        bias.fill(-np.inf)
        bias[list(sampling.allowed_token_ids)] = 0
    bias[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
    bias[list(suppressed)] = -np.inf
    prompted[list(prompt)] = True
    counts = np.bincount(np.array(generated, np.int64), minlength=vocabulary)
    return History(bias, prompted, counts.astype(np.int32))


def adjust(logits: torch.Tensor, sampling: Sampling, history: History) -> torch.Tensor:
    """Works in float32, and rounds at the same steps as the kernel."""
    bias, prompted, counts = map(torch.from_numpy, history)
    logits, repetition = logits + bias, sampling.repetition_penalty
    repeated = torch.where(logits > 0, logits * (1 / repetition), logits * repetition)
    logits = torch.where(prompted | (counts > 0), repeated, logits)
    penalty = counts.float() * sampling.frequency_penalty + sampling.presence_penalty
    return torch.where(counts > 0, logits - penalty, logits)


def likeliest_tokens(logits: torch.Tensor, count: int) -> torch.Tensor:
    """Ranks along the last axis, best first. `topk` orders ties as it likes, so it gets none."""
    if not count:
        return logits.new_empty(0, dtype=torch.long)
    bits = (logits.float() + 0.0).view(torch.int32)
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long() << 32
    keys -= torch.arange(keys.shape[-1], device=keys.device)
    return keys.topk(min(count, keys.shape[-1])).indices


def ranked_count(sampling: Sampling, vocabulary: int) -> int:
    """Counts the most top log-probs of a position. A greedy choice leaves no others a chance."""
    is_certain = sampling.logprobs_mode == "processed" and not sampling.temperature
    return min(sampling.top_logprobs, 1 if is_certain else vocabulary)


def inverse_temperature(sampling: Sampling) -> float:
    """Returns 0 for greedy, and stays within float32, so that no product with it is NaN."""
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
    """Applies the filters to log(p / largest p). Equal tokens stay or go together."""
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


def sample(
    logits: torch.Tensor,
    sampling: Sampling,
    seed: int,
    prompt: Sequence[int],
    generated: Sequence[int] = (),
    suppressed: Collection[int] = (),
    allowed: npt.NDArray[np.bool_] | None = None,
    end_tokens: Collection[int] = (),
) -> Sampled:
    """Chooses the next token."""
    scores = logits = logits.cpu()
    if adjusts_logits(sampling, suppressed):
        history = history_of(sampling, prompt, generated, len(logits), suppressed)
        scores = adjust(logits, sampling, history)
    if allowed is not None:
        scores = scores.masked_fill(torch.from_numpy(~allowed), -math.inf)
    if len(generated) < sampling.min_tokens:
        scores = scores.index_fill(0, torch.tensor(list(end_tokens), dtype=torch.long), -math.inf)
    top = scores.max().item()
    if not math.isfinite(top + logits.max().item()):  # a mask must not hide a NaN
        return Sampled(NOT_FINITE)
    if sampling.temperature:
        log_ratios = (scores.double() - top) * inverse_temperature(sampling)
        log_ratios.masked_fill_(~kept_tokens(log_ratios, sampling), -math.inf)
        noise = gumbel_noise(seed, len(prompt) + len(generated) - 1, len(logits))
        token = int((log_ratios + noise).argmax())
    else:
        token = int(scores.argmax())
    if not sampling.logprobs:
        return Sampled(token)
    count = ranked_count(sampling, len(logits))
    if sampling.logprobs_mode == "raw":
        logprobs, best = logits.double().log_softmax(0), likeliest_tokens(logits, count)
    elif sampling.temperature:
        logprobs, best = log_ratios.log_softmax(0), likeliest_tokens(scores, count)
        best = best[logprobs[best].isfinite()]
    else:
        return Sampled(token, 0.0, {token: 0.0} if count else None)
    ranked = dict(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    return Sampled(token, logprobs[token].item(), ranked or None)


def process_for_scoring(logits: torch.Tensor, setup: Setup, suppressed: Collection[int]) -> float:
    """Leaves rows of logits as sampling would see them, if asked to, and returns their scale."""
    if not setup.tempers_scores:
        return 1.0
    if suppressed:
        logits[:, list(suppressed)] -= math.inf  # which keeps a NaN
    return inverse_temperature(setup.sampling)


def score(
    logits: torch.Tensor,
    top: torch.Tensor,
    log_mass: torch.Tensor,
    scale: float,
    tokens: Sequence[int],
    count: int,
) -> list[Sampled]:
    """Scores a token for each row, and the `count` likeliest, as the kernel's LogSoftmax does."""

    def logprobs(ids: torch.Tensor) -> list[list[float]]:
        return ((logits.gather(1, ids) - top[:, None]) * scale - log_mass[:, None]).tolist()

    own = logprobs(torch.tensor(tokens, device=logits.device)[:, None])
    ranked: Sequence[dict[int, float] | None] = [None] * len(tokens)
    if count:
        best = torch.cat([likeliest_tokens(rows, count) for rows in logits.split(RANKED_ROWS)])
        ranked = list(map(dict, map(zip, best.tolist(), logprobs(best))))
    return [Sampled(t, value, r) for t, (value,), r in zip(tokens, own, ranked, strict=True)]


def _branch(key: Words, index: Words) -> Words:
    """Returns output `index` of the SplitMix64 generator that starts at `key`."""
    x = key + (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
