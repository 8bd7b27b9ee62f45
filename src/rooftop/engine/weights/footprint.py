"""The bytes that a program holds, and that a step of it reads, without any executor's padding."""

import math

from ..program import Attend, Buffer, Embed, EmbedLayers, Phase, Product, Program, Recur
from .formats import Formats


def weight_bytes(program: Program, formats: Formats) -> int:
    """Counts the matrices, and a tied output layer once."""
    return sum(formats[name].nbytes(*p.matrix.shape) for name, p in program.matrices().items())


def token_bytes(program: Program, formats: Formats, context: int) -> int:
    """Counts what one token of one sequence must read, with `context` positions in sight."""

    def read_by(phase: Phase) -> int:
        match phase:
            case Attend(mixer=mixer):
                return mixer.kv_bytes * min(context, mixer.window or context)
            case Recur(mixer=recurrent):
                return 2 * recurrent.state_bytes  # and writes
            case Embed(matrix=table) | EmbedLayers(matrix=table):
                return formats[table.name].nbytes(1, table.shape[1])
            case Product():
                return formats[phase.matrix.name].nbytes(*_used_shape(phase))
        return 0

    return sum(map(read_by, program.phases))


def token_products(program: Program) -> int:
    """Counts the weights that each token of a prompt is multiplied by."""
    in_layers = (phase for phase in program.products() if phase.writes is not Buffer.LOGITS)
    return sum(math.prod(_used_shape(phase)) for phase in in_layers)


def _used_shape(phase: Product) -> tuple[int, int]:
    (rows, columns), experts = phase.matrix.shape, phase.experts
    return rows // experts.count * experts.chosen if experts else rows, columns
