"""Each phase's matrix and vectors on the card, and how they are filled from a checkpoint."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ....runtime.progress import with_progress
from ...models.rope import Rope
from ...program import Kind, Phase, Program, Stored
from ...weights.binding import Bound
from ..config import Heads, Shape
from . import layout
from .matrix import QUANTISED, Format, Matrix, Planes


@dataclass(frozen=True)
class Operands:
    """Vectors are float32. `Phase` in arguments.cuh says what they hold."""

    matrix: Matrix | None = None
    vector: Tensor | None = None
    gain: Tensor | None = None


def writes_residual(phase: Phase) -> bool:
    """It then also applies the gain of the next phase's norm."""
    if phase.kind in (Kind.ATTENTION_OUT, Kind.DOWN):
        return not phase.to_branch
    return phase.kind in (Kind.EMBED, Kind.LAYER_EMBED, Kind.JOIN)


def allocate(
    program: Program, shape: Shape, plain: Format, context: int, device: torch.device
) -> list[Operands]:
    """All at once, so that no temporary of the filling lies between them."""
    matrices: dict[tuple[Stored, ...], Matrix] = {}
    for phase in layout.matrix_phases(program):
        rows, columns = layout.padded_size(phase)
        padding = torch.ones(columns, dtype=torch.bool, device="cpu")
        padding[layout.column_places(phase)] = False
        format, multiple = layout.format_of(phase, plain), layout.row_multiple(phase)
        matrices[phase.weights] = Matrix(rows, padding.to(device), format, multiple)

    def vector(size: int, ones: slice = slice(0)) -> Tensor:
        values = torch.zeros(size, dtype=torch.float32, device=device)
        values[ones] = 1
        return values

    @functools.cache
    def rotary(rope: Rope | None, width: int) -> Tensor:
        """Pairs that RoPE leaves alone turn by nothing."""
        table = torch.tensor([1.0, 0.0], dtype=torch.float32, device="cpu").repeat(
            context, width // 2, 1
        )
        if rope:
            table[:, : rope.size // 2] = rope.table(context)
        return table.to(device)

    def operands_of(phase: Phase) -> Operands:
        if phase.kind is Kind.ATTENTION and phase.attention:
            heads = Heads.of(phase.attention)
            gain = vector((heads.queries + heads.kv_heads) * heads.width) if phase.norms else None
            return Operands(vector=rotary(phase.attention.rope, heads.width), gain=gain)
        matrix, own = matrices.get(phase.weights), None
        if matrix and phase.biases:
            own = vector(matrix.rows)
        elif phase.kind is Kind.JOIN:
            own = vector(shape.hidden_width + 1, ones=slice(-1, None))  # the factor comes last
        elif phase.kind is Kind.LAYER_EMBED:
            own = vector(shape.own_width)
        gain = (
            vector(shape.hidden_width, slice(shape.model.hidden))
            if writes_residual(phase)
            else None
        )
        return Operands(matrix, own, gain)

    return list(map(operands_of, program.phases))


def fill(program: Program, operands: list[Operands], weights: Bound) -> None:
    """What `weights` lacks stays as it is."""

    def put(vector: Tensor, part: Stored, places: layout.Places | None = None) -> None:
        """A part that is shorter than its places repeats, as one gain serves all heads."""
        if part.name in weights:
            values = weights[part.name].to(vector.device, vector.dtype)
            places = np.arange(len(values)) if places is None else places
            vector[places] = values.repeat(len(places) // len(values))

    filled = set()
    for number, phase in enumerate(with_progress(program.phases, "Loading")):
        matrix, vector, gain = vars(operands[number]).values()
        if matrix is not None and matrix not in filled:
            filled.add(matrix)
            _fill_matrix(matrix, phase, weights)
        if phase.biases:
            for bias, places in zip(phase.biases, layout.row_places(phase), strict=True):
                put(vector, bias, places)
        if phase.kind in (Kind.JOIN, Kind.LAYER_EMBED):
            put(vector, phase.norms[0])
        if phase.factor:
            put(vector[-1:], phase.factor)
        if phase.kind is Kind.ATTENTION and (attention := phase.attention):
            size = (attention.heads + attention.kv_heads) * attention.head_size
            both = layout.head_places(phase, size, paired=True)
            split = np.split(both, [attention.heads * attention.head_size])
            for norm, places in zip(phase.norms, split, strict=False):
                put(gain, norm, places)
        elif writes_residual(phase):
            for norm in program.phases[number + 1].norms:
                put(gain, norm)


def _fill_matrix(matrix: Matrix, phase: Phase, weights: Bound) -> None:
    parts = zip(phase.weights, layout.row_places(phase), strict=True)
    given = [
        (w.name, places, places.min(), places.max()) for w, places in parts if w.name in weights
    ]
    device, columns = matrix.data.device, layout.column_places(phase)

    @functools.lru_cache(3)  # the parts that a block and the next can share
    def planes_of(name: str) -> Planes:
        if matrix.format not in QUANTISED:
            return (weights[name],)
        quantised = weights.quantised(name, device)
        return quantised.codes, quantised.scales

    for block in matrix.blocks():
        inside = [part for part in given if part[2] < block.stop and part[3] >= block.start]
        is_whole = len(given) == len(phase.weights)
        if not (inside or is_whole):
            continue
        planes = matrix.blank(block) if is_whole else matrix.read(block)
        for name, places, _, _ in inside:
            first, end = (np.count_nonzero(places < edge) for edge in (block.start, block.stop))
            rows = torch.from_numpy(places[first:end] - block.start).to(device)
            for plane, source in zip(planes, planes_of(name), strict=True):
                values = source[first:end].to(device).to(plane.dtype)
                if isinstance(columns, slice):
                    plane[rows, : values.shape[1]] = values
                else:
                    plane[rows[:, None], columns] = values
        matrix.write(block, planes)
    matrix.settle()
