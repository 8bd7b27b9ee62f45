"""The structures of structs.cuh, and the numbers that their fields take."""

import enum
import functools

from ....runtime.structs import Struct, read_struct
from ...options import MAX_DRAFTS
from ...reference.drafting import LONGEST_MATCH
from ..config import ROOT, STEP_ROWS, Shape
from ..weights.matrix import MatrixArgument

# The kinds of guess: lookup's by the length of their match, those that a grammar forces, and a
# learned drafter's by how far ahead they are.
FORCED, LEARNED = LONGEST_MATCH, LONGEST_MATCH + 1
KINDS = LEARNED + MAX_DRAFTS

HEADER = ROOT / "decode/structs.cuh"
Control = read_struct(HEADER, "Control")
Proposal = read_struct(HEADER, "Proposal", STEP_ROWS=STEP_ROWS)
Drafting = read_struct(HEADER, "Drafting", Proposal, STEP_ROWS=STEP_ROWS, KINDS=KINDS)
PhaseArgument = read_struct(HEADER, "Phase", MatrixArgument)


class Mark(enum.IntEnum):
    """A block leaves a time stamp at each of these moments of a phase."""

    WAITING = 0
    WORKING = 1
    DONE = 2


class Flag(enum.IntFlag):
    SPARSE = enum.auto()  # a product with the chosen experts
    SUMS_EXPERTS = enum.auto()
    UNNORMED = enum.auto()  # a product that neither follows a norm nor adds to the residual
    BORROWS = enum.auto()
    SECOND_VARIANT = enum.auto()
    ASIDE = enum.auto()  # a product that is stored there
    HAS_FACTORS = enum.auto()  # a router's, for each expert
    TWO_BRANCHES = enum.auto()  # meet in a join
    THREE_NORMS = enum.auto()  # follow a join
    RESTARTS = enum.auto()
    OWN_EPSILON = enum.auto()  # a drafter's
    SKIPS_FIRST = enum.auto()
    OF_BLOCK = enum.auto()
    SEES_AHEAD = enum.auto()
    FROM_LAST = enum.auto()  # a product's workers are counted from the last block
    EARLY = enum.auto()
    READS_NEW_NORM = enum.auto()  # which the phase before has written
    TWIN = enum.auto()  # the normed residual that it reads or writes is that one


def step_struct(shape: Shape) -> type[Struct]:
    row = read_struct(HEADER, "Row", VARIANTS=len(shape.variants))
    return read_struct(HEADER, "Step", row, STEP_ROWS=STEP_ROWS)


@functools.cache
def arguments_struct(phases: int) -> type[Struct]:
    return read_struct(HEADER, "Arguments", PhaseArgument, PHASES=phases)
