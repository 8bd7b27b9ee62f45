"""Checks the answers that were timed, in far less time than they took."""

from typing import Any

import torch

from ...engine import Engine, Sampling
from .workloads import Result

# Two bf16 runs of these models differ by a few percent; unrelated logits by 140%.
LOGIT_TOLERANCE = 0.15
CHECKED_ROWS = 256
CHECKED_SEQUENCES = 4  # of a batch


class Checker:
    """One checker serves all of a model's engines, which must therefore give the same tokens."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tokens: dict[str, list[list[int]]] = {}
        self._confirmed_lengths: set[int] = set()

    def check(self, engine: Engine, result: Result) -> None:
        """Raises unless the answers are allowed by logits that transformers confirms."""
        name, run = result.case.name, result.run
        if result.differs_alone:
            raise RuntimeError(f"{name}: a request got another answer alone")
        tokens = [answer.token_ids for answer in run.answers]
        if self._tokens.setdefault(name, tokens) != tokens:
            raise RuntimeError(f"{name}: the same prompts got different tokens in another format")
        for number in torch.linspace(0, len(tokens) - 1, CHECKED_SEQUENCES).int().unique().tolist():
            prompt, answer = run.prompts[number], tokens[number]
            ids = prompt + answer[:-1]
            logits = engine.logits(ids)[-CHECKED_ROWS:].clone()
            if not _allowed(logits[-len(answer) :], answer, run.samplings[number]):
                raise RuntimeError(f"{name}: the tokens are not what the engine's own logits allow")
            if len(prompt) not in self._confirmed_lengths:
                self._confirm(name, ids, logits)
                self._confirmed_lengths.add(len(prompt))

    def _confirm(self, name: str, ids: list[int], logits: torch.Tensor) -> None:
        batch = torch.tensor([ids], device=self._model.device)
        outputs = self._model(batch, logits_to_keep=CHECKED_ROWS, use_cache=False)
        expected = outputs.logits[0].float()
        if not (error := (logits - expected).norm() / expected.norm()) <= LOGIT_TOLERANCE:
            raise RuntimeError(f"{name}: the logits differ from transformers' by {error:.0%}")


def _allowed(logits: torch.Tensor, tokens: list[int], sampling: Sampling) -> bool:
    if not sampling.temperature:
        return logits.argmax(-1).tolist() == tokens
    chances = (logits.double() / sampling.temperature).softmax(-1)
    own = chances[range(len(tokens)), tokens][:, None]
    return bool((chances * (chances > own)).sum(-1).max() < sampling.top_p + 1e-3)
