"""The host's side of adjust.cuh: a sequence's bias, penalties and mask, as a table for the card."""

import ctypes

import numpy as np
import torch

from ...executor import Setup
from ...models import Model
from ...reference.sampling import adjusts_logits, history_of, ranked_count
from ..config import round_up
from .masks import Masks
from .structs import USE_AS_OUTPUT, Adjustments, Penalties

HEAD_BYTES = round_up(ctypes.sizeof(Adjustments), 16)


def full_table_bytes(model: Model) -> int:
    """A full table is the structure, its `bias` and `uses`, and then its `adjusted` and `mask`."""
    return HEAD_BYTES + 2 * 4 * model.vocabulary + _tail_bytes(model)


def table_bytes(setup: Setup, model: Model) -> int:
    if adjusts_logits(setup.sampling, model.suppressed_tokens):
        return full_table_bytes(model)
    if setup.matcher or setup.sampling.min_tokens:
        return HEAD_BYTES + _tail_bytes(model)
    return HEAD_BYTES if setup.sampling.top_logprobs else 0


def fill_table(table: torch.Tensor, slot: int, setup: Setup, model: Model, masks: Masks) -> None:
    """Writes a sequence's table, which the kernels then keep up to date."""
    sampling, size, rows = setup.sampling, model.vocabulary, []
    head = Adjustments(top_count=ranked_count(sampling, size))
    head.min_length = len(setup.prompt) + sampling.min_tokens
    if len(table) > HEAD_BYTES:
        head.adjusted = table[-_tail_bytes(model) :].data_ptr()
    if setup.matcher:
        head.mask = round_up(head.adjusted + 4 * size, 16)
        masks.open(slot, setup, head)
    if len(table) == full_table_bytes(model):
        history = history_of(sampling, setup.prompt, setup.generated, size, model.suppressed_tokens)
        rows = [history.bias, history.generated * USE_AS_OUTPUT + history.prompted]
        head.bias = table.data_ptr() + HEAD_BYTES
        head.uses = head.bias + 4 * size
        head.penalties = Penalties(
            repetition=sampling.repetition_penalty,
            inverse_repetition=1 / sampling.repetition_penalty,
            presence=sampling.presence_penalty,
            frequency=sampling.frequency_penalty,
        )
    content = np.concatenate(
        [np.frombuffer(bytes(head).ljust(HEAD_BYTES), np.uint8), *(r.view(np.uint8) for r in rows)]
    )
    # The driver has read pageable memory when it returns, and need not wait for queued passes.
    table[: len(content)].copy_(torch.from_numpy(content), non_blocking=True)


def _tail_bytes(model: Model) -> int:
    """The mask is in whole vectors of 16 bytes, and has room to be aligned."""
    return 4 * model.vocabulary + round_up(model.vocabulary, 128) // 8 + 16
