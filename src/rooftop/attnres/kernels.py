"""The functions of `reference.py`, as launches. Arguments are checked, and nothing waits."""

import functools
import operator
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.card import Card
from . import plan
from .reference import Gradients, Weights

FINISH_THREADS, FINISH_SHARED = 512, 512 * 8
MOST_ARGUMENT_BYTES = 8 * 17 + 16 * (plan.MOST_BLOCKS + 1)  # the backward's, with a full table


def attn_res(
    card: Card,
    prefix: Tensor,
    delta: Tensor | None,
    blocks: Tensor,
    weights: Weights,
    num_blocks: int,
    block_write_idx: int,
    out: Tensor,
) -> None:
    slot = _ABSENT if block_write_idx < 0 else _slots(blocks, 1, [block_write_idx])
    sources = _rows(prefix) + _slots(blocks, 1, range(num_blocks - 1, -1, -1))
    _forward(card, out, _ABSENT if delta is None else _rows(delta), slot, sources, weights)


def mix(card: Card, stacks: Sequence[Tensor], weights: Weights, out: Tensor) -> None:
    _forward(card, out, _ABSENT, _ABSENT, _newest_first(stacks), weights)


def mix_backward(
    card: Card, stacks: Sequence[Tensor], weights: Weights, d_out: Tensor, gradients: Gradients
) -> None:
    sources, d_sources = _newest_first(stacks), gradients.sources
    step = -d_sources.stride(0) * d_sources.itemsize
    rows = [*_rows(d_out), *_slots(d_sources, 0, [len(d_sources) - 1]), step]
    normed = weights.output_norm_weight is not None
    launch = plan.backward(_problem(d_out, rows, sources, weights), normed, card.shared_bytes)

    blocks = min(len(d_out), card.multiprocessors * launch.resident)
    partials = d_out.new_empty((blocks, 1 + normed, launch.width), dtype=torch.float32)
    head = rows + [x.data_ptr() for x in (partials, *gradients[1:])]
    arguments = _arguments(head, weights, d_out.shape, blocks, sources)
    backward, finish = (card.kernel(launch.source, name) for name in ("backward", "finish"))
    backward.launch(blocks, launch.threads, arguments, shared=launch.shared)
    finish.launch(-(-d_out.shape[1] // 32), FINISH_THREADS, arguments, shared=FINISH_SHARED)


def _forward(
    card: Card, out: Tensor, delta: list[int], slot: list[int], sources: list[int], weights: Weights
) -> None:
    rows = _rows(out) + delta + slot
    idle = card.multiprocessors // out.shape[0] if card.capability == (9, 0) else 0
    launch = plan.forward(_problem(out, rows, sources, weights), idle)
    wave = card.multiprocessors * launch.resident
    arguments = _arguments(rows, weights, out.shape, wave, sources)
    kernel = card.kernel(launch.source, "forward")
    kernel.launch(out.shape[0] * launch.split, launch.threads, arguments, shared=launch.shared)


# The kernels' `Rows` are an address and a stride in bytes. Slicing would cost more than a launch.
_ABSENT = [0, 0]


def _rows(matrix: Tensor) -> list[int]:
    return [matrix.data_ptr(), matrix.stride(0) * matrix.itemsize]


def _slots(stack: Tensor, dim: int, indices: Sequence[int]) -> list[int]:
    start, strides, size = stack.data_ptr(), stack.stride(), stack.itemsize
    step, stride = strides[dim] * size, strides[1 - dim] * size
    return [word for index in indices for word in (start + index * step, stride)]


def _newest_first(stacks: Sequence[Tensor]) -> list[int]:
    return [word for x in stacks[::-1] for word in _slots(x, 0, range(x.shape[0] - 1, -1, -1))]


def _addresses(weights: Weights) -> list[int]:
    return [0 if weight is None else weight.data_ptr() for weight in weights[:3]]


def _problem(like: Tensor, rows: list[int], sources: list[int], weights: Weights) -> plan.Problem:
    hidden = like.shape[1]
    offsets = functools.reduce(operator.or_, rows + sources + _addresses(weights))
    aligned = (offsets | hidden * like.itemsize) % 16 == 0
    return plan.Problem(hidden, len(sources) // 2, like.dtype, weights.query.dtype, aligned)


def _arguments(
    head: list[int], weights: Weights, shape: torch.Size, wave: int, sources: list[int]
) -> bytes:
    """`head` is a kernel's own part, which `Inputs` follows."""
    tokens, hidden = shape
    counts = hidden, len(sources) // 2, tokens, wave
    floats = 1 / hidden, weights.eps, weights.output_norm_eps
    layout = f"{len(head)}q 3q 4i 12x 3f {len(sources)}q"
    packed = struct.pack(layout, *head, *_addresses(weights), *counts, *floats, *sources)
    return packed.ljust(MOST_ARGUMENT_BYTES, b"\0")  # the driver reads all that a kernel declares
