"""Which of the checkpoint's rows and columns go where in each phase's matrix and vectors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...runtime.progress import with_progress
from ..checkpoint import Weights
from ..program import Kind, Phase, Program, Stored
from .matrix import Format, Matrix
from .shape import STRIP, TILE, Shape, round_up

WRITES_RESIDUAL = Kind.EMBED, Kind.ATTENTION_OUT, Kind.DOWN


@dataclass(frozen=True)
class Operands:
    """Of one phase. Vectors are float32."""

    matrix: Matrix | None = None
    bias: Tensor | None = None
    gain: Tensor | None = None


def padded_size(phase: Phase, shape: Shape) -> tuple[int, int]:
    """Rows and columns."""
    rows, columns = sum(w.shape[0] for w in phase.weights), phase.weights[0].shape[1]
    if phase.kind is Kind.QKV:
        rows = shape.qkv_width
    elif phase.kind is Kind.ATTENTION_OUT:
        columns = shape.attended_width
    return round_up(rows, TILE), round_up(columns, STRIP)


def matrix_phases(program: Program) -> list[Phase]:
    """One for each matrix: a tied output layer counts once."""
    return list({phase.weights: phase for phase in program.phases if phase.weights}.values())


def allocate(
    program: Program, shape: Shape, format: Format, device: torch.device
) -> list[Operands]:
    """All at once, so that no temporary of the filling lies between them."""
    matrices: dict[tuple[Stored, ...], Matrix] = {}
    for phase in matrix_phases(program):
        rows, columns = padded_size(phase, shape)
        padding = torch.ones(columns, dtype=torch.bool)
        padding[_column_places(phase, shape)] = False
        matrices[phase.weights] = Matrix(rows, padding.to(device), format, shape.head_width)

    def vector(size: int) -> Tensor | None:
        return torch.zeros(size, dtype=torch.float32, device=device) if size else None

    def operands_of(phase: Phase) -> Operands:
        matrix = matrices.get(phase.weights)
        if matrix is None:
            return Operands(gain=vector(len(phase.norms) * shape.head_width))
        gain = vector(shape.hidden_width if phase.kind in WRITES_RESIDUAL else 0)
        return Operands(matrix, vector(matrix.rows if phase.biases else 0), gain)

    return list(map(operands_of, program.phases))


def fill(program: Program, shape: Shape, operands: list[Operands], weights: Weights) -> None:
    """What `weights` lacks stays as it is."""

    def fill_vector(vector: Tensor, parts: tuple[Stored, ...], places: list[Tensor]) -> None:
        for part, at in zip(parts, places, strict=True):
            if part.name in weights:
                vector[at] = weights[part.name].to(vector.device, vector.dtype)

    filled = set()
    for number, phase in enumerate(with_progress(program.phases, "Loading")):
        matrix, bias, gain = operands[number].matrix, operands[number].bias, operands[number].gain
        if matrix is not None and matrix not in filled:
            filled.add(matrix)
            _fill_matrix(matrix, phase, shape, weights)
        if bias is not None:
            fill_vector(bias, phase.biases, _row_places(phase, shape))
        if gain is not None and phase.kind is Kind.ATTENTION:
            both = _head_places(2 * shape.head_size, shape, paired=True)
            fill_vector(gain, phase.norms, list(both.chunk(2)))
        elif gain is not None:  # whoever writes the residual applies the gain of its reader's norm
            fill_vector(gain, program.phases[number + 1].norms, [torch.arange(shape.hidden)])


def _fill_matrix(matrix: Matrix, phase: Phase, shape: Shape, weights: Weights) -> None:
    parts = zip(phase.weights, _row_places(phase, shape), strict=True)
    given = [(weights[part.name], places) for part, places in parts if part.name in weights]
    if not given:
        return
    device, columns = matrix.data.device, _column_places(phase, shape)
    for block in matrix.blocks():
        if len(given) == len(phase.weights):
            values = torch.zeros(len(block), matrix.columns, dtype=torch.bfloat16, device=device)
        else:
            values = matrix.read(block)
        for source, places in given:
            # Rows move only within a head, and blocks hold whole heads.
            first, end = (int((places < edge).sum()) for edge in (block.start, block.stop))
            rows = places[first:end] - block.start
            index = (rows, columns) if isinstance(columns, slice) else (rows[:, None], columns)
            values[index] = source[first:end].to(device).to(values.dtype)
        matrix.write(block, values)
    matrix.settle()


def _head_places(size: int, shape: Shape, paired: bool) -> Tensor:
    """Pads each head. Pairing makes the dimensions that RoPE turns together neighbours."""
    index = torch.arange(size)
    head, within, half = index // shape.head_size, index % shape.head_size, shape.head_size // 2
    return head * shape.head_width + (within % half * 2 + within // half if paired else within)


def _row_places(phase: Phase, shape: Shape) -> list[Tensor]:
    sizes = [weight.shape[0] for weight in phase.weights]
    if phase.kind is Kind.QKV:
        paired, plain = (_head_places(sum(sizes), shape, p) for p in (True, False))
        return [*paired.split(sizes)[:2], plain.split(sizes)[2]]
    # Rows of the parts alternate, which puts each gate beside its up.
    return [torch.arange(n) * len(sizes) + part for part, n in enumerate(sizes)]


def _column_places(phase: Phase, shape: Shape) -> Tensor | slice:
    columns = phase.weights[0].shape[1]
    if phase.kind is Kind.ATTENTION_OUT and shape.head_size < shape.head_width:
        return _head_places(columns, shape, paired=False)
    return slice(columns)
