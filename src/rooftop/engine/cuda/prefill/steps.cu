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
  int* paged_tokens;        // if set, each row leaves its token here
  Paging paging;
  int row_count, stage, round;
};

// A sequence that has ended keeps its row, which then attends to nothing.
__device__ inline void begin_sequence(const Arguments& args, int i, bool decodes) {
  Sequence& sequence = args.sequences[i];
  if (sequence.newest == PROMISED) {
    const int token = args.carried_tokens[args.slot_numbers[i]];
    sequence.newest = token == ENDED ? 0 : token;
    if (token == ENDED) sequence.position = sequence.length;
  }
  const bool is_live = sequence.position < sequence.length;
  if (decodes) args.rows[i] = {sequence.pages, sequence.newest, is_live ? sequence.position : NO_POSITION};
  sequence.position += is_live;
  sequence.row = is_live && sequence.length < sequence.limit ? i : -1;
  args.totals[i].clear();
}

// A thread to a row.
extern "C" __global__ void __launch_bounds__(SAMPLING_THREADS) begin_step(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const PassPlan plan = *args.plan;
  const int i = blockIdx.x * SAMPLING_THREADS + threadIdx.x;
  if (i >= args.row_count) return;
  if (i >= plan.first_unused_row) args.rows[i] = {nullptr, 0, NO_POSITION};
  args.last_rows[i] = i < plan.decoders || i >= plan.sequences ? i : args.sequences[i].row;
  if (i < plan.sequences) begin_sequence(args, i, i < plan.decoders);
  if (!args.paged_tokens) return;
  if (const PassRow row = args.rows[i]; row.position != NO_POSITION)
    args.paged_tokens[args.paging.page(row.pages, row.position) * args.paging.tokens + row.position % args.paging.tokens] = row.token;
}

__device__ inline SampledRow sampled_row(const Arguments& args, int i) {
  return {args.logits + u64(i) * VOCABULARY, args.sequences[i], args.totals[i], args.sequences[i].position - 1};
}

template <class Visit>
__device__ inline void for_each_sampled_slice(const Arguments& args, Visit visit) {
  for_each_slice(args.plan->sequences, [&](int i) { return sampled_row(args, i); }, [&](const LogitSlice& slice) {
    if (slice.sequence.row >= 0) visit(slice);
  });
}

extern "C" __global__ void __launch_bounds__(SAMPLING_THREADS) find_best(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  clear_tables(args.plan->sequences, [&](int i) -> RowTotals& { return args.totals[i]; });
  for_each_sampled_slice(args, [](const LogitSlice& slice) {
    u64 best = 0;
    slice.for_each_logit(slice.logits, [&](int token, float logit) { best = max(best, argmax_key(logit, token)); });
    best = lanes_max(best);
    if (lane_id() == 0) atomicMax(&slice.totals.best, best);
    if (slice.first == 0) fetch_mask(slice, [] { __syncthreads(); });
  });
}

// With four blocks to a multiprocessor it would spill.
extern "C" __global__ void __launch_bounds__(SAMPLING_THREADS, 3) sample_stage(const __grid_constant__ Arguments args) {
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
  if (missed_mask(sampled_row(args, i))) args.rows[args.last_rows[i]].position = NO_POSITION;  // a drafter must not take it yet
  args.carried_tokens[args.slot_numbers[i]] = append_token(args.sequences[i], sampled_row(args, i));
  args.sequences[i].row = -1;
}
