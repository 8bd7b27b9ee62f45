// Between two steps one warp appends the sampled tokens, applies the stop test and plans the next step's rows.
#pragma once
#include "decode/sync.cuh"
#include "sampler/append.cuh"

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

// A lane stands first for a sequence and then for a row.
__device__ inline void plan_step(const Arguments& args, bool halts) {
  const int lane = lane_id();
  Control& control = *args.control;
  const int steps_left = control.fault ? 0 : control.steps_left;  // the launch before may have left a step half done
  Sequence mine = {};
  if (lane < STEP_ROWS) mine = args.sequences[lane];
  if (lane < STEP_ROWS && mine.row >= 0 && !control.fault) append_token(mine, args.totals[mine.row], args.logits + u64(mine.row) * VOCABULARY);

  // A sequence without room for a token is only read. The host can hand over its results once the launch has ended.
  const bool is_only_read = mine.length > 0 && mine.length >= mine.limit;
  halts |= __ballot_sync(ALL_LANES, is_only_read && mine.position == mine.length) != 0;

  const int wanted = min(mine.length - mine.position, SEQUENCE_ROWS);
  const int taken = deal_rows(halts || steps_left == 0 ? 0 : wanted);
  const int end_row = lanes_running_sum(taken), rows = __shfl_sync(ALL_LANES, end_row, 31);
  mine.position += taken;
  mine.row = taken && mine.position == mine.length && !is_only_read ? end_row - 1 : -1;
  if (lane < STEP_ROWS) args.sequences[lane] = shared().sequences[lane] = mine;
  __syncwarp();

  const bool is_row = lane < rows;
  int owner = 0;
#pragma unroll
  for (int other = 0; other < STEP_ROWS - 1; ++other) owner += __shfl_sync(ALL_LANES, end_row, other) <= lane;
  const Sequence& sequence = shared().sequences[owner];
  const int position = sequence.position - (__shfl_sync(ALL_LANES, end_row, owner) - lane);
  const int first_fresh = sequence.position - __shfl_sync(ALL_LANES, taken, owner);
  const bool samples = is_row && sequence.row == lane;
  const bool draws = samples && needs_draw(sequence);

  const auto if_any = [](bool needed, int op) { return __ballot_sync(ALL_LANES, needed) ? 1u << op : 0; };
  u32 ops = (1u << HEAD) - 1;
  ops |= if_any(samples || (is_row && sequence.logits), HEAD);
  ops |= if_any(samples && sequence.adjustments, ADJUST);
  ops |= if_any(samples && filters_by(sequence, TOP_K), TOP_K);
  ops |= if_any(samples && filters_by(sequence, TOP_P), TOP_P);
  ops |= if_any(draws, DRAW);
  const u32 drawers = __ballot_sync(ALL_LANES, draws);

  Step& step = *args.step;
  if (is_row) {
    float* logits = sequence.logits ? sequence.logits + u64(position) * VOCABULARY : draws ? args.logits + u64(lane) * VOCABULARY : nullptr;
    const int token = position + 1 == sequence.length ? sequence.newest : sequence.tokens[position];
    Row row = {logits, sequence.pages, owner, position, token, first_fresh};
#pragma unroll
    for (int variant = 0; variant < VARIANTS; ++variant) row.page[variant] = sequence.pages[position / PAGE * VARIANTS + variant];
    row.state = sequence.state;
    step.row[lane] = row;
    RowTotals& totals = args.totals[lane];
    totals.best = totals.drawn = totals.mass = 0;
  }
  if (draws) step.drawer[__popc(drawers & ((1u << lane) - 1))] = lane;
  if (lane == 31) {
    step.rows = rows, step.ops = ops, step.drawers = __popc(drawers);
    control.steps_left = steps_left - (rows > 0);
  }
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
  // The flag crosses PCIe while the other blocks finish.
  const bool told_to_stop = threadIdx.x == 0 && (is_out_of_time(args) || ptx::load_from_host(args.stop));
  if (!await_inputs()) return false;
  const bool halts = compute_any(told_to_stop);
  if (warp_id() == 0) plan_step(args, halts);
  return true;
}
