// The Gated DeltaNet within a step. An item of work is one head of one sequence, and is numbered by that sequence's first row.
// The state goes straight to registers while the block waits for the projections.
#pragma once
#include "decode/sync.cuh"

__device__ inline int recurrence_items() { return shared().step.rows * DELTA_HEADS; }

__device__ inline bool recur(const Arguments& args, const Phase& phase, int rank) {
  const Step& step = shared().step;
  bool has_inputs = false;
  const auto await = [&] {
    if (has_inputs) compute_sync();  // the item before has done with the scratch
    return has_inputs || (has_inputs = await_inputs());
  };
#pragma unroll 1
  for (int item = rank; item < recurrence_items(); item += gridDim.x) {
    const int first = item / DELTA_HEADS, head = item % DELTA_HEADS;
    const Row& plan = step.row[first];
    if (plan.position != plan.first_fresh) continue;
    DeltaRows rows = {args.products + first * PROJECTED, args.aside + first * RATES, plan.position, 1};
    while (first + rows.count < step.rows && step.row[first + rows.count].sequence == plan.sequence) ++rows.count;
    const auto store = [&](int row, uint2 outputs) { reinterpret_cast<uint2*>(phase.rows + ((first + row) * DELTA_HEADS + head) * DELTA_SIZE)[lane_id()] = outputs; };
    const auto& vectors = *reinterpret_cast<const DeltaVectors*>(phase.vector);
    if (!recur_in_block(head_state(phase.matrix.data, plan.state, head), vectors, head, rows, args.epsilon, shared().recurrence, await, compute_sync, store)) return false;
  }
  return has_inputs || await_inputs();
}
