"""Slots sorted by expert. Slot `t * K + k` is the k-th choice of token t."""

from typing import NamedTuple

import torch
from torch import Tensor

# In place of a slot's row. The ids -1 and E mark a slot to skip. Any other id that names no expert
# is a stray, and a GPU cannot raise without waiting, so `combine` gives its token NaN.
SKIPPED, STRAY = -1, -2


class Routing(NamedTuple):
    """Maps slots to their rows, sorted by expert. All fields are int32.

    The sort is stable, and slots whose id names no expert come last.
    """

    order: Tensor  # [S]: the slot in each sorted row
    tokens: Tensor  # [S]: the token in each sorted row
    positions: Tensor  # [T, K]: the sorted row of each slot, or SKIPPED or STRAY
    offsets: Tensor  # [E + 1]: expert e has the rows from offsets[e] up to offsets[e + 1]
    counts: Tensor  # [E]


def empty_routing(ids: Tensor, experts: int) -> Routing:
    shapes = (ids.numel(),), (ids.numel(),), ids.shape, (experts + 1,), (experts,)
    return Routing(*(ids.new_empty(shape, dtype=torch.int32) for shape in shapes))


def are_strays(ids: Tensor, experts: int) -> Tensor:
    ids = ids.long()
    return (ids < -1) | (ids > experts)


def sort_keys(ids: Tensor, experts: int) -> Tensor:
    """Returns the ids of all slots, with `experts` in place of those that are out of range."""
    ids = ids.reshape(-1).long()
    return ids.where((ids >= 0) & (ids < experts), experts)


def routing_of_sorted(keys: Tensor, order: Tensor, ids: Tensor, experts: int) -> Routing:
    """Makes a routing from `sort_keys` in ascending order, and the slots that they came from."""
    rows = torch.arange(len(order), dtype=torch.int32, device=ids.device)
    positions = torch.empty_like(rows).scatter_(0, order, rows.where(keys < experts, SKIPPED))
    positions = positions.view(ids.shape).masked_fill(are_strays(ids, experts), STRAY)
    offsets = torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device)).int()
    tokens = order // ids.shape[1]
    return Routing(order.int(), tokens.int(), positions, offsets, offsets.diff())
