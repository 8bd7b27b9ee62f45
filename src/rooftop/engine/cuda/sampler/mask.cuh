// A constrained sequence's mask, which the host makes while the step runs. masks.py is the other side.
//
// With each token the kernel asks for the next mask, under a new ticket. The host answers with that ticket, once the
// mask is in its memory. Blocks need not agree on whether it came in time: if any misses it, the row yields
// nothing, and the sequence takes the same step again.
#pragma once
#include "sampler/slice.cuh"

constexpr int STAGED_TOKENS = 32 * SAMPLING_THREADS;

__device__ inline bool missed_mask(const Sequence& sequence) { return sequence.adjustments && __ldcg(&sequence.adjustments->is_late); }

// One thread. A short wait is cheaper than a second step, but the host allows none beside sequences without masks.
__device__ inline bool await_mask(Adjustments& adjustments) {
  const MaskLine& line = *adjustments.line;
  const u64 ticket = __ldcg(&adjustments.ticket), start = ptx::nanoseconds();
#pragma unroll 1
  while (ptx::acquire_from_host(&line.answer) != ticket)
    if (ptx::nanoseconds() - start >= ptx::load_from_host(&line.patience_ns)) {
      atomicMax(&adjustments.is_late, 1u);
      return false;
    }
  return true;
}

// Calls visit(part, allows) for each part of the slice. Every word of the mask crosses PCIe once, into shared memory.
template <class Sync, class Visit>
__device__ inline void for_each_masked_part(const LogitSlice& slice, SamplingScratch& scratch, Sync sync, Visit visit) {
  Adjustments& adjustments = *slice.sequence.adjustments;
  const u32* const mask = adjustments.mask;
  if (mask) {
    if (threadIdx.x == 0) scratch.has_mask = await_mask(adjustments);
    sync();
  }
  const bool is_late = mask && !scratch.has_mask;
#pragma unroll 1
  for (int start = slice.first / 32 * 32; start < slice.end; start += STAGED_TOKENS) {
    if (mask) {
      if (const int word = start / 32 + threadIdx.x; !is_late && word * 32 < slice.end) scratch.low[threadIdx.x] = ptx::load_from_host(mask + word);
      sync();
    }
    LogitSlice part = slice;
    part.first = max(start, slice.first), part.end = min(start + STAGED_TOKENS, slice.end);
    if (!is_late) visit(part, [&](int token) { return !mask || scratch.low[(token - start) / 32] >> token % 32 & 1; });
    if (mask) sync();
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
