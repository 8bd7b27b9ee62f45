// Between two steps one warp appends the sampled tokens, applies the stop test and plans the next step's rows.
#pragma once
#include "decode/sync.cuh"
#include "sampler/sampling.cuh"

// A sequence that ends keeps its length, and so stops being live.
__device__ inline void append_token(const Arguments& args, Sequence& sequence, int slot) {
  const Tally& tally = args.tallies[sequence.row];
  const u64 best = __ldcg(&tally.best), drawn = __ldcg(&tally.drawn), mass = __ldcg(&tally.mass);
  const float top = value_of(best);
  int token = NOT_FINITE;
  float logprob = 0;
  const u64 favourite = adjusts(sequence) ? __ldcg(&sequence.survey->favourite) : best;
  if (is_finite(top) && is_finite(value_of(favourite))) {
    token = token_of(sequence.inverse_temperature > 0 ? drawn : favourite);
    if (sequence.wants_logprobs)
      logprob = (__ldcg(args.logits + u64(sequence.row) * VOCABULARY + token) - top) - log_of_mass(mass);
    if (sequence.survey) close_survey(*sequence.survey, token, sequence.sampled, top, log_of_mass(mass));
  }
  ptx::store_to_host(args.journal + slot * args.journal_width + sequence.sampled++, journal_entry(token, logprob));

  bool ends = token == NOT_FINITE || sequence.length + 1 == sequence.limit;
  if (!sequence.ignore_eos)
#pragma unroll 1
    for (int i = 0; i < args.end_token_count; ++i) ends |= token == args.end_tokens[i];
  if (!ends) sequence.newest = token, ++sequence.length;
}

// Deals the step's rows out like cards, so that no prompt holds up another sequence. Returns this lane's number.
__device__ inline int deal_rows(int wanted) {
  int taken = 0;
  for (int left = ROWS; left > 0;) {
    const u32 hungry = __ballot_sync(ALL_LANES, taken < wanted);
    if (!hungry) break;
    taken += taken < wanted && __popc(hungry & ((1u << lane_id()) - 1)) < left;
    left -= __popc(hungry);
  }
  return taken;
}

// A lane stands first for a slot and then for a row.
__device__ inline void plan_step(const Arguments& args, bool halts) {
  const int lane = lane_id();
  Control& control = *args.control;
  const int steps_left = control.steps_left;
  Sequence mine = {};
  if (lane < ROWS) mine = control.sequences[lane];
  if (lane < ROWS && mine.row >= 0) append_token(args, mine, lane);

  // A sequence without room for a token is only read. The host can hand over its results once the launch has ended.
  const bool is_only_read = mine.length > 0 && mine.length >= mine.limit;
  halts |= __ballot_sync(ALL_LANES, is_only_read && mine.position == mine.length) != 0;

  // Prompts that prefill has finished get a short step to themselves.
  const float* const residual = mine.residual;
  const bool resumes = __ballot_sync(ALL_LANES, residual != nullptr);
  const int wanted = resumes ? residual != nullptr : min(mine.length - mine.position, args.chunk);
  const int taken = deal_rows(halts || steps_left == 0 ? 0 : wanted);
  const int end_row = lanes_running_sum(taken), rows = __shfl_sync(ALL_LANES, end_row, 31);
  mine.position += taken, mine.residual = nullptr;
  mine.row = taken && mine.position == mine.length && !is_only_read ? end_row - 1 : -1;
  if (lane < ROWS) control.sequences[lane] = shared().sequences[lane] = mine;
  __syncwarp();

  const bool is_row = lane < rows;
  int slot = 0;
#pragma unroll
  for (int other = 0; other < ROWS - 1; ++other) slot += __shfl_sync(ALL_LANES, end_row, other) <= lane;
  const Sequence& sequence = shared().sequences[slot];
  const int position = sequence.position - (__shfl_sync(ALL_LANES, end_row, slot) - lane);
  const int first_fresh = sequence.position - __shfl_sync(ALL_LANES, taken, slot);
  const bool samples = is_row && sequence.row == lane;
  const bool draws = samples && (sequence.inverse_temperature > 0 || sequence.wants_logprobs || sequence.survey);

  const auto if_any = [](bool needed, int kind) { return __ballot_sync(ALL_LANES, needed) ? 1u << kind : 0; };
  u32 kinds = resumes ? 1u << EMBED : (1u << HEAD) - 1;
  kinds |= if_any(samples || (is_row && sequence.logits), HEAD);
  kinds |= if_any(samples && sequence.survey, SURVEY);
  kinds |= if_any(samples && filters_by(sequence, TOP_K), TOP_K);
  kinds |= if_any(samples && filters_by(sequence, TOP_P), TOP_P);
  kinds |= if_any(draws, DRAW);
  const u32 drawers = __ballot_sync(ALL_LANES, draws);

  const float* const start = reinterpret_cast<const float*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(residual), slot));
  Step& step = *args.step;
  if (is_row) {
    float* logits = sequence.logits ? sequence.logits + u64(position) * VOCABULARY : draws ? args.logits + u64(lane) * VOCABULARY : nullptr;
    const int token = position + 1 == sequence.length ? sequence.newest : sequence.tokens[position];
    step.row[lane] = {logits, sequence.pages, start, slot, position, token, first_fresh, sequence.pages[position / PAGE]};
    Tally& tally = args.tallies[lane];
    tally.best = tally.drawn = tally.mass = 0;
  }
  if (draws) step.drawer[__popc(drawers & ((1u << lane) - 1))] = lane;
  if (lane == 31) {
    step.rows = rows, step.kinds = kinds, step.drawers = __popc(drawers);
    control.steps_left = steps_left - (rows > 0);
  }
}

__device__ inline bool advance(const Arguments& args) {
  // The flag crosses PCIe while the other blocks finish.
  const bool told_to_stop = threadIdx.x == 0 && ptx::load_from_host(args.stop);
  if (!await_inputs()) return false;
  const bool halts = compute_any(told_to_stop);
  if (warp_id() == 0) plan_step(args, halts);
  return true;
}
