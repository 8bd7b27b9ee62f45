"""Which of the checkpoint's rows and columns go where in a phase's matrix, and in which format."""

import numpy as np
import numpy.typing as npt

from ...options import WeightFormat
from ...program import Kind, Phase, Program
from ..config import STRIP, TILE, Heads, round_up
from .matrix import Format, matrix_bytes

Places = npt.NDArray[np.int64]

PACKS_ABOVE_HIDDEN = 1024


def choose_format(program: Program, asked: WeightFormat) -> Format:
    """For the matrices that are not quantised. Packing pays where a step is bound by its bytes."""
    is_large = program.model.hidden > PACKS_ABOVE_HIDDEN
    return Format.PACKED if asked == "packed" or (asked != "bf16" and is_large) else Format.BF16


def format_of(phase: Phase, plain: Format) -> Format:
    """Padded heads would move weights out of their blocks, so those are held dequantised."""
    if phase.format == "bf16" or not isinstance(column_places(phase), slice):
        return plain
    return Format[phase.format.upper()]


def formats_in(program: Program, plain: Format) -> set[Format]:
    """A packed matrix may turn to bf16 at any update."""
    return {Format.BF16} | {format_of(phase, plain) for phase in matrix_phases(program)}


def matrix_phases(program: Program) -> list[Phase]:
    """One for each matrix: a tied output layer counts once."""
    return list({phase.weights: phase for phase in program.phases if phase.weights}.values())


def weight_bytes(program: Program, plain: Format) -> int:
    return sum(matrix_bytes(*padded_size(p), format_of(p, plain)) for p in matrix_phases(program))


def experts_in(phase: Phase) -> int:
    """That are stacked in its matrix."""
    return phase.stacked.count if phase.stacked else 1


def expert_rows(phase: Phase) -> int:
    """What feeds another product is padded to its strips, so that it writes their zeros itself."""
    rows = sum(
        weight.shape[0] for weight in phase.weights[: len(phase.weights) // experts_in(phase)]
    )
    if phase.kind is Kind.QKV:
        return rows // _heads(phase).head_size * _heads(phase).width
    return round_up(rows, {Kind.GATE_UP: 2 * STRIP, Kind.LAYER_GATE: STRIP}.get(phase.kind, TILE))


def padded_size(phase: Phase) -> tuple[int, int]:
    """Rows and columns."""
    is_attended = phase.kind is Kind.ATTENTION_OUT
    columns = _heads(phase).attended_width if is_attended else phase.weights[0].shape[1]
    return experts_in(phase) * expert_rows(phase), round_up(columns, STRIP)


def row_multiple(phase: Phase) -> int:
    """Rows change their order only within groups of this many."""
    return _heads(phase).width if phase.kind is Kind.QKV else TILE


def row_places(phase: Phase) -> list[Places]:
    """For each of its weights."""
    sizes = [weight.shape[0] for weight in phase.weights]
    if phase.kind is Kind.QKV:
        edges = np.cumsum(sizes)[:-1]
        paired, plain = (np.split(head_places(phase, sum(sizes), p), edges) for p in (True, False))
        return paired[:2] + plain[2:]
    # Rows of an expert's parts alternate, which puts each gate beside its up.
    parts, rows = len(sizes) // experts_in(phase), expert_rows(phase)
    return [np.arange(size) * parts + i % parts + i // parts * rows for i, size in enumerate(sizes)]


def column_places(phase: Phase) -> Places | slice:
    columns = phase.weights[0].shape[1]
    if phase.kind is Kind.ATTENTION_OUT and _heads(phase).head_size < _heads(phase).width:
        return head_places(phase, columns, paired=False)
    return slice(columns)


def head_places(phase: Phase, size: int, paired: bool) -> Places:
    """Pads each head. Pairing makes the dimensions that RoPE turns together neighbours."""
    heads, rope = _heads(phase), phase.attention and phase.attention.rope
    head, within = np.divmod(np.arange(size), heads.head_size)
    if paired and rope:
        half = rope.size // 2
        within = np.where(within < rope.size, within % half * 2 + within // half, within)
    places: Places = head * heads.width + within
    return places


def _heads(phase: Phase) -> Heads:
    assert phase.attention
    return Heads.of(phase.attention)
