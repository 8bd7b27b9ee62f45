// One block's slice of one row's logits.
#pragma once
#include <warp.cuh>
#include "sampler/sequences.cuh"

constexpr int SAMPLING_THREADS = DIGITS;

// A row that needs more of its logits than the largest.
struct SampledRow {
  const float* logits;
  const Sequence& sequence;
  RowTotals& totals;
  int position;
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
template <class RowOf, class Visit>
__device__ inline void for_each_slice(int rows, RowOf row_of, Visit visit) {
  const int slices = max(1, int(gridDim.x) / rows), width = ceil_div(VOCABULARY, slices);
  for (int number = blockIdx.x; number < rows * slices; number += gridDim.x) {
    const int first = number % slices * width;
    visit(LogitSlice{row_of(number / slices), first, min(first + width, VOCABULARY)});
  }
}
