// One block's slice of one row's logits.
#pragma once
#include <warp.cuh>
#include "sampler/sequences.cuh"

constexpr int SAMPLING_THREADS = DIGITS;
constexpr int MASK_VECTORS = ceil_div(VOCABULARY, 128);  // of 16 bytes
constexpr int DRAFT_SCRATCH_WIDTH = (128 + 4) * MASK_VECTORS;

// A row that yields a token.
struct SampledRow {
  const float* logits;
  const Sequence& sequence;
  RowTotals& totals;
  int position;
  int depth = 0;                // how many drafts it follows, its own token included
  const int* drafts = nullptr;  // their tokens
  float* scratch = nullptr;     // a draft's row has its own adjusted logits, and after them its mask

  __device__ bool is_draft() const { return MOST_DRAFTS && depth; }
  __device__ bool is_adjusted() const { return sequence.adjustments && sequence.adjustments->adjusted; }
  __device__ float* adjusted() const { return is_draft() ? scratch : sequence.adjustments->adjusted; }
  __device__ u32* mask() const { return is_draft() ? reinterpret_cast<u32*>(scratch + 128 * MASK_VECTORS) : sequence.adjustments->mask; }

  // Log-probs are of these logits.
  __device__ const float* reported() const { return sequence.logprobs == PROCESSED_LOGPROBS && is_adjusted() ? adjusted() : logits; }
};

struct LogitSlice : SampledRow {
  int first, end;

  // Loads run ahead of the visits, whose atomics would otherwise keep them in order.
  // All threads call `meet` after every few visits.
  template <class Load, class Visit, class Meet>
  __device__ void for_each(Load load, Visit visit, Meet meet) const {
    constexpr int AHEAD = 4;
    for (int start = first; start < end; start += AHEAD * SAMPLING_THREADS, meet()) {
      const int token = start + threadIdx.x;
      decltype(load(0)) loaded[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) loaded[i] = load(min(token + i * SAMPLING_THREADS, end - 1));
#pragma unroll
      for (int i = 0; i < AHEAD; ++i)
        if (token + i * SAMPLING_THREADS < end) visit(token + i * SAMPLING_THREADS, loaded[i]);
    }
  }

  template <class Visit>
  __device__ void for_each_logit(const float* values, Visit visit) const {
    for_each([=](int token) { return __ldcg(values + token); }, visit, [] {});
  }
};

// Spreads `rows` rows over the grid. row_of(i) gives a SampledRow.
template <int LOGITS = VOCABULARY, class RowOf, class Visit>
__device__ inline void for_each_slice(int rows, RowOf row_of, Visit visit) {
  const int slices = max(1, int(gridDim.x) / rows), width = ceil_div(LOGITS, slices);
  for (int number = blockIdx.x; number < rows * slices; number += gridDim.x) {
    const int first = number % slices * width;
    visit(LogitSlice{row_of(number / slices), first, min(first + width, LOGITS)});
  }
}
