"""The host's side of survey.cuh: the tables of the penalties, and the rankings that come back."""

import functools

import numpy as np
import numpy.typing as npt
import torch

from ....runtime.card import Card
from ...options import MAX_TOP_LOGPROBS, ROWS
from ...reference.sampling import adjusts_logits, history_of
from ...scheduler.request import Request
from ..sequences import UNWRITTEN, USE_AS_OUTPUT, Penalties, Survey

ENTRY = np.dtype([("token", "<i4"), ("logprob", "<f4")])


class Surveys:
    def __init__(self, card: Card, steps: int, vocabulary: int) -> None:
        self._card, self._steps, self._vocabulary = card, steps, vocabulary
        # Made from a request's tokens. The kernel keeps it up to date while it is in every launch.
        self._tables: dict[Request, torch.Tensor] = {}

    def prepare(self, requests: list[Request]) -> list[Survey | None]:
        """For each slot of a launch. The kernel must not be running."""
        kept, self._tables = self._tables, {}
        for request in requests:
            if adjusts_logits(request.sampling):
                self._tables[request] = kept[request] if request in kept else self._table(request)
        return [self._survey(slot, request) for slot, request in enumerate(requests)]

    def ranking(self, slot: int, step: int, count: int) -> dict[int, float] | None:
        """None while some of its entries are still on their way."""
        found = dict(self._rankings[slot, step, : min(count, self._vocabulary)].tolist())
        return None if UNWRITTEN in found else found

    @functools.cached_property
    def _rankings(self) -> npt.NDArray[np.void]:
        memory = self._card.host_memory(ROWS * self._steps * MAX_TOP_LOGPROBS * ENTRY.itemsize)
        return memory.numpy().view(ENTRY).reshape(ROWS, self._steps, MAX_TOP_LOGPROBS)

    def _table(self, request: Request) -> torch.Tensor:
        """Rows for `bias`, `uses` and `adjusted`."""
        history = history_of(request.sampling, *request.split_tokens(), self._vocabulary)
        uses = history.generated * USE_AS_OUTPUT + history.prompted
        table = torch.empty((3, self._vocabulary), dtype=torch.int32, device=self._card.device)
        table[:2] = torch.from_numpy(np.stack([history.bias.view(np.int32), uses]))
        return table

    def _survey(self, slot: int, request: Request) -> Survey | None:
        sampling, table = request.sampling, self._tables.get(request)
        if table is None and not sampling.top_logprobs:
            return None
        survey = Survey(top_count=min(sampling.top_logprobs, self._vocabulary))
        if table is not None:
            survey.bias, survey.uses, survey.adjusted = (row.data_ptr() for row in table)
            survey.penalties = Penalties(
                repetition=sampling.repetition_penalty,
                inverse_repetition=1 / sampling.repetition_penalty,
                presence=sampling.presence_penalty,
                frequency=sampling.frequency_penalty,
            )
        if survey.top_count:
            rankings = self._rankings[slot, : request.limit - len(request.tokens)]
            rankings.view(np.int64).fill(UNWRITTEN)
            survey.rankings = rankings.ctypes.data
        return survey
