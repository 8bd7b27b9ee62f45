"""Which phases start early, and what is blanked for them. handover.cuh says how that works."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ...program import Attend, Buffer, Embed, Join, Phase, Place, Product, Recur
from ..config import TILE, Heads, round_up
from ..weights import layout
from .structs import Flag

PIECE_BYTES = 16
MOST_PIECES = 0xFFFF


class Handover(NamedTuple):
    """A hand-over leads into a phase."""

    flags: Flag
    blanked: int = 0


class Accesses(NamedTuple):
    """RESIDUAL stands for its normed copies, and is None for their twin."""

    reads: set[Buffer | None]
    writes: set[Buffer | None]


def plan_handovers(phases: Sequence[Phase]) -> list[Handover]:
    twins = _twins(phases)
    accesses = list(map(_accesses, phases, twins))
    plans = [Handover(Flag.TWIN if is_twin else Flag(0)) for is_twin in twins]
    for number in range(2, len(phases)):
        first, writer, reader = phases[number - 2 : number + 1]
        of_first, of_writer, own = accesses[number - 2 : number + 1]
        if not (of_first and of_writer and own and _can_check(reader)):
            continue
        if first.section is not reader.section:
            continue
        new, flags = own.reads & of_writer.writes, plans[number].flags | Flag.EARLY
        if not new:
            plans[number] = Handover(flags)
        elif not new & (of_first.reads | of_first.writes | of_writer.reads):
            if writer.writes is Buffer.RESIDUAL:
                flags |= Flag.READS_NEW_NORM
            if (pieces := _written_bytes(writer, reader) // PIECE_BYTES) <= MOST_PIECES:
                plans[number] = Handover(flags, pieces)
    return plans


def _twins(phases: Sequence[Phase]) -> list[bool]:
    """The twin goes from a mixer's output to the products that read that."""
    twins, is_twin = [False], False
    for before, phase in pairwise(phases):
        if phase.writes is Buffer.RESIDUAL:
            is_twin = isinstance(phase, Product) and isinstance(before, Attend | Recur)
        twins.append(
            is_twin
            and isinstance(phase, Product)
            and Buffer.RESIDUAL in (phase.reads, phase.writes)
        )
    return twins


def _accesses(phase: Phase, is_twin: bool) -> Accesses | None:
    """Returns None for the rare phases, whose neighbours then wait for the fence."""
    match phase:
        case Product(experts=experts):
            reads = {phase.reads}
            if experts and (not phase.sums_experts or experts.has_shared_aside):
                reads.add(Buffer.PRODUCTS)  # the router's
        case Attend() if not isinstance(phase, Place):
            reads = {Buffer.PRODUCTS}
        case Recur() | Join():
            reads = {Buffer.PRODUCTS, Buffer.ASIDE}
        case Embed():
            reads = set()
        case _:
            return None

    def named(buffers: set[Buffer]) -> set[Buffer | None]:
        return {None if is_twin and buffer is Buffer.RESIDUAL else buffer for buffer in buffers}

    return Accesses(named(reads), named({phase.writes}))


def _can_check(phase: Phase) -> bool:
    """Tells whether the phase looks for NaN in all that it reads early."""
    if isinstance(phase, Attend):
        return phase.mixer.norm != "projection"
    return isinstance(phase, Product)


def _written_bytes(writer: Phase, reader: Phase) -> int:
    """Counts those of a row, or of each of its experts. Padding beyond them is always zero."""
    if isinstance(writer, Attend):
        heads = Heads.of(writer.mixer)
        return 2 * heads.queries * heads.width
    if isinstance(writer, Product):
        columns = layout.written_columns(writer)
        if writer.writes is Buffer.PRODUCTS:
            return 4 * columns
        is_of_experts = writer.writes is Buffer.GATED and writer.experts
        return 2 * (layout.expert_columns(writer) if is_of_experts else columns)
    assert isinstance(reader, Product)
    return 2 * round_up(reader.matrix.shape[1], TILE)
