// The steps of a learned drafter, which come between two of the model's until every draft that has a row is known.
// A lane stands for a sequence.
//
// A head takes one step for each guess. A block drafter takes one for a whole block, and then one of MARKOV for each guess if it has that.
//
// A Markov head's matrix is so narrow that most warps would have no strip. So MARKOV_FOLD neighbouring tiles pass for
// one wide tile, and a sequence has as many rows. Each has its embedding against one of those tiles, and zeros elsewhere.
#pragma once
#include "decode/handover.cuh"

constexpr int DRAFTER_ROWS = BLOCK_ROWS ? BLOCK_ROWS : 1;  // of a sequence
constexpr bool GUESSES_AT_ONCE = BLOCK_ROWS && !MARKOV_RANK;

__device__ inline void take_guesses(const Arguments& args, const Sequence& mine, Proposal& proposal) {
  if (proposal.row < 0 || (MARKOV_RANK && step_section() == DRAFTER)) return;
#pragma unroll
  for (int i = 0; i < (GUESSES_AT_ONCE ? MOST_GUESSES : 1); ++i) {
    const int position = mine.length + proposal.count, guess = token_of(__ldcg(&args.totals[proposal.row + (GUESSES_AT_ONCE ? FIRST_GUESS + i : 0)].drawn));
    proposal.tokens[proposal.count++] = mine.script && position < mine.limit ? mine.script[position] : guess;
  }
}

// Returns false, having planned nothing, once no sequence lacks a guess.
__device__ inline bool plan_guesses(const Arguments& args, const Sequence& mine, Proposal& proposal) {
  const int lane = lane_id();
  const bool lacks = lane < STEP_ROWS && mine.drafts > proposal.count;
  const u32 lacking = __ballot_sync(ALL_LANES, lacks), chaining = __ballot_sync(ALL_LANES, MARKOV_RANK && lacks && proposal.block_row >= 0);
  if (!lacking) return false;

  // Blocks whose logits are there go first, since the next ones will overwrite them.
  const u32 wanting = chaining ? chaining : lacking;
  const int each = chaining ? MARKOV_FOLD : DRAFTER_ROWS, first = __popc(wanting & (1u << lane) - 1) * each;
  const bool goes = wanting >> lane & 1 && first + each <= STEP_ROWS;
  Step& step = *args.step;
#pragma unroll 1
  for (int i = 0; goes && i < each; ++i) {
    const int start = mine.length - 1 + proposal.count + (chaining ? FIRST_GUESS : 0);
    const int logits_row = chaining ? proposal.block_row + FIRST_GUESS + proposal.count : first + i;
    Row row = {args.draft_scratch + u64(logits_row) * DRAFT_SCRATCH_WIDTH, mine.pages, lane, start + i, start};
#pragma unroll
    for (int variant = 0; variant < VARIANTS && !BLOCK_ROWS; ++variant) row.page[variant] = mine.pages[start / PAGE * VARIANTS + variant];
    row.source = proposal.row;
    step.row[first + i] = row, step.tokens[first + i] = i ? MASK_TOKEN : proposal.count ? proposal.tokens[proposal.count - 1] : mine.newest;
    args.totals[first + i].clear();
  }
  if (lane < STEP_ROWS) proposal.row = goes ? first : -1;
  if (goes && !chaining) proposal.block_row = first;
  if (lane == 31) {
    step.section = chaining ? MARKOV : DRAFTER, step.rows = min(__popc(wanting), STEP_ROWS / each) * each;
    step.ops = (2u << HEAD) - 1, step.drawers = step.drafts = 0;
  }
  return true;
}
