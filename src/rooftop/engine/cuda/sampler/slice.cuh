// One block's share of one row's logits.
#pragma once
#include "decode/block.cuh"

struct Share {
  const Row& row;
  const Sequence& sequence;
  Tally& tally;
  int first, end;

  // Loads run ahead of the visits, whose atomics would otherwise keep them in order.
  template <class Load, class Visit>
  __device__ void for_each(Load load, Visit visit) const {
    constexpr int AHEAD = 4;
    for (int token = first + threadIdx.x; token < end; token += AHEAD * COMPUTE_THREADS) {
      decltype(load(0)) loaded[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) loaded[i] = load(min(token + i * COMPUTE_THREADS, end - 1));
#pragma unroll
      for (int i = 0; i < AHEAD; ++i)
        if (token + i * COMPUTE_THREADS < end) visit(token + i * COMPUTE_THREADS, loaded[i]);
    }
  }

  template <class Visit>
  __device__ void for_each_logit(const float* logits, Visit visit) const {
    for_each([=](int token) { return __ldcg(logits + token); }, visit);
  }
};
