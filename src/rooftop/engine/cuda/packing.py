"""Checkpoint tensors to the kernel's layout, a few megabytes at a time.

A packed matrix is [slab][tile][columns / 8][TILE][8]. The innermost 8 x 8 is what tensor cores
load, a (slab, tile) is one bulk copy, and the tiles that all blocks read at one moment are
neighbours in memory. Nothing here depends on the number of blocks.
"""

from dataclasses import dataclass

import torch

from ...runtime.progress import with_progress
from ..checkpoint import Weights
from ..program import Kind, Phase, Program, Stored
from .shape import SLAB, STRIP, TILE, Shape, round_up

BLOCK_ELEMENTS = 1 << 24  # converted and moved at a time


@dataclass(frozen=True)
class Packed:
    """One phase's operands. Vectors are float32."""

    matrix: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    gain: torch.Tensor | None = None


def padded_size(phase: Phase, shape: Shape) -> tuple[int, int]:
    """Rows and columns."""
    rows, columns = sum(w.shape[0] for w in phase.weights), phase.weights[0].shape[1]
    if phase.kind is Kind.QKV:
        rows = shape.qkv_width
    elif phase.kind is Kind.ATTENTION_OUT:
        columns = shape.attended_width
    return round_up(rows, TILE), round_up(columns, STRIP)


def matrix_elements(program: Program, shape: Shape) -> dict[tuple[Stored, ...], int]:
    """A tied output layer counts once."""
    sizes = {phase.weights: padded_size(phase, shape) for phase in program.phases if phase.weights}
    return {weights: rows * columns for weights, (rows, columns) in sizes.items()}


def pack(program: Program, weights: Weights, shape: Shape, device: torch.device) -> list[Packed]:
    sizes = matrix_elements(program, shape)
    arena = torch.zeros(sum(sizes.values()), dtype=torch.bfloat16, device=device)
    matrices = dict(zip(sizes, arena.split(list(sizes.values())), strict=True))
    filled = set()

    def vector(parts: tuple[Stored, ...], places: list[torch.Tensor], size: int) -> torch.Tensor:
        packed = torch.zeros(size, dtype=torch.float32, device=device)
        for part, at in zip(parts, places, strict=True):
            packed[at] = weights[part.name].to(device, torch.float32)
        return packed

    def pack_phase(number: int, phase: Phase) -> Packed:
        if phase.kind is Kind.ATTENTION and phase.norms:
            both = _head_places(2 * shape.head_size, shape, device, paired=True)
            return Packed(gain=vector(phase.norms, list(both.chunk(2)), 2 * shape.head_width))
        if not phase.weights:
            return Packed()
        rows, columns = padded_size(phase, shape)
        matrix, places = matrices[phase.weights], _row_places(phase, shape, device)
        if phase.weights not in filled:
            filled.add(phase.weights)
            for part, at in zip(phase.weights, places, strict=True):
                column_places = _column_places(phase, shape, device)
                _scatter(matrix, columns, weights[part.name], at, column_places)
        bias = vector(phase.biases, places, rows) if phase.biases else None
        gain = None
        if phase.kind in (Kind.EMBED, Kind.ATTENTION_OUT, Kind.DOWN):
            # Whoever writes the residual applies the gain of the norm that reads it.
            everywhere = [torch.arange(shape.hidden, device=device)]
            gain = vector(program.phases[number + 1].norms, everywhere, shape.hidden_width)
        return Packed(matrix, bias, gain)

    return [pack_phase(*item) for item in enumerate(with_progress(program.phases, "Loading"))]


def _head_places(size: int, shape: Shape, device: torch.device, paired: bool) -> torch.Tensor:
    """Pads each head. Pairing makes the dimensions that RoPE turns together neighbours."""
    index = torch.arange(size, device=device)
    head, within, half = index // shape.head_size, index % shape.head_size, shape.head_size // 2
    return head * shape.head_width + (within % half * 2 + within // half if paired else within)


def _row_places(phase: Phase, shape: Shape, device: torch.device) -> list[torch.Tensor]:
    sizes = [weight.shape[0] for weight in phase.weights]
    if phase.kind is Kind.QKV:
        paired, plain = (_head_places(sum(sizes), shape, device, p) for p in (True, False))
        return [*paired.split(sizes)[:2], plain.split(sizes)[2]]
    # Rows of the parts alternate, which puts each gate beside its up.
    return [torch.arange(n, device=device) * len(sizes) + part for part, n in enumerate(sizes)]


def _column_places(phase: Phase, shape: Shape, device: torch.device) -> torch.Tensor | slice:
    columns = phase.weights[0].shape[1]
    if phase.kind is Kind.ATTENTION_OUT:
        return _head_places(columns, shape, device, paired=False)
    return slice(columns)


def _scatter(
    matrix: torch.Tensor,
    columns: int,
    source: torch.Tensor,
    row_places: torch.Tensor,
    column_places: torch.Tensor | slice,
) -> None:
    tiles = len(matrix) // (columns * TILE)
    slabs = [slab.view(tiles, -1, TILE, 8) for slab in matrix.split(tiles * TILE * SLAB)]
    step = max(1, BLOCK_ELEMENTS // columns)
    for block, places in zip(source.split(step), row_places.split(step), strict=True):
        padded = matrix.new_zeros(len(block), columns)
        padded[:, column_places] = block.to(matrix.device).to(matrix.dtype)
        tile, row = places // TILE, places % TILE
        for slab, part in zip(slabs, padded.split(SLAB, 1), strict=True):
            slab[tile, :, row] = part.unflatten(1, (-1, 8))
