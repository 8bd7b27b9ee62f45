"""The host's side of gemm_stages.cuh: which sizes of piece fit, and where their stages lie."""

import itertools

from ....runtime.card import Card
from ...weights.formats import BF16, Format
from ..config import PIECE_ROWS, STRIP, round_up
from ..weights.matrix import unit_bytes

BLOCK_TILES = 16
CONSUMERS = 256
PORTABLE_PIECE_ROWS = 32, 64
SUM_REGISTERS = 192  # of a lane, which has two sums for every two tokens
MOST_STAGES = 8
BARRIER_BYTES = 16  # of a stage


def unit_stride(format: Format) -> int:
    """A copy to half a sector is a third slower. In bf16, two units' even rows fill the banks."""
    return round_up(unit_bytes(format), 32) + 64 * (format == BF16)


def rings_for(tokens: int) -> int:
    """Pieces that park sums have too little room for one."""
    return 1 if tokens <= SUM_REGISTERS else 2


def parked_sums(format: Format, tokens: int) -> int:
    """Counts those of a lane. Parking them takes registers too, which unpacking does not leave."""
    return tokens - SUM_REGISTERS + 8 * (format != BF16) if rings_for(tokens) == 2 else 0


def shared_places(format: Format, tokens: int, card: Card) -> tuple[int, dict[str, object]]:
    """Returns the stages of the shorter ring, and the fields that lay shared memory out."""
    half, strip = STRIP * tokens, BLOCK_TILES * unit_stride(format)
    parked = 4 * CONSUMERS * parked_sums(format, tokens)
    room = card.shared_bytes - parked - 2 * MOST_STAGES * BARRIER_BYTES
    if rings_for(tokens) == 1:
        inputs = weights = min(MOST_STAGES, room // (2 * half + strip))
        halves = 2 * inputs
    else:  # both reach about equally far ahead
        inputs = halves = min(MOST_STAGES, 2 * room // (2 * half + strip))
        weights = min(MOST_STAGES, (room - halves * half) // strip)
    sizes = halves * half, weights * strip, parked, inputs * BARRIER_BYTES, weights * BARRIER_BYTES
    units, parked, *barriers = itertools.accumulate(sizes)
    return min(inputs, weights), {"units": units, "parked": parked, "barriers": tuple(barriers)}


def tokens_for(format: Format, card: Card) -> list[int]:
    """Lists the sizes of piece that the registers allow, and that leave enough stages."""
    offered = PORTABLE_PIECE_ROWS if card.is_portable else PIECE_ROWS
    stages = {tokens: shared_places(format, tokens, card)[0] for tokens in offered}
    sizes = [tokens for tokens in offered if stages[tokens] >= 2]
    fewest = 2 if card.is_portable else min(3, stages[32])  # of whole strips
    return [tokens for tokens in sizes if stages[tokens] >= fewest or rings_for(tokens) == 2]
