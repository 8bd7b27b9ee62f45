"""Calls on real tensors, which reach the kernels, or on a CPU the reference.

A few tokens take the kernel less time than the checks take the host. So a call is checked and
planned once for its layouts, and only what depends on addresses is left for each time.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.card import OLDEST, Card, shared_card
from . import kernels, reference
from .arguments import STEP_TENSORS, check_mix, check_step, check_unit_strides
from .kernels import WEIGHTS
from .memo import Memo
from .reference import Gradients, Weights
from .writes import Writes


def card_of(device: torch.device) -> Card | None:
    if device.type != "cuda":
        return None
    card = shared_card(device.index)
    if card.capability < OLDEST:
        raise RuntimeError(f"rooftop.attnres needs an Ampere or newer GPU, not {card.name}")
    return card


class Step:
    """Computes `attn_res` on the tensors in `STEP_TENSORS`."""

    def __init__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
        check_step(tensors, numbers)
        *_, prefix, delta, _, out = tensors
        self._num_blocks, self._slot, *self._eps = numbers
        self._shape, self._device = tuple(prefix.shape), prefix.get_device()
        self._is_empty = prefix.is_meta or not prefix.numel()
        if self._is_empty:
            return
        check_unit_strides(tensors)
        written = {"prefix": delta is not None, "blocks": self._slot >= 0, "out": out is not None}
        self._written = [STEP_TENSORS.index(name) for name in written if written[name]]
        self._writes = Writes(tensors, self._written, self._slot)
        self._launch = None
        if card := card_of(prefix.device):
            tensors = [*tensors[:-1], _like(prefix, self._shape) if out is None else out]
            self._launch = kernels.attn_res(card, tensors, self._num_blocks, self._slot, self._eps)

    def __call__(self, tensors: Sequence[Any]) -> Tensor:
        query, norm_weight, gain, prefix, delta, blocks, given = tensors
        out: Tensor = prefix.new_empty(*self._shape) if given is None else given
        if self._is_empty:
            return out
        addresses = _addresses((query, norm_weight, gain, prefix, delta, blocks, out))
        self._writes.check(tensors, addresses)
        if self._launch:
            _launch_on(self._device, self._launch, addresses)
        else:
            weights = Weights(query, norm_weight, gain, *self._eps)
            reference.attn_res(prefix, delta, blocks, weights, self._num_blocks, self._slot, out)
        # So that autograd refuses a backward which saved one of these.
        torch._C._increment_version([tensors[place] for place in self._written])
        return out


class Mix:
    """Computes `mix` of the three weights and then the sources, and returns any kept scores too."""

    def __init__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
        self._stacked, *self._numbers, self._keeps_scores = numbers
        check_mix(tensors, self._stacked, self._numbers)
        first = tensors[WEIGHTS]
        self._shape, self._device = tuple(first.shape[self._stacked :]), first.get_device()
        self._is_empty = first.is_meta or not first.numel()
        if self._is_empty:
            return
        self._copied = _needing_a_copy(tensors, self._stacked)
        self._launch = None
        if card := card_of(first.device):
            like = _with_copies([x if x is None else _layout(x) for x in tensors], self._copied)
            stacks = [_stack(x, self._stacked) for x in like[WEIGHTS:]]
            out = _like(first, stacks[0].shape[1:])
            self._launch = kernels.mix(
                card, like[:WEIGHTS], stacks, out, self._numbers, self._keeps_scores
            )

    def __call__(self, tensors: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        out: Tensor = tensors[WEIGHTS].new_empty(*self._shape)
        scores = empty_scores(tensors[WEIGHTS:], self._stacked) if self._keeps_scores else None
        if self._is_empty:
            return out, scores
        if self._copied:
            tensors = _with_copies(tensors, self._copied)
        if self._launch:
            _launch_on(self._device, self._launch, _addresses((*tensors, scores, out)))
        else:
            stacks = [_stack(x, self._stacked) for x in tensors[WEIGHTS:]]
            weights = Weights(*tensors[:WEIGHTS], *self._numbers)
            by_token = None if scores is None else scores.view(len(scores), -1)
            reference.mix(stacks, weights, out.view(-1, self._shape[-1]), by_token)
        return out, scores


class MixBackward:
    """Computes the gradients of `Mix`, given its tensors and then `d_out`."""

    def __init__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
        self._stacked, *self._numbers = numbers
        *inputs, d_out = tensors
        check_mix(inputs, self._stacked, self._numbers, d_out)
        self._device, self._is_empty = d_out.get_device(), d_out.is_meta or not d_out.numel()
        if self._is_empty:
            return
        self._copied = _needing_a_copy(inputs, self._stacked)
        if not _has_rows(d_out, False):
            self._copied.add(len(inputs))
        self._launch = None
        if card := card_of(d_out.device):
            like = _with_copies([x if x is None else _layout(x) for x in tensors], self._copied)
            self._launch = kernels.Backward(card, like[:WEIGHTS], *self._rows(like), self._numbers)

    def __call__(self, tensors: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        query, _, gain, *sources, d_out = tensors
        results = empty_gradients(d_out, sources, self._stacked, query, gain)
        if self._is_empty:
            for result in results:
                result.zero_()
            return results
        tensors = _with_copies(tensors, self._copied)
        if self._launch:
            _launch_on(self._device, self._launch, _addresses((*tensors, *results)))
        else:
            stacks, rows = self._rows(tensors)
            gradients = Gradients(_stack(results[0], True), *results[1:])
            weights = Weights(*tensors[:WEIGHTS], *self._numbers)
            reference.mix_backward(stacks, weights, rows, gradients)
        return results

    def _rows(self, tensors: Sequence[Any]) -> tuple[list[Tensor], Tensor]:
        stacks = [_stack(x, self._stacked) for x in tensors[WEIGHTS:-1]]
        return stacks, _stack(tensors[-1], False)[0]


step, mix, mix_backward = Memo(Step), Memo(Mix), Memo(MixBackward)


def empty_scores(sources: Sequence[Tensor], stacked: bool) -> Tensor:
    shape = sources[0].shape[:-1] if stacked else (len(sources), *sources[0].shape[:-1])
    return sources[0].new_empty(shape, dtype=torch.float32)


def empty_gradients(
    d_out: Tensor, sources: Sequence[Tensor], stacked: bool, query: Tensor, gain: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count, hidden = sources[0].shape[0] if stacked else len(sources), query.shape[0]
    return (
        d_out.new_empty((count, *d_out.shape)),
        query.new_empty(hidden),
        query.new_empty(hidden),
        query.new_empty(0 if gain is None else hidden),
    )


def _launch_on(device: int, launch: Callable[[list[int]], None], addresses: list[int]) -> None:
    if device < 0 or device == torch._C._cuda_getDevice():
        launch(addresses)
    else:
        with torch.cuda.device(device):
            launch(addresses)


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def _layout(tensor: Tensor) -> Tensor:
    """Returns a tensor of the same layout without memory, to plan with."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=tensor.dtype, device="meta")


def _stack(rows: Tensor, stacked: bool) -> Tensor:
    """Views the rows as [sources, tokens, hidden]."""
    return rows.view(rows.shape[0] if stacked else 1, -1, rows.shape[-1])


def _has_rows(tensor: Tensor, stacked: bool) -> bool:
    """Tells whether `_stack` can view the tensor, with each row in one piece."""
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        return False
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))[stacked:-1]
    pairs = itertools.pairwise((size, stride) for size, stride in axes if size > 1)
    return all(outer == size * stride for (_, outer), (size, stride) in pairs)


def _needing_a_copy(tensors: Sequence[Any], stacked: bool) -> set[int]:
    return {i for i, x in enumerate(tensors) if x is not None and not _has_rows(x, stacked)}


def _with_copies(tensors: Sequence[Any], places: set[int]) -> list[Any]:
    return [x.contiguous() if i in places else x for i, x in enumerate(tensors)]
