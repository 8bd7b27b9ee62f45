"""Refuses a call that would write over one of its own arguments."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..runtime.overlap import overlap, span
from .arguments import STEP_TENSORS


class Writes:
    """Checks what `attn_res` writes.

    Tensors at the `written` places are written whole, but `blocks` only in `slot`.
    """

    def __init__(self, tensors: Sequence[Any], written: Sequence[int], slot: int) -> None:
        self._slot = slot
        spans = {i: span(x) for i, x in enumerate(tensors) if x is not None and x.numel()}
        for place in written:
            if not tensors[place].is_contiguous():
                _check_itself(STEP_TENSORS[place], tensors[place], slot)
        # Two spans meet if the distance between their starts is within these bounds.
        self._pairs = [(a, b, -spans[a], spans[b]) for a in written for b in spans if a != b]

    def check(self, tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        for a, b, low, high in self._pairs:
            if low < addresses[a] - addresses[b] < high:
                name, other = STEP_TENSORS[a], STEP_TENSORS[b]
                part = tensors[a][:, self._slot] if name == "blocks" else tensors[a]
                if overlap(part, tensors[b]):
                    raise ValueError(f"{name} is written in place, so it must not overlap {other}")


def _check_itself(name: str, target: Tensor, slot: int) -> None:
    overlaps = target.shape[0] > 1 and target.stride(0) < target.shape[-1]
    if name == "blocks" and not overlaps:
        rest = target[:, :slot], target[:, slot + 1 :]
        overlaps = any(overlap(target[:, slot], part) for part in rest)
    if overlaps:
        raise ValueError(
            f"{name} is written in place, so its rows must not overlap one another, "
            f"but its strides are {target.stride()}"
        )
