"""The structures of sequences.cuh, and the sampler's constants."""

from ....runtime.structs import read_struct
from ...options import MAX_TOP_LOGPROBS
from ...program import FILTER_ROUNDS
from ...reference.sampling import NOT_FINITE
from ..config import MAX_VOCABULARY, ROOT, STEP_ROWS

DIGITS = 256  # of one round of a filter's radix selection
USE_AS_OUTPUT = 2
TOKEN_BITS = MAX_VOCABULARY.bit_length()
FROM_DRAFT = STEP_ROWS  # marks a token in the journal; a lower mark counts a step's drafts
TRAIL = STEP_ROWS  # no step gives a sequence more tokens
MASKED_DRAFTS = 7  # the most of a constrained sequence, since each has a mask in pinned memory
NO_MORE_MASKS = MASKED_DRAFTS + 1
LOGPROBS = {"raw": 1, "processed": 2}
CONSTANTS = {
    "ROUNDS": FILTER_ROUNDS,
    "DIGITS": DIGITS,
    "NOT_FINITE": NOT_FINITE,
    "MAX_TOP_LOGPROBS": MAX_TOP_LOGPROBS,
    "PEAKS": 32,
    "USE_AS_OUTPUT": USE_AS_OUTPUT,
    "TOKEN_BITS": TOKEN_BITS,
    "FROM_DRAFT": FROM_DRAFT,
    "TRAIL": TRAIL,
    "MASKED_DRAFTS": MASKED_DRAFTS,
    "NO_MORE_MASKS": NO_MORE_MASKS,
    **{f"{mode.upper()}_LOGPROBS": number for mode, number in LOGPROBS.items()},
}

HEADER = ROOT / "sampler/sequences.cuh"
Penalties = read_struct(HEADER, "Penalties")
MaskLine = read_struct(HEADER, "MaskLine", **CONSTANTS)
Adjustments = read_struct(HEADER, "Adjustments", Penalties, **CONSTANTS)
Sequence = read_struct(HEADER, "Sequence")
RowTotals = read_struct(HEADER, "RowTotals", **CONSTANTS)
