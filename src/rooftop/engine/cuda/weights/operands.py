"""A program's matrices and vectors on the card, and how they are filled from a checkpoint."""

import functools
from dataclasses import dataclass
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from ....runtime.progress import with_progress
from ...models.rope import Rope
from ...program import (
    Advance,
    Attend,
    Buffer,
    Embed,
    EmbedGuess,
    EmbedLayers,
    Guess,
    Join,
    Pair,
    Phase,
    Product,
    Program,
    Reader,
    Recur,
    Route,
    Sample,
    Settle,
    Tap,
    TensorSpec,
)
from ...weights.binding import Parts
from ...weights.formats import Coded, Format, Formats, as_quantised, as_tensor
from ..config import Heads, Shape
from . import layout
from .matrix import Matrix, Planes
from .pairs import records_of

Placed = list[tuple[TensorSpec, layout.Places]]


@dataclass(frozen=True)
class Vector:
    """Some float32 values are made of these parts, each at its places."""

    values: Tensor
    parts: Placed

    def fill(self, given: Parts) -> None:
        """A part that is shorter than its places repeats, as one gain serves all heads."""
        for part, places in self.parts:
            if part.name in given:
                values = as_tensor(given[part.name]).to(self.values).flatten()
                self.values[places] = values.repeat(len(places) // len(values))

    def data_ptr(self) -> int:
        return self.values.data_ptr()


class Operands:
    """All are allocated at once, so that no temporary of the filling lies between them.

    `vectors` and `gains` have an entry for each phase. decode/structs.cuh says what they hold.
    """

    def __init__(
        self, program: Program, shape: Shape, formats: Formats, context: int, device: torch.device
    ) -> None:
        self._program, self._shape, self._formats, self._device = program, shape, formats, device
        self.matrices = {name: self._matrix(phase) for name, phase in program.matrices().items()}
        self._rotaries = self._rotary_tables(context)
        self.vectors = list(map(self._own_vector, program.phases))
        self.gains = list(map(self._gain, program.phases))

    def fill(self, given: Parts) -> None:
        """What is not given stays as it is. A matrix that no longer packs well moves."""
        for name, phase in with_progress(list(self._program.matrices().items()), "Loading"):
            if any(part.name in given for part in phase.matrix.parts):
                _fill_matrix(self.matrices[name], phase, self._formats[name], given)
                self.matrices[name] = self.matrices[name].settled()
        for vector in filter(None, (*self.vectors, *self.gains)):
            vector.fill(given)

    def set_context(self, context: int) -> None:
        """Moves the rotary tables to ones with this many positions."""
        self._rotaries = self._rotary_tables(context)
        for number, phase in enumerate(self._program.phases):
            if isinstance(phase, Attend):
                self.vectors[number] = self._own_vector(phase)

    def _rotary_tables(self, context: int) -> dict[tuple[Rope | None, int], Tensor]:
        keys, further = rotaries(self._program), self._shape.overhang
        return {key: _rotary(*key, context, further).to(self._device) for key in keys}

    def _matrix(self, phase: Reader) -> Matrix:
        rows, columns = layout.padded_size(phase)
        padding = torch.ones(columns, dtype=torch.bool, device="cpu")
        padding[layout.column_places(phase)] = False
        format = layout.held_format(phase, self._formats)
        return Matrix(rows, padding.to(self._device), format, layout.row_multiple(phase))

    def _vector(self, size: int, parts: Placed, ones: slice = slice(0)) -> Vector:
        values = torch.zeros(size, dtype=torch.float32, device=self._device)
        values[ones] = 1
        return Vector(values, parts)

    def _own_vector(self, phase: Phase) -> Vector | None:
        match phase:
            case Product() if phase.biases:
                places = zip(phase.biases, layout.row_places(phase), strict=True)
                return self._vector(layout.padded_size(phase)[0], list(places))
            case Attend(mixer=mixer):
                return Vector(self._rotaries[mixer.rope, Heads.of(mixer).width], [])
            case Recur():  # as the kernels' DeltaVectors
                specs = phase.filters, phase.norm, phase.log_rate, phase.step_bias
                *starts, size = np.cumsum([0, *(np.prod(spec.shape) for spec in specs)]).tolist()
                return self._vector(
                    size, [p for pair in zip(starts, specs, strict=True) for p in _at(*pair)]
                )
            case EmbedLayers():
                return self._vector(self._shape.layer_embedding_width, _at(0, phase.norm))
            case Join():
                width, norms = self._shape.hidden_width, (phase.norm, *phase.branch_norms)
                stride = width + 2  # each norm has a factor after its padding
                parts = [p for n, norm in enumerate(norms) for p in _at(n * stride, norm)]
                parts += _at(width, phase.factor)
                return self._vector(len(norms) * stride, parts, ones=slice(width, None, stride))
            case Pair():
                width = self._shape.hidden_width
                parts = [p for n, norm in enumerate(phase.norms) for p in _at(n * width, norm)]
                return self._vector(len(phase.norms) * width, parts)
            case Guess():
                return self._vector(phase.logits, _at(0, phase.ids)) if phase.ids else None
            case Product() | Advance() | Embed() | Sample() | Settle() | Tap() | EmbedGuess():
                return None
            case _:
                assert_never(phase)

    def _gain(self, phase: Phase) -> Vector | None:
        if phase.writes is Buffer.RESIDUAL:
            width, ones = self._shape.hidden_width, slice(self._shape.model.hidden)
            norms = phase.next_norm, *(phase.further_norms if isinstance(phase, Join) else ())
            parts = [part for n, norm in enumerate(norms) for part in _at(n * width, norm)]
            return self._vector(len(norms) * width, parts, ones)
        if isinstance(phase, Route) and phase.factors:
            return self._vector(phase.among.count, _at(0, phase.factors))
        if isinstance(phase, Attend) and phase.sinks:
            return self._vector(phase.mixer.heads, _at(0, phase.sinks))
        if isinstance(phase, Attend) and phase.norms:
            mixer = phase.mixer
            count = mixer.heads + mixer.kv_heads
            both = layout.head_places(mixer, count * mixer.head_size, paired=True)
            places = zip(phase.norms, np.split(both, [mixer.heads * mixer.head_size]), strict=False)
            return self._vector(count * Heads.of(mixer).width, list(places))
        return None


def rotaries(program: Program) -> list[tuple[Rope | None, int]]:
    """Lists the RoPE and the heads' width of each rotary table."""
    mixers = program.model.attentions.values()
    return list(dict.fromkeys((mixer.rope, Heads.of(mixer).width) for mixer in mixers))


def _at(start: int, part: TensorSpec | None) -> Placed:
    return [(part, start + np.arange(np.prod(part.shape)))] if part else []


def _rotary(rope: Rope | None, width: int, context: int, further: int) -> Tensor:
    """Pairs that RoPE leaves alone turn by nothing. The `further` positions change no others."""
    table = torch.tensor([1, 0], dtype=torch.float32, device="cpu")
    table = table.repeat(context + further, width // 2, 1)
    if rope and further:
        table[:, : rope.size // 2] = rope.table(context + further)
    if rope:
        table[:context, : rope.size // 2] = rope.table(context)
    return table


def _fill_matrix(matrix: Matrix, phase: Reader, format: Format, given: Parts) -> None:
    placed = zip(phase.matrix.parts, layout.row_places(phase), strict=True)
    parts = [
        (p.name, places, places.min(), places.max()) for p, places in placed if p.name in given
    ]
    device, columns = matrix.data.device, layout.column_places(phase)

    @functools.lru_cache(3)  # the parts that a block and the next can share
    def source_of(name: str) -> Tensor | Coded:
        if matrix.format.is_quantised:
            return as_quantised(given[name], format, device)
        return as_tensor(given[name], format)

    def planes_of(name: str, rows: slice) -> Planes:
        source = source_of(name)[rows].to(device)
        return (source,) if isinstance(source, Tensor) else (source.codes, records_of(source))

    def filled(block: range) -> Planes:
        planes = (
            matrix.blank(block) if len(parts) == len(phase.matrix.parts) else matrix.read(block)
        )
        for name, places, lowest, highest in parts:
            if lowest >= block.stop or highest < block.start:
                continue
            first, end = (np.count_nonzero(places < edge) for edge in (block.start, block.stop))
            rows = torch.from_numpy(places[first:end] - block.start).to(device)
            for plane, source in zip(planes, planes_of(name, slice(first, end)), strict=True):
                values = source.to(plane.dtype)
                if isinstance(columns, slice):
                    plane[rows, : values.shape[1]] = values
                else:
                    plane[rows[:, None], columns] = values
        return planes

    matrix.write(filled)
