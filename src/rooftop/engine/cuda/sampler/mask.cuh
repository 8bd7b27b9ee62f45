// A constrained sequence's mask, which the host makes while the step runs. masks.py is the other side.
//
// With each token the kernel asks for the next mask, under a new ticket. The host answers with that ticket, once the
// mask is in its memory. If that is too late, the row yields nothing, and the sequence takes the same step again.
#pragma once
#include "sampler/slice.cuh"

constexpr int MASK_VECTORS = ceil_div(VOCABULARY, 128);

__device__ inline bool missed_mask(const Sequence& sequence) { return sequence.adjustments && __ldcg(&sequence.adjustments->is_late); }

// A short wait is cheaper than a second step, but the host allows none beside sequences without masks.
__device__ inline bool await_mask(const Adjustments& adjustments) {
  const MaskLine& line = *adjustments.line;
  const u64 ticket = __ldcg(&adjustments.ticket), start = ptx::nanoseconds();
#pragma unroll 1
  while (ptx::acquire_from_host(&line.answer) != ticket)
    if (ptx::nanoseconds() - start >= ptx::load_from_host(&line.patience_ns)) return false;
  return true;
}

// Copies the mask to the card, a phase before ADJUST. One block does so, since reads of one host address queue up.
// `sync` joins its SAMPLING_THREADS threads.
template <class Sync>
__device__ inline void fetch_mask(const Sequence& sequence, Sync sync) {
  if (!sequence.adjustments || !sequence.adjustments->mask) return;
  Adjustments& adjustments = *sequence.adjustments;
  const uint4* const source = reinterpret_cast<const uint4*>(adjustments.host_mask);
  uint4* const target = reinterpret_cast<uint4*>(adjustments.mask);
  if (threadIdx.x == 0 && !await_mask(adjustments)) adjustments.is_late = 1;
  __syncwarp(), sync();
  if (missed_mask(sequence)) return;
  constexpr int AHEAD = 4;
#pragma unroll 1
  for (int first = threadIdx.x; first < MASK_VECTORS; first += AHEAD * SAMPLING_THREADS) {
    uint4 loaded[AHEAD] = {};
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      if (const int at = first + i * SAMPLING_THREADS; at < MASK_VECTORS) loaded[i] = ptx::load_from_host(source + at);
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      if (const int at = first + i * SAMPLING_THREADS; at < MASK_VECTORS) target[at] = loaded[i];
  }
}

__device__ inline void ask_for_mask(Adjustments& adjustments, int token) {
  adjustments.ticket = __ldcg(&adjustments.ticket) + 1;
  ptx::store_to_host(&adjustments.line->question, adjustments.ticket << TOKEN_BITS | token);
}

__device__ inline void report_miss(Adjustments& adjustments) {
  adjustments.is_late = 0;
  ptx::store_to_host(&adjustments.line->misses, ++adjustments.misses);
}
