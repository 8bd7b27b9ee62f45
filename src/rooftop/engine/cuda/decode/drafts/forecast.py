"""The host's side of the drafts: their constants, and what gain.cuh expects before it measures."""

import torch

from .....runtime.compiler import Constant
from ....options import MAX_DRAFTS
from ....program import Attend, Guess, Program, Section
from ....reference.drafting import LONGEST_MATCH, SEARCHED_TOKENS
from ...config import STEP_ROWS, Shape, constants_of
from ...weights import layout
from ..structs import FORCED, KINDS, LEARNED, Drafting

HEAD_GUESSES = 7  # each from the one before
FIRST_TRIES = 16
LEARNED_CHANCE = 0.75
DRAFTER_STEP_COSTS = 0.1, 0.02
DENSE_ROW_COST, SPARSE_ROW_COST = 0.02, 0.35  # a further row brings further experts


def drafting_constants(program: Program, shape: Shape) -> dict[str, Constant]:
    block, phases = shape.block_drafter, program.phases
    first_guess = int(bool(block and not block.from_anchor))
    guesses = block.rows - first_guess if block else HEAD_GUESSES * bool(program.model.learned)
    of_block = {
        shape.variant_of(p.mixer) for p in phases if isinstance(p, Attend) and p.is_of_block
    }
    return {
        **constants_of(Section),
        "SECTION_ENDS": tuple(sum(phase.section <= each for phase in phases) for each in Section),
        "MOST_GUESSES": min(guesses, MAX_DRAFTS),
        "FIRST_GUESS": first_guess,
        "BLOCK_ROWS": block.rows if block else 0,
        "BLOCK_VARIANTS": sum(1 << variant for variant in of_block),
        "MASK_TOKEN": block.mask_token if block else 0,
        "MARKOV_RANK": block.markov_rank if block else 0,
        "MARKOV_FOLD": max(map(layout.fold_of, program.products())),
        "DRAFTER_LOGITS": max((p.logits for p in phases if isinstance(p, Guess)), default=0),
        "TAPS_WIDTH": layout.taps_width(program),
        "LEARNED": LEARNED,
        "MOST_DRAFTS": shape.most_drafts,
        "TOKENS_VARIANT": shape.tokens_variant,
        "LONGEST_MATCH": LONGEST_MATCH,
        "SEARCHED_TOKENS": SEARCHED_TOKENS,
        "FORCED": FORCED,
        "KINDS": KINDS,
    }


def first_forecast(program: Program) -> torch.Tensor:
    """Returns the bytes of a `Drafting` in which longer matches are likelier to go on."""
    chances = [length / (length + 2) for length in range(1, LONGEST_MATCH + 1)]
    chances += [1] + [LEARNED_CHANCE] * MAX_DRAFTS
    cost = SPARSE_ROW_COST if any(p.experts for p in program.products()) else DENSE_ROW_COST
    drafting = Drafting()
    drafting.tries[:] = [FIRST_TRIES] * KINDS
    drafting.hits[:] = [round(FIRST_TRIES * chance) for chance in chances]
    drafting.row_costs[:] = [max(cost / rows, DENSE_ROW_COST) for rows in range(1, STEP_ROWS + 1)]
    drafting.step_costs[:] = DRAFTER_STEP_COSTS
    return torch.frombuffer(bytearray(drafting), dtype=torch.uint8)
