// What makes a pass a step: it takes its decoding rows from the sequences, and ends by sampling for all of them.
// Nothing here needs the host, so one pass can be queued behind another, even one of the run before.
//
// Sequence i has row i of the logits. Those that decode come first, and have row i of the pass too.
#include "prefill/tiles.cuh"
#include "sampler/append.cuh"
#include "sampler/sampling.cuh"

// The host uploads this with the first pass of a run. In later ones every sequence decodes.
struct PassPlan {
  int decoders, sequences;
  int first_unused_row;
};

struct Arguments {
  PassPlan* plan;
  Sequence* sequences;
  const int* slot_numbers;  // of each sequence
  int* carried_tokens;      // by slot: the last that a pass sampled, or ENDED
  PassRow* rows;
  int* last_rows;           // of each sequence
  const float* logits;
  RowTotals* totals;
  int row_count, stage, round;
};

// A thread to a row. A sequence that has ended keeps its row, which then attends to nothing.
extern "C" __global__ void __launch_bounds__(SAMPLING_THREADS) begin_step(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const PassPlan plan = *args.plan;
  const int i = blockIdx.x * SAMPLING_THREADS + threadIdx.x;
  if (i >= args.row_count) return;
  if (i >= plan.first_unused_row) args.rows[i] = {nullptr, 0, NO_POSITION};
  args.last_rows[i] = i < plan.decoders || i >= plan.sequences ? i : args.sequences[i].row;
  if (i >= plan.sequences) return;
  Sequence& sequence = args.sequences[i];
  if (sequence.newest == PROMISED) {
    const int token = args.carried_tokens[args.slot_numbers[i]];
    sequence.newest = token == ENDED ? 0 : token;
    if (token == ENDED) sequence.position = sequence.length;
  }
  const bool is_live = sequence.position < sequence.length;
  if (i < plan.decoders) args.rows[i] = {sequence.pages, sequence.newest, is_live ? sequence.position : NO_POSITION};
  sequence.position += is_live;
  sequence.row = is_live && sequence.length < sequence.limit ? i : -1;
  RowTotals& totals = args.totals[i];
  totals.best = totals.drawn = totals.mass = 0;
}

template <class Visit>
__device__ inline void for_each_sampled_slice(const Arguments& args, Visit visit) {
  const auto row_of = [&](int i) { return SampledRow{args.logits + u64(i) * VOCABULARY, args.sequences[i], args.totals[i], args.sequences[i].position - 1}; };
  for_each_slice(args.plan->sequences, row_of, [&](const LogitSlice& slice) {
    if (slice.sequence.row >= 0) visit(slice);
  });
}

extern "C" __global__ void __launch_bounds__(SAMPLING_THREADS) find_best(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  clear_histograms(args.plan->sequences, [&](int i) -> RowTotals& { return args.totals[i]; });
  for_each_sampled_slice(args, [](const LogitSlice& slice) {
    u64 best = 0;
    slice.for_each_logit(slice.logits, [&](int token, float logit) { best = max(best, argmax_key(logit, token)); });
    best = lanes_max(best);
    if (lane_id() == 0) atomicMax(&slice.totals.best, best);
    if (slice.first == 0) fetch_mask(slice.sequence, [] { __syncthreads(); });
  });
}

extern "C" __global__ void __launch_bounds__(SAMPLING_THREADS) sample_stage(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  for_each_sampled_slice(args, [&](const LogitSlice& slice) {
    if (needs_draw(slice.sequence)) sample(slice, args.stage, args.round, *reinterpret_cast<SamplingScratch*>(ptx::dynamic_shared()), [] { __syncthreads(); });
  });
}

// A thread to a sequence.
extern "C" __global__ void __launch_bounds__(SAMPLING_THREADS) end_step(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const int i = blockIdx.x * SAMPLING_THREADS + threadIdx.x, sequences = args.plan->sequences;
  if (i == 0) args.plan->decoders = args.plan->first_unused_row = sequences;
  if (i >= sequences || args.sequences[i].row < 0) return;
  args.carried_tokens[args.slot_numbers[i]] = append_token(args.sequences[i], args.totals[i], args.logits + u64(i) * VOCABULARY);
  args.sequences[i].row = -1;
}
