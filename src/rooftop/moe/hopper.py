"""The GEMMs of `gemm`, on Hopper's copy engine and warpgroup products."""

from collections.abc import Sequence
from pathlib import Path
from struct import Struct
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import tensor_map
from ..runtime.card import Card, shared_card
from ..runtime.compiler import Source
from ..runtime.integers import ceil_div
from ..runtime.tensor_map import TensorMap
from .activations import NAMES, Activation
from .dispatch import implementation
from .plan import SOME_ROWS, WIDE, Operand, shared_operand

KERNEL = Source(Path(__file__).with_name("cuda") / "grouped.cu")
THREADS = 384
SHARED_BYTES = 227 * 1024
LOADED_ROWS, STORED_ROWS = 64, 16  # of a box
MAP_ROWS = 1 << 30
TILE_WIDTH = 256
ACTIVATIONS = ("identity", *NAMES, "clamped_swiglu")
IDENTITY = Activation("identity")

_MAPS = 8
_ARGUMENTS = Struct(f"{tensor_map.SIZE}s" * _MAPS + "11q3i2f20x")


class Variant(NamedTuple):
    """Holds the constants that grouped.cu explains."""

    bf16: bool
    transposed: bool = False
    b_along_k: bool = False
    gathered: Operand = Operand.NEITHER
    shared: Operand = Operand.NEITHER
    biased: bool = False
    parts: int = 1
    activation: int = 0
    keeps_pre: bool = False
    pre_parts: int = 0
    interleaved: bool = False

    def source(self) -> Source:
        return KERNEL.where(
            **{name.upper(): value for name, value in self._asdict().items()},
            **{name.upper(): number for number, name in enumerate(ACTIVATIONS)},
            SHARED_BYTES=SHARED_BYTES,
            ARGUMENTS_BYTES=_ARGUMENTS.size,
            MAP_ROWS=MAP_ROWS,
        )


def card_of(tensor: Tensor) -> Card | None:
    """Returns the tensor's card if the kernel, whose blocks come in pairs, can run there."""
    if not tensor.is_cuda or (card := shared_card(tensor.device.index)).is_portable:
        return None
    return card if card.shared_bytes >= SHARED_BYTES and card.multiprocessors > 1 else None


def takes(sorted_rows: int, by_rows: Sequence[Tensor], stacks: Sequence[Tensor]) -> bool:
    """Tells whether groups are large enough for the tiles, and the copy engine can address all.

    `by_rows` have a row for each token or slot. `stacks` have a matrix for each group.
    """
    first = stacks[0]
    if sorted_rows <= SOME_ROWS * len(first) or first.itemsize != 2 or not card_of(first):
        return False
    stacks = [stack.mT if first.stride(1) == 1 else stack for stack in stacks]
    return all(map(_has_aligned_rows, (*by_rows, *stacks)))


def _has_aligned_rows(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    multiples = tensor.data_ptr() // 2, tensor.shape[-1], *outer
    is_plain = inner == 1 and tensor.numel() > 0 and max(tensor.shape) < MAP_ROWS
    return is_plain and all(0 < n < 2**33 for n in outer) and not any(n % 8 for n in multiples)


def multiply(
    a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None, bias: Tensor | None, out: Tensor
) -> None:
    _project(a, [b], offsets, sources, None if bias is None else bias[:, None], IDENTITY, [out])


def multiply_and_activate(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    offsets: Tensor,
    sources: Tensor,
    bias: Tensor | None,
    activation: Activation,
    pre: Tensor | None,
    hidden: Tensor,
) -> None:
    outs = [hidden] if pre is None else [hidden, *pre.unbind(1)]
    _project(x, [gate] if up is None else [gate, up], offsets, sources, bias, activation, outs)


def _project(
    a: Tensor,
    parts: list[Tensor],
    offsets: Tensor,
    sources: Tensor | None,
    bias: Tensor | None,
    activation: Activation,
    outs: list[Tensor],
) -> None:
    along_k, (rows, width) = parts[0].stride(1) == 1, outs[0].shape
    a, sources = _sorted_if_wide(a, sources, len(parts) * width)
    gathered = Operand.NEITHER if sources is None else Operand.A
    variant = Variant(
        a.dtype == torch.bfloat16,
        b_along_k=along_k,
        gathered=gathered,
        shared=shared_operand(gathered, rows // len(parts[0]), len(parts) * width, is_mean=True),
        biased=bias is not None,
        parts=len(parts),
        activation=ACTIVATIONS.index(activation.name),
        keeps_pre=len(outs) > 1,
    )
    weights = [_stack(part.mT if along_k else part, LOADED_ROWS) for part in parts]
    maps = [_rows(a, LOADED_ROWS), weights[0], weights[-1], *(_rows(o, STORED_ROWS) for o in outs)]
    _launch(variant, maps, offsets, sources, a, (a.shape[1], width), bias, activation)


def multiply_and_differentiate(
    dy: Tensor,
    down: Tensor,
    offsets: Tensor,
    sources: Tensor,
    scales: Tensor,
    pre: Tensor,
    activation: Activation,
    interleave: bool,
    d_pre: Tensor,
    scaled_hidden: Tensor,
) -> Tensor:
    along_k, (rows, parts, width) = down.stride(1) == 1, pre.shape
    dy, tokens = _sorted_if_wide(dy, sources, width)
    gathered = Operand.NEITHER if tokens is None else Operand.A
    variant = Variant(
        dy.dtype == torch.bfloat16,
        b_along_k=along_k,
        gathered=gathered,
        shared=shared_operand(gathered, rows // len(down), width, is_mean=True),
        activation=ACTIVATIONS.index(activation.name),
        pre_parts=parts,
        interleaved=interleave,
    )
    maps = [
        _rows(dy, LOADED_ROWS),
        *[_stack(down.mT if along_k else down, LOADED_ROWS)] * 2,
        _rows(scaled_hidden, STORED_ROWS),
        *(_rows(pre[:, part], LOADED_ROWS) for part in (0, -1)),
        *(_rows(part, STORED_ROWS) for part in d_pre.chunk(1 if interleave else parts, 1)),
    ]
    terms = scales.new_empty(ceil_div(width, TILE_WIDTH), rows)
    scaling = scales.data_ptr(), terms.data_ptr(), rows
    _launch(variant, maps, offsets, tokens, dy, (dy.shape[1], width), None, activation, scaling)
    return terms.sum(0)


def multiply_transposed(
    a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None, out: Tensor
) -> None:
    b, sources = _sorted_if_wide(b, sources, a.shape[1])
    source, gathered = b, Operand.B
    if out.stride(1) == 1:
        a, b, out, gathered = b, a, out.mT, Operand.A
    gathered = Operand.NEITHER if sources is None else gathered
    shared = shared_operand(gathered, a.shape[1], b.shape[1], is_mean=False)
    variant = Variant(a.dtype == torch.bfloat16, transposed=True, gathered=gathered, shared=shared)
    maps = [_rows(a, LOADED_ROWS), *[_rows(b, LOADED_ROWS)] * 2, _stack(out, STORED_ROWS)]
    _launch(variant, maps, offsets, sources, source, (a.shape[1], b.shape[1]), None, IDENTITY)


def _sorted_if_wide(
    rows: Tensor, sources: Tensor | None, width: int
) -> tuple[Tensor, Tensor | None]:
    """Gathers the rows beforehand, if the product would fetch each of them for very many tiles."""
    if sources is None or width < WIDE:
        return rows, sources
    out = rows.new_empty(len(sources), rows.shape[1])
    implementation(rows).combine(rows, sources[:, None], None, out)
    return out, None


def _stack(matrices: Tensor, box_rows: int) -> TensorMap:
    (groups, rows, columns), (group_stride, row_stride, _) = matrices.shape, matrices.stride()
    strides = 2 * row_stride, 2 * group_stride, 2 * group_stride
    return TensorMap(matrices.data_ptr(), (columns, rows, groups, 1), strides, box_rows)


def _rows(matrix: Tensor, box_rows: int) -> TensorMap:
    """Maps a matrix as `clipped` in tiles.cuh reads it.

    Triton's ragged descriptors showed the way.
    """
    (rows, columns), stride = matrix.shape, 2 * matrix.stride(0)
    sizes = columns, MAP_ROWS, rows + 1, MAP_ROWS + 1
    strides = stride, stride, 2**64 // MAP_ROWS - stride
    return TensorMap(matrix.data_ptr(), sizes, strides, box_rows)


def _launch(
    variant: Variant,
    maps: list[TensorMap],
    offsets: Tensor,
    sources: Tensor | None,
    gathered: Tensor,
    widths: tuple[int, int],
    bias: Tensor | None,
    activation: Activation,
    scaling: tuple[int, int, int] = (0, 0, 0),
) -> None:
    card = card_of(gathered)
    assert card
    values = (
        offsets.data_ptr(),
        0 if sources is None else sources.data_ptr(),
        gathered.data_ptr(),
        2 * gathered.stride(0),
        *((0, 0, 0, 0) if bias is None else (bias.data_ptr(), *bias.stride())),
        *scaling,
        len(offsets) - 1,
        *widths,
        activation.alpha,
        activation.limit,
    )
    kernel = card.kernel(variant.source(), "grouped")
    with torch.cuda.device_of(gathered):
        arguments = _ARGUMENTS.pack(*map(card.encode, maps), *[b""] * (_MAPS - len(maps)), *values)
        kernel.launch(card.multiprocessors // 2 * 2, THREADS, arguments, shared=SHARED_BYTES)
