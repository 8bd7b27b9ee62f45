"""The memory through which the host and a running kernel talk."""

import ctypes
import struct
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import torch

from ....runtime.card import Card
from ...options import ROWS
from ...reference.sampling import NOT_FINITE, inverse_temperature, log_min_p
from ...scheduler.request import Request
from ..config import round_up
from ..sampler.adjust import Surveys
from ..sequences import UNWRITTEN, Control, Sequence, Survey
from ..structures import address

# The arrival counter has a cache line to itself. Surveys, tokens and page tables follow it.
ARRIVALS_OFFSET = round_up(ctypes.sizeof(Control), 256)
LISTS_OFFSET = ARRIVALS_OFFSET + 256


class Mailbox:
    """A launch's whole input goes up in one copy, but for the KV pages and penalties' tables."""

    def __init__(self, card: Card, context: int, page: int, steps: int, vocabulary: int) -> None:
        self._vocabulary, self._steps = vocabulary, steps
        size = LISTS_OFFSET + ROWS * (ctypes.sizeof(Survey) + 4 * (context + context // page + 1))
        self._staged = card.host_memory(size)
        self._words = self._staged.numpy().view(np.int32)
        self.control = Control.from_address(self._staged.data_ptr())
        with card.current():  # work on another stream could land after the first upload
            self.uploaded = torch.zeros(size, dtype=torch.uint8, device=card.device)

        self.stop = card.host_memory(4)
        self.journal = card.host_memory(8 * ROWS * steps)
        self._entries = self.journal.numpy().view(np.int64).reshape(ROWS, steps)
        self._delivered = [0] * ROWS
        self._surveys = Surveys(card, steps, vocabulary)

    def post(
        self, requests: list[Request], residuals: Mapping[Request, torch.Tensor], steps: int | None
    ) -> None:
        """The kernel must not be running. `residuals` are prefill's, of requests' last tokens."""
        self.stop.zero_()
        self._entries[: len(requests)] = UNWRITTEN
        self._delivered = [0] * ROWS
        end = LISTS_OFFSET // 4
        self._words[:end] = 0

        def address_of(values: list[int] | npt.NDArray[np.int32]) -> int:
            nonlocal end
            start, end = end, end + len(values)
            self._words[start:end] = values
            return self.uploaded.data_ptr() + 4 * start

        # First, while the words are still aligned for their pointers.
        surveys = [
            None if survey is None else address_of(np.frombuffer(bytes(survey), np.int32))
            for survey in self._surveys.prepare(requests)
        ]
        self.control.steps_left = min(steps or self._steps, self._steps)
        for sequence in self.control.sequences:
            sequence.row = -1
        for slot, request in enumerate(requests):
            sampling, residual = request.sampling, residuals.get(request)
            position = request.position if residual is None else len(request.tokens) - 1
            self.control.sequences[slot] = Sequence(
                seed=request.seed,
                logits=address(request.logits),
                tokens=address_of(request.tokens[position:]) - 4 * position,
                pages=address_of(request.pages),
                residual=address(residual),
                survey=surveys[slot],
                newest=request.tokens[-1],
                position=position,
                length=len(request.tokens),
                limit=request.limit,
                row=-1,
                inverse_temperature=inverse_temperature(sampling),
                top_k=sampling.top_k if sampling.top_k < self._vocabulary else 0,
                top_p=sampling.top_p,
                log_min_p=log_min_p(sampling),
                ignore_eos=not request.end_tokens,
                wants_logprobs=sampling.logprobs,
            )
        self.uploaded[: 4 * end].copy_(self._staged[: 4 * end], non_blocking=True)

    def read_back(self) -> None:
        """Queues the copy that brings `control` up to date."""
        self._staged[:ARRIVALS_OFFSET].copy_(self.uploaded[:ARRIVALS_OFFSET], non_blocking=True)

    def deliver(self, requests: list[Request]) -> None:
        """Hands over the tokens that have arrived. Each is one 8-byte store, so none is torn."""
        for slot, request in enumerate(requests):
            while (at := self._delivered[slot]) < self._steps:
                if (entry := self._entries.item(slot, at)) == UNWRITTEN:
                    break
                token, logprob = struct.unpack("<if", struct.pack("<q", entry))
                ranking, count = None, request.sampling.top_logprobs
                if count and token != NOT_FINITE:
                    ranking = self._surveys.ranking(slot, at, count)
                    if ranking is None:
                        break
                self._delivered[slot] += 1
                request.append(token, logprob, ranking)
