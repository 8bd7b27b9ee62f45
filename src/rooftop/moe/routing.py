"""Slots sorted by expert. Slot `t * K + k` is the k-th choice of token t."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """All int32. The sort is stable, and slots whose id names no expert come last."""

    order: Tensor  # [S]: the slot in each sorted row
    tokens: Tensor  # [S]: the token in each sorted row
    positions: Tensor  # [T, K]: the sorted row of each slot, or -1 if it is skipped
    offsets: Tensor  # [E + 1]: expert e has the rows from offsets[e] up to offsets[e + 1]
    counts: Tensor  # [E]


def empty_routing(ids: Tensor, experts: int) -> Routing:
    shapes = (ids.numel(),), (ids.numel(),), ids.shape, (experts + 1,), (experts,)
    return Routing(*(ids.new_empty(shape, dtype=torch.int32) for shape in shapes))


def sort_keys(ids: Tensor, experts: int) -> Tensor:
    """The ids of all slots, with `experts` in place of those that are out of range."""
    ids = ids.reshape(-1).long()
    return ids.where((ids >= 0) & (ids < experts), experts)


def routing_of_sorted(keys: Tensor, order: Tensor, ids: Tensor, experts: int) -> Routing:
    """From `sort_keys` in ascending order, and the slots that they came from."""
    rows = torch.arange(len(order), dtype=torch.int32, device=ids.device)
    positions = torch.empty_like(rows).scatter_(0, order, rows.where(keys < experts, -1))
    offsets = torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device)).int()
    tokens = order // ids.shape[1]
    return Routing(order.int(), tokens.int(), positions.view(ids.shape), offsets, offsets.diff())
