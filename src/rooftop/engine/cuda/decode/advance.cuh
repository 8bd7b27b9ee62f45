// Between two steps one warp appends the sampled tokens, applies the stop test and plans the next step's rows.
// A lane stands first for a sequence and then for a row. The other warps of its block only help to look for drafts.
#pragma once
#include "decode/drafts/propose.cuh"
#include "decode/drafts/verify.cuh"

// The lanes past STEP_ROWS have empty ones. In registers they would push out what the products keep there.
__device__ inline Sequence& own_sequence() { return shared().advance.sequences[lane_id()]; }
__device__ inline bool is_only_read(const Sequence& sequence) { return sequence.length > 0 && sequence.length >= sequence.limit; }

// Returns the number of drafts that it has accepted.
__device__ inline int take_tokens(const Arguments& args, Sequence& mine) {
#pragma unroll 1
  for (int depth = 0;; ++depth, ++mine.position) {
    const SampledRow row = finished_row(args, *args.step, mine, depth);
    const int token = append_token(mine, row);
    if (MOST_DRAFTS && !missed_mask(row)) judge_guess(*args.drafting, args.drafting->proposals[lane_id()], depth, token);
    if (!accepts_draft(row, token)) return depth;
  }
}

// Deals the step's rows out like cards, so that no prompt holds up another sequence. Returns this lane's number.
__device__ inline int deal_rows(int wanted) {
  int taken = 0;
  for (int left = STEP_ROWS; left > 0;) {
    const u32 hungry = __ballot_sync(ALL_LANES, taken < wanted);
    if (!hungry) break;
    taken += taken < wanted && __popc(hungry & ((1u << lane_id()) - 1)) < left;
    left -= __popc(hungry);
  }
  return taken;
}

struct Deal {
  int taken;       // rows for this lane's real tokens
  int real_rows;   // of all lanes
  int steps_left;  // before the next

  __device__ bool yields_token(const Sequence& mine) const { return taken && mine.position + taken == mine.length && !is_only_read(mine); }
};

__device__ inline Deal end_step(const Arguments& args, bool halts) {
  const Control& control = *args.control;
  int steps_left = control.fault ? 0 : control.steps_left;  // the launch before may have left a step half done
  Sequence& mine = own_sequence();
  if (lane_id() < STEP_ROWS) mine = args.sequences[lane_id()];
  else mine.position = mine.length = mine.drafts = 0, mine.row = -1;
  const int accepted = mine.row >= 0 && !control.fault ? take_tokens(args, mine) : 0;
  if (MOST_DRAFTS) steps_left -= lanes_max(accepted);  // so that no sequence has more tokens than the run has steps

  // A sequence without room for a token is only read. The host can hand over its results once the launch has ended.
  halts |= __ballot_sync(ALL_LANES, is_only_read(mine) && mine.position == mine.length) != 0;
  const int taken = deal_rows(halts || steps_left == 0 ? 0 : min(mine.length - mine.position, SEQUENCE_ROWS));
  return {taken, MOST_DRAFTS ? lanes_sum(taken) : 0, steps_left};
}

// Says for which sequences drafts are wanted.
__device__ inline void call_for_drafts(const Arguments& args, Deal deal) {
  forget_old_guesses(*args.drafting);
  const bool may_draft = deal.taken && !needs_plain_step(args, deal.real_rows);
  const int room = may_draft ? min(room_for_drafts(args, own_sequence(), deal.steps_left), STEP_ROWS - deal.real_rows) : 0;
  if (lane_id() < STEP_ROWS) shared().advance.room[lane_id()] = room;
}

// Returns true if the next step is a drafter's.
__device__ inline bool find_drafts(const Arguments& args, Deal deal) {
  Sequence& mine = own_sequence();
  Proposal& proposal = args.drafting->proposals[lane_id() % STEP_ROWS];
  if (step_section() == MODEL) mine.drafts = deal_drafts(args, deal.real_rows, __popc(__ballot_sync(ALL_LANES, deal.yields_token(mine))));
  else if (deal.taken) take_guesses(args, mine, proposal);
  else mine.drafts = 0;  // so that a fault ends the launch
  mine.row = -1;
  return MOST_GUESSES && plan_guesses(args, mine, proposal);
}

__device__ inline void plan_step(const Arguments& args, Deal deal) {
  const int lane = lane_id();
  Sequence& mine = own_sequence();
  const int drafts = MOST_DRAFTS ? mine.drafts : 0;
  if (drafts && is_masked(mine)) ask_for_drafts(*mine.adjustments, args.drafting->proposals[lane].tokens, drafts);
  const int end_row = lanes_running_sum(deal.taken + drafts), rows = __shfl_sync(ALL_LANES, end_row, 31);
  mine.row = deal.yields_token(mine) ? end_row - 1 - drafts : -1;
  mine.position += deal.taken;
  __syncwarp();

  const bool is_row = lane < rows;
  int owner = 0;
#pragma unroll
  for (int other = 0; other < STEP_ROWS - 1; ++other) owner += __shfl_sync(ALL_LANES, end_row, other) <= lane;
  const Sequence& sequence = shared().advance.sequences[owner];
  const int position = sequence.position + lane - __shfl_sync(ALL_LANES, end_row - drafts, owner);
  const int first_fresh = sequence.position - __shfl_sync(ALL_LANES, deal.taken, owner), depth = MOST_DRAFTS ? max(position + 1 - sequence.length, 0) : 0;
  const bool samples = is_row && sequence.row >= 0 && lane >= sequence.row;
  const bool draws = samples && needs_draw(sequence);

  const auto if_any = [](bool needed, int op) { return __ballot_sync(ALL_LANES, needed) ? 1u << op : 0; };
  u32 ops = (1u << HEAD) - 1;
  ops |= if_any(samples || (is_row && sequence.logits), HEAD);
  ops |= if_any(samples && sequence.adjustments, ADJUST);
  ops |= if_any(samples && filters_by(sequence, TOP_K), TOP_K);
  ops |= if_any(samples && filters_by(sequence, TOP_P), TOP_P);
  ops |= if_any(draws, DRAW);
  if (OPS >> SETTLE & 1) ops |= if_any(is_row && depth, SETTLE);
  const u32 drawers = __ballot_sync(ALL_LANES, draws);

  Step& step = *args.step;
  if (is_row) {
    float* logits = sequence.logits ? sequence.logits + u64(position) * VOCABULARY : draws ? args.logits + u64(lane) * VOCABULARY : nullptr;
    const int token = depth ? args.drafting->proposals[owner].tokens[depth - 1] : position + 1 == sequence.length ? sequence.newest : sequence.tokens[position];
    Row row = {logits, sequence.pages, owner, position, first_fresh};
#pragma unroll
    for (int variant = 0; variant < VARIANTS; ++variant) row.page[variant] = sequence.pages[position / PAGE * VARIANTS + variant];
    row.state = sequence.state, row.depth = depth, row.source = position > first_fresh ? lane - 1 : -1;
    step.row[lane] = row, step.tokens[lane] = token;
    if (MOST_DRAFTS) args.paged_tokens[row.page[TOKENS_VARIANT] * PAGE + position % PAGE] = token;
    args.totals[lane].clear();
  }
  if (draws) step.drawer[__popc(drawers & ((1u << lane) - 1))] = lane;
  if (lane == 31) step.section = MODEL, step.rows = rows, step.ops = ops, step.drawers = __popc(drawers), step.drafts = MOST_DRAFTS ? rows - deal.real_rows : 0;
}

// Launches are kept short, so that other work gets its turn on the card. The host queues the next one behind.
__device__ inline bool is_out_of_time(const Arguments& args) {
  const u64 now = ptx::nanoseconds();
  if (!shared().slice_end) shared().slice_end = now + args.slice_ns;
  if (now <= shared().slice_end) return false;
  ++args.control->slices;
  return true;
}

__device__ inline bool advance(const Arguments& args) {
  // The flag crosses PCIe while the other blocks finish. Guesses that were thrown away could be all that a launch ever does.
  const bool told_to_stop = threadIdx.x == 0 && step_section() == MODEL && (is_out_of_time(args) || ptx::load_from_host(args.stop));
  if (!await_inputs()) return false;
  const bool halts = compute_any(told_to_stop);
  if (MOST_DRAFTS && threadIdx.x == 0) time_step(args);
  __syncwarp();
  Deal deal = {};
  const bool plans = uniform(warp_id()) == 0;
  if (plans) deal = end_step(args, halts);
  if (MOST_DRAFTS && step_section() == MODEL) {
    if (plans) call_for_drafts(args, deal);
    __syncwarp(), compute_sync(), propose(args);
  }
  if (!plans) return true;
  const bool is_guessing = MOST_DRAFTS && find_drafts(args, deal);
  if (!is_guessing) plan_step(args, deal);
  if (const bool takes_step = __ballot_sync(ALL_LANES, deal.taken) && !is_guessing; lane_id() == 31) args.control->steps_left = deal.steps_left - takes_step;
  if (lane_id() < STEP_ROWS) args.sequences[lane_id()] = own_sequence();
  return true;
}
