// Which drafts are worth a row. The kernel measures how often each kind of guess is right, and what a further row costs.
#pragma once
#include "decode/drafts/learned.cuh"

constexpr u32 REMEMBERED_TRIES = 64;
constexpr float REMEMBERED_ROWS = 8, REMEMBERED_STEPS = 8;
constexpr int STEPS_BETWEEN_PLAIN = 128;  // a step without drafts keeps the comparison fresh
constexpr float LEAST_ROW_COST = 0.01f;
constexpr float DOUBT = 0.998f;  // of a cost, each time that it keeps a draft out; else a wrong one would never be corrected

__device__ inline float chance_of(const Drafting& drafting, int kind) { return __ldcg(&drafting.hits[kind]) * ptx::reciprocal(float(__ldcg(&drafting.tries[kind]))); }

// A guess is judged even if it had no row of its own, so the chances stay known where drafting does not pay.
__device__ inline void judge_guess(Drafting& drafting, const Proposal& proposal, int depth, int token) {
  if (depth >= proposal.count) return;
  atomicAdd(&drafting.tries[proposal.kinds[depth]], 1u);
  if (token == proposal.tokens[depth]) atomicAdd(&drafting.hits[proposal.kinds[depth]], 1u);
}

// By one warp, a lane to a kind.
__device__ inline void forget_old_guesses(Drafting& drafting) {
  static_assert(KINDS <= 32);
  const int kind = lane_id();
  if (kind >= KINDS) return;
  const u32 tries = __ldcg(&drafting.tries[kind]), hits = __ldcg(&drafting.hits[kind]);
  if (tries > REMEMBERED_TRIES) drafting.tries[kind] = tries / 2, drafting.hits[kind] = hits / 2;
}

// By one thread, at each step's end.
__device__ inline void time_step(const Arguments& args) {
  const u64 now = ptx::nanoseconds(), start = shared().step_start;
  shared().step_start = now;
  if (!start) return;
  Control& control = *args.control;
  const int drafts = shared().step.drafts, real = shared().step.rows - drafts;
  const float ns = u32(now - start);
  if (step_section() != MODEL) {
    float& cost = args.drafting->step_costs[step_section() - DRAFTER];
    if (control.plain_rows) cost += (min(ns * ptx::reciprocal(control.plain_ns), 1.0f) - cost) * (1 / REMEMBERED_STEPS);
  } else if (drafts == 0) {
    control.plain_ns = ns, control.plain_rows = real, control.steps_since_plain = 0;
  } else if (control.plain_rows == real) {
    // A draft costs no more than a real row. Any further delay was another program's turn on the card.
    const float measured = min((ns * ptx::reciprocal(control.plain_ns) - 1) * ptx::reciprocal(float(drafts)), ptx::reciprocal(float(real)));
    float& cost = args.drafting->row_costs[real - 1];
    cost = max(LEAST_ROW_COST, cost + (measured - cost) * drafts * ptx::reciprocal(drafts + REMEMBERED_ROWS));
    ++control.steps_since_plain;
  }
}

__device__ inline bool needs_plain_step(const Arguments& args, int real_rows) {
  return !args.fixed_drafts && (args.control->plain_rows != real_rows || args.control->steps_since_plain >= STEPS_BETWEEN_PLAIN);
}

// What a sequence's next learned draft adds to the drafter's steps. Others may share them.
__device__ inline float cost_of_guess(const Drafting& drafting, bool is_learned, int drafts) {
  const int guessing = __popc(__ballot_sync(ALL_LANES, is_learned && drafts)), deepest = __reduce_max_sync(ALL_LANES, is_learned ? drafts : 0);
  const bool takes_drafter = BLOCK_ROWS ? drafts == 0 && guessing % (STEP_ROWS / DRAFTER_ROWS) == 0 : drafts == deepest;
  return is_learned ? takes_drafter * drafting.step_costs[0] + (MARKOV_RANK && drafts == deepest) * drafting.step_costs[1] : 0;
}

// Gives the spare rows to the likeliest drafts, while each raises the tokens that the step yields in a given time.
// A lane stands for a sequence, and gets its number of drafts.
__device__ inline int deal_drafts(const Arguments& args, int real_rows, int sampling_rows) {
  const AdvanceScratch& scratch = shared().advance;
  Drafting& drafting = *args.drafting;
  const int lane = lane_id();
  const bool is_learned = MOST_GUESSES && lane < STEP_ROWS && scratch.is_learned[lane];
  const float row_cost = drafting.row_costs[max(real_rows - 1, 0)];
  float tokens = sampling_rows, time = 1, chance = lane < STEP_ROWS ? scratch.chances[lane][0] : 0;
  int drafts = 0;
#pragma unroll 1
  for (int row = real_rows; row < STEP_ROWS; ++row) {
    const u32 best = __reduce_max_sync(ALL_LANES, __float_as_uint(chance) / 32 * 32 + lane);
    const float gain = __uint_as_float(best / 32 * 32), of_guess = MOST_GUESSES ? __shfl_sync(ALL_LANES, cost_of_guess(drafting, is_learned, drafts), best % 32) : 0;
    const float cost = args.fixed_drafts ? 0 : row_cost + of_guess;
    if (gain * time <= cost * tokens) {
      if (gain > 0 && lane == 0) drafting.row_costs[real_rows - 1] = max(LEAST_ROW_COST, row_cost * DOUBT);
      if (gain > 0 && of_guess > 0 && lane < 2) drafting.step_costs[lane] *= DOUBT;
      break;
    }
    tokens += gain, time += cost;
    if (lane == best % 32) chance *= scratch.chances[lane][++drafts];
  }
  return drafts;
}
