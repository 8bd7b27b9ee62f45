"""The bytes that a program holds, and that a step of it reads, without any executor's padding.

`bf16_bits` is what a bf16 weight takes, which is less where the kernel packs it.
"""

import math

from ..models.quantisation import BITS, BLOCK
from . import Kind, Phase, Program

TABLES = (Kind.EMBED, Kind.LAYER_EMBED)  # of which a token reads one row


def weight_bytes(program: Program, bf16_bits: float = 16) -> int:
    """Of the matrices. A tied output layer counts once."""
    return sum(
        {phase.weights: _matrix_bytes(phase, bf16_bits) for phase in program.phases}.values()
    )


def token_bytes(program: Program, context: int, bf16_bits: float = 16) -> int:
    """What decoding one token of one sequence must read, with `context` positions in sight."""

    def read_by(phase: Phase) -> int:
        if phase.kind is Kind.ATTENTION and (attention := phase.attention):
            return 2 * attention.kv_elements() * min(context, attention.window or context)
        if phase.kind in TABLES:
            return _matrix_bytes(phase, bf16_bits) // program.model.vocabulary
        if experts := phase.stacked:
            return _matrix_bytes(phase, bf16_bits) // experts.count * experts.chosen
        return _matrix_bytes(phase, bf16_bits)

    return sum(map(read_by, program.phases))


def token_products(program: Program) -> int:
    """The weights that each token of a prompt is multiplied by."""

    def of(phase: Phase) -> int:
        weights = sum(math.prod(weight.shape) for weight in phase.weights)
        if experts := phase.stacked:
            return weights // experts.count * experts.chosen
        return weights

    return sum(of(phase) for phase in program.phases if phase.kind not in (*TABLES, Kind.HEAD))


def _matrix_bytes(phase: Phase, bf16_bits: float) -> int:
    if not phase.weights:
        return 0
    rows, columns = sum(weight.shape[0] for weight in phase.weights), phase.weights[0].shape[1]
    if phase.format == "bf16":
        return math.ceil(rows * columns * bf16_bits / 8)
    scales = math.ceil(columns / BLOCK[phase.format])
    return rows * (math.ceil(columns * BITS[phase.format] / 8) + 4 * scales)
