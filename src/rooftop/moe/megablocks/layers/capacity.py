"""A limit on the slots that an expert takes."""

from torch import Tensor

from ... import steps
from ...routing import Routing


def within_capacity(ids: Tensor, experts: int, capacity: int) -> Tensor:
    """Each expert keeps its first `capacity` slots, or all if that is 0. The rest get the id -1."""
    if not 0 < capacity < ids.numel():
        return ids
    routing = Routing(*steps.route(ids, experts))
    rank = routing.positions - routing.offsets[ids.long().clamp(0, experts)]
    return ids.where(rank < capacity, -1)  # a stray's rank is negative, so it stays a stray
