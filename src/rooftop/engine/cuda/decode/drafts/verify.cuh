// A sequence's rows are its newest token and then its drafts. Each samples as in plain decoding, to the same bits.
// A draft's row counts only if the draft is the token that the row before has sampled.
#pragma once
#include "decode/handover.cuh"
#include "sampler/append.cuh"

__device__ inline SampledRow sampled_row(const Arguments& args, const Step& step, const Sequence& sequence, int row, int depth, int position) {
  return {args.logits + u64(row) * VOCABULARY, sequence, args.totals[row], position, depth, step.tokens + row - depth + 1, args.draft_scratch + u64(row) * DRAFT_SCRATCH_WIDTH};
}

// Once a row has been sampled, its position no longer matters.
__device__ inline SampledRow finished_row(const Arguments& args, const Step& step, const Sequence& sequence, int depth) {
  return sampled_row(args, step, sequence, sequence.row + depth, depth, 0);
}

// Tells whether the row after this one counts, if this one does and has given `token`.
__device__ inline bool accepts_draft(const SampledRow& row, int token) {
  if (!MOST_DRAFTS || row.depth == row.sequence.drafts || token != row.drafts[row.depth]) return false;
  return !row.sequence.adjustments || !(__ldcg(&row.totals.is_late) | __ldcg(&(&row.totals + 1)->is_late));
}

// For those who must know before the tokens are appended. It looks past an end token, after which nothing matters. By one warp.
__device__ inline int accepted_drafts(const Arguments& args, const Step& step, const Sequence& sequence) {
  const SampledRow row = finished_row(args, step, sequence, min(lane_id(), sequence.drafts));
  const u32 accepted = __ballot_sync(ALL_LANES, accepts_draft(row, outcome_of(row).token));
  return __popc(accepted & ~(accepted + 1));
}
