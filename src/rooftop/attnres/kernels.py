"""The functions of `reference.py`, as launches. Arguments are checked, and nothing waits.

Each is prepared from the layouts of a call's tensors, and then takes only their addresses. The
tensors start with the query, the scoring gain and the output gain. `numbers` are the two epsilons
and the scale of the scores.
"""

import functools
import operator
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.card import Card
from ..runtime.integers import ceil_div
from ..runtime.kernel import Kernel
from . import plan

FINISH_THREADS, FINISH_SHARED = 512, 512 * 8
MOST_ARGUMENT_BYTES = 8 * 18 + 16 * (plan.MOST_BLOCKS + 1)  # the backward's, with a full table
WEIGHTS = 3

Tensors = Sequence[Tensor | None]


class _Address(NamedTuple):
    tensor: int  # its place among the call's tensors
    offset: int = 0


_Words = list[int | _Address]


class _Arguments:
    """Lays out a kernel's struct. `head` is the kernel's own part, which `Inputs` follows."""

    def __init__(
        self,
        head: _Words,
        sources: _Words,
        shape: Sequence[int],
        wave: int,
        numbers: Sequence[float],
    ) -> None:
        tokens, hidden = shape
        head = [*head, *map(_Address, range(WEIGHTS))]
        fields = [*head, hidden, len(sources) // 2, tokens, wave, 1 / hidden, *numbers, *sources]
        layout = f"{len(head)}q 4i 12x 4f 4x {len(sources)}q"
        unused = MOST_ARGUMENT_BYTES - struct.calcsize(layout)  # the driver reads these too
        self._pack = struct.Struct(f"{layout} {unused}x").pack
        self._fields = fields
        self._places = [(i, *x) for i, x in enumerate(fields) if isinstance(x, _Address)]
        steps = (x.offset if isinstance(x, _Address) else x for x in head + sources)
        self._steps = functools.reduce(operator.or_, steps)

    def are_aligned(self, addresses: Sequence[int]) -> bool:
        return functools.reduce(operator.or_, addresses, self._steps) % 16 == 0

    def packed(self, addresses: Sequence[int]) -> bytes:
        fields = self._fields.copy()
        for place, tensor, offset in self._places:
            fields[place] = addresses[tensor] + offset
        return self._pack(*fields)


class Forward:
    def __init__(
        self,
        card: Card,
        tensors: Tensors,
        head: _Words,
        sources: _Words,
        numbers: Sequence[float],
        keeps_scores: bool = False,
    ) -> None:
        """The result is the last of the tensors. The address of any scores comes before its own."""
        out = tensors[-1]
        assert out is not None
        self._card, self._tokens = card, len(out)
        self._problem = _problem(tensors, out, sources)._replace(keeps_scores=keeps_scores)
        head = [*_rows(out, -1), *head, _Address(-2) if keeps_scores else 0]
        self._arguments = _Arguments(head, sources, out.shape, 0, numbers)
        self._loaded: dict[bool, tuple[Kernel, plan.Launch]] = {}

    def __call__(self, addresses: Sequence[int]) -> None:
        aligned = self._problem.aligned and self._arguments.are_aligned(addresses)
        kernel, launch = self._loaded.get(aligned) or self._load(aligned)
        arguments = self._arguments.packed(addresses)
        kernel.launch(self._tokens * launch.split, launch.threads, arguments, shared=launch.shared)

    def _load(self, aligned: bool) -> tuple[Kernel, plan.Launch]:
        card = self._card
        idle = 0 if card.is_portable else card.multiprocessors // self._tokens
        launch = plan.forward(self._problem._replace(aligned=aligned), idle)
        return self._loaded.setdefault(aligned, (card.kernel(launch.source, "forward"), launch))


def attn_res(
    card: Card, tensors: Tensors, num_blocks: int, block_write_idx: int, eps: Sequence[float]
) -> Forward:
    """Prepares a step. After the weights come the prefix, the delta, the bank and the result."""
    prefix, delta, blocks = range(WEIGHTS, WEIGHTS + 3)
    bank = tensors[blocks]
    assert bank is not None
    slot = _ABSENT if block_write_idx < 0 else _slots(bank, blocks, 1, [block_write_idx])
    sources = _rows(tensors[prefix], prefix) + _slots(bank, blocks, 1, range(num_blocks)[::-1])
    return Forward(card, tensors, _rows(tensors[delta], delta) + slot, sources, (*eps, 1.0))


def mix(
    card: Card,
    weights: Tensors,
    stacks: Sequence[Tensor],
    out: Tensor,
    numbers: Sequence[float],
    keeps_scores: bool = False,
) -> Forward:
    tensors, sources = [*weights, *stacks, out], _newest_first(stacks)
    return Forward(card, tensors, _ABSENT + _ABSENT, sources, numbers, keeps_scores)


class Backward:
    """Launches the backward kernel.

    After the weights come the stacks, `d_out` and the four contiguous gradients.
    """

    def __init__(
        self,
        card: Card,
        weights: Tensors,
        stacks: Sequence[Tensor],
        d_out: Tensor,
        numbers: Sequence[float],
    ) -> None:
        sources = _newest_first(stacks)
        self._card, self._normed = card, weights[2] is not None
        self._problem = _problem(weights, d_out, sources)
        launch = plan.backward(self._problem, self._normed, card.shared_bytes)
        self._blocks = min(len(d_out), card.multiprocessors * launch.resident)

        rows, d_sources, *d_weights, partials = range(-6, 0)
        row = d_out.shape[1] * d_out.itemsize
        step = len(d_out) * row
        d_newest = _Address(d_sources, (self._problem.sources - 1) * step)
        head = [*_rows(d_out, rows), d_newest, row, -step, *map(_Address, [partials, *d_weights])]
        self._arguments = _Arguments(head, sources, d_out.shape, self._blocks, numbers)

    def __call__(self, addresses: Sequence[int]) -> None:
        card, problem = self._card, self._problem
        if not self._arguments.are_aligned(addresses):
            problem = problem._replace(aligned=False)
        launch = plan.backward(problem, self._normed, card.shared_bytes)
        size = self._blocks * (1 + self._normed) * launch.width
        partials = torch.empty(size, dtype=torch.float32, device=card.device)
        arguments = self._arguments.packed([*addresses, partials.data_ptr()])
        backward, finish = (card.kernel(launch.source, name) for name in ("backward", "finish"))
        backward.launch(self._blocks, launch.threads, arguments, shared=launch.shared)
        finish.launch(ceil_div(problem.hidden, 32), FINISH_THREADS, arguments, shared=FINISH_SHARED)


# The kernels' `Rows` are an address and a stride in bytes.
_ABSENT: _Words = [0, 0]


def _rows(matrix: Tensor | None, place: int) -> _Words:
    return _ABSENT if matrix is None else [_Address(place), matrix.stride(0) * matrix.itemsize]


def _slots(stack: Tensor, place: int, dim: int, indices: Sequence[int]) -> _Words:
    step, stride = stack.stride(dim) * stack.itemsize, stack.stride(1 - dim) * stack.itemsize
    words: _Words = []
    for index in indices:
        words += _Address(place, index * step), stride
    return words


def _newest_first(stacks: Sequence[Tensor]) -> _Words:
    placed = reversed(list(enumerate(stacks, WEIGHTS)))
    return [word for place, x in placed for word in _slots(x, place, 0, range(len(x))[::-1])]


def _problem(weights: Tensors, rows: Tensor, sources: _Words) -> plan.Problem:
    """Describes the problem, which counts as aligned as far as the hidden size decides it."""
    query, hidden = weights[0], rows.shape[1]
    assert query is not None
    aligned = hidden * rows.itemsize % 16 == 0
    return plan.Problem(hidden, len(sources) // 2, rows.dtype, query.dtype, aligned)
