// The Gated DeltaNet within a step. An item of work is one head of one sequence.
// The state goes straight to registers while the block waits for the projections.
//
// Drafts only read the state, and their projections are kept. Once the samples are known, SETTLE takes every layer
// through the accepted ones again. So between two steps no state holds a guess, and nobody else need know of drafts.
#pragma once
#include "decode/drafts/verify.cuh"

// Items are numbered by their sequence's first row.
__device__ inline int recurrence_items() { return shared().step.rows * DELTA_HEADS; }

__device__ inline DeltaRows kept_rows(const Phase& phase, int row, int position, int count) {
  return {phase.gain + row * PROJECTED, phase.gain + STEP_ROWS * PROJECTED + row * RATES, position, count};
}

// The heads share the copying out among them.
__device__ inline void keep_drafts(const Phase& phase, int first_row, DeltaRows rows, int head) {
  const int real = rows.count - rows.drafts;
  const DeltaRows kept = kept_rows(phase, first_row + real, 0, rows.drafts);
  const auto copy = [&](const float* target, const float* source, int width) {
    for (int i = head * COMPUTE_THREADS + threadIdx.x; i < rows.drafts * width / 4; i += DELTA_HEADS * COMPUTE_THREADS)
      const_cast<float4*>(reinterpret_cast<const float4*>(target))[i] = __ldcg(reinterpret_cast<const float4*>(source + real * width) + i);
  };
  copy(kept.projections, rows.projections, PROJECTED), copy(kept.rates, rows.rates, RATES);
}

template <class Await, class Store>
__device__ inline bool recur_head(const Arguments& args, const Phase& phase, int state, int head, DeltaRows rows, Await await, Store store) {
  const auto& vectors = *reinterpret_cast<const DeltaVectors*>(phase.vector);
  return recur_in_block(head_state(phase.matrix.data, state, head), vectors, head, rows, args.epsilon, shared().recurrence, await, compute_sync, store);
}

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
    if (MOST_DRAFTS) rows.drafts = step.row[first + rows.count - 1].depth;
    const auto store = [&](int row, uint2 outputs) { reinterpret_cast<uint2*>(phase.rows + ((first + row) * DELTA_HEADS + head) * DELTA_SIZE)[lane_id()] = outputs; };
    if (!recur_head(args, phase, plan.state, head, rows, await, store)) return false;
    if (rows.drafts) keep_drafts(phase, first, rows, head);
  }
  return has_inputs || await_inputs();
}

// All layers' heads are dealt out to the blocks in one round.
__device__ inline void settle_states(const Arguments& args) {
  const Step& step = shared().step;
  int head = blockIdx.x;
#pragma unroll 1
  for (int row = 1; row < step.rows; ++row) {
    const Row& plan = step.row[row];
    const int accepted = plan.depth == 1 ? accepted_drafts(args, step, args.sequences[plan.sequence]) : 0;
#pragma unroll 1
    for (int p = 0; accepted && p < PHASES; ++p) {
      const Phase& phase = args.program[p];
      if (phase.op != RECUR) continue;
#pragma unroll 1
      for (; head < DELTA_HEADS; head += gridDim.x)
        recur_head(args, phase, plan.state, head, kept_rows(phase, row, plan.position, accepted), [] { return compute_sync(), true; }, [](int, uint2) {});
      head -= DELTA_HEADS;
    }
  }
}
