"""Which of the checkpoint's rows and columns go where in a phase's matrix."""

import numpy as np
import numpy.typing as npt

from ....runtime.integers import ceil_div
from ...models import Attention
from ...program import Buffer, Epilogue, Product, Program, Reader, Section
from ...weights.formats import BF16, Format, Formats
from ..config import STRIP, TILE, WARPS, Heads, round_up

Places = npt.NDArray[np.int64]
MOST_FOLDED = 4


def held_format(phase: Reader, formats: Formats) -> Format:
    """Padded heads would move weights out of their groups, so those are held dequantised."""
    format = formats[phase.matrix.name]
    return BF16 if format.is_quantised and not isinstance(column_places(phase), slice) else format


def kernel_formats(program: Program, formats: Formats) -> list[Format]:
    """Lists the formats to compile for. A packed matrix may turn to bf16 at any update."""
    return sorted({BF16, *(held_format(phase, formats) for phase in program.matrices().values())})


def weight_bytes(program: Program, formats: Formats) -> int:
    return sum(held_format(p, formats).nbytes(*padded_size(p)) for p in program.matrices().values())


def taps_width(program: Program) -> int:
    readers = (phase for phase in program.products() if phase.reads is Buffer.TAPS)
    return max((padded_size(phase)[1] for phase in readers), default=0)


def experts_in(phase: Reader) -> int:
    return phase.experts.count if isinstance(phase, Product) and phase.experts else 1


def parts_a_column(phase: Product) -> int:
    """Counts the outputs of a product that make one column of what it writes."""
    return 2 if phase.epilogue is Epilogue.GATE else 1


def fold_of(phase: Reader) -> int:
    """Counts the tiles of a Markov head that are multiplied as one. learned.cuh says how."""
    if phase.section is not Section.MARKOV or not isinstance(phase, Product):
        return 1
    return max(1, min(MOST_FOLDED, WARPS // ceil_div(phase.matrix.shape[1], STRIP)))


def expert_rows(phase: Reader) -> int:
    """What feeds another product is padded to its strips, so that it writes their zeros itself."""
    rows = phase.matrix.shape[0] // experts_in(phase)
    if mixer := _written_heads(phase):
        return rows // mixer.head_size * Heads.of(mixer).width
    if isinstance(phase, Product) and phase.writes is Buffer.GATED:
        return round_up(rows, parts_a_column(phase) * STRIP)
    return round_up(rows, fold_of(phase) * TILE)


def written_columns(phase: Product) -> int:
    """Counts the columns that a product writes for each row and expert."""
    return expert_rows(phase) // parts_a_column(phase)


def expert_columns(phase: Product) -> int:
    """Rounds those up to the slabs of the experts' second product, where two may share one.

    A lane holds the biases of only one.
    """
    columns, slab = written_columns(phase), WARPS * STRIP
    return slab // 2 if 2 * columns <= slab and not phase.biases else round_up(columns, slab)


def padded_size(phase: Reader) -> tuple[int, int]:
    mixer = _read_heads(phase)
    columns = Heads.of(mixer).attended_width if mixer else phase.matrix.shape[1]
    return experts_in(phase) * expert_rows(phase), round_up(columns, STRIP)


def row_multiple(phase: Reader) -> int:
    """Rows change their order only within groups of this many."""
    return Heads.of(mixer).width if (mixer := _written_heads(phase)) else TILE


def row_places(phase: Reader) -> list[Places]:
    """Returns the places of the rows of each part of the matrix."""
    sizes = [part.shape[0] for part in phase.matrix.parts]
    if mixer := _written_heads(phase):
        edges = np.cumsum(sizes)[:-1]
        paired, plain = (np.split(head_places(mixer, sum(sizes), p), edges) for p in (True, False))
        if mixer.is_gated:  # RoPE leaves alone the gates that follow each query
            is_gate = np.arange(sizes[0]) // mixer.head_size % 2 == 1
            paired[0] = np.where(is_gate, plain[0], paired[0])
        return paired[:2] + plain[2:]
    if experts_in(phase) == 1 and not (isinstance(phase, Product) and parts_a_column(phase) == 2):
        return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    # Rows of an expert's parts alternate, which puts each gate beside its up.
    parts, rows = len(sizes) // experts_in(phase), expert_rows(phase)
    return [np.arange(size) * parts + i % parts + i // parts * rows for i, size in enumerate(sizes)]


def column_places(phase: Reader) -> Places | slice:
    columns, mixer = phase.matrix.shape[1], _read_heads(phase)
    if mixer and mixer.head_size < Heads.of(mixer).width:
        return head_places(mixer, columns, paired=False)
    return slice(columns)


def head_places(mixer: Attention, size: int, paired: bool) -> Places:
    """Pads each head. Pairing makes the dimensions that RoPE turns together neighbours."""
    head, within = np.divmod(np.arange(size), mixer.head_size)
    if paired and (rope := mixer.rope):
        half = rope.size // 2
        within = np.where(within < rope.size, within % half * 2 + within // half, within)
    places: Places = head * Heads.of(mixer).width + within
    return places


def _written_heads(phase: Reader) -> Attention | None:
    return phase.mixer if isinstance(phase, Product) and phase.reads is Buffer.RESIDUAL else None


def _read_heads(phase: Reader) -> Attention | None:
    return phase.mixer if isinstance(phase, Product) and phase.reads is Buffer.ATTENDED else None
