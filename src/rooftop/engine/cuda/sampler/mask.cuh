// A constrained sequence's masks, which the host makes while the step runs. masks.py is the other side.
//
// With each token the kernel asks for the next mask, under a new ticket. The host answers with that ticket, once the
// mask is in its memory. If that is too late, the row yields nothing, and the sequence takes the same step again.
// The masks that follow drafts come one by one, and a draft without its mask counts as wrong.
#pragma once
#include "sampler/slice.cuh"

__device__ inline u64 with_ticket(u64 ticket, u32 word) { return ticket << TOKEN_BITS | word; }
__device__ inline u64 ticket_of(u64 word) { return word >> TOKEN_BITS; }
__device__ inline int without_ticket(u64 word) { return word & (1u << TOKEN_BITS) - 1; }

__device__ inline bool is_masked(const Sequence& sequence) { return sequence.adjustments && sequence.adjustments->mask; }
__device__ inline bool missed_mask(const SampledRow& row) { return row.sequence.adjustments && __ldcg(&row.totals.is_late); }

// A short wait is cheaper than a second step, but the host allows none beside sequences without masks.
__device__ inline bool await_mask(const SampledRow& row) {
  const MaskLine& line = *row.sequence.adjustments->line;
  const u64 ticket = __ldcg(&row.sequence.adjustments->ticket), start = ptx::nanoseconds();
#pragma unroll 1
  do {
    const u64 answer = ptx::acquire_from_host(row.is_draft() ? &line.draft_answer : &line.answer);
    if (!row.is_draft() && answer == ticket) return true;
    if (row.is_draft() && ticket_of(answer) == ticket) {
      if (answer % NO_MORE_MASKS >= row.depth) return true;
      if (answer & NO_MORE_MASKS) return false;
    }
  } while (ptx::nanoseconds() - start < ptx::load_from_host(&line.patience_ns));
  return false;
}

// Copies the mask to the card, a phase before ADJUST. One block does so, since reads of one host address queue up.
// `sync` joins its SAMPLING_THREADS threads.
template <class Sync>
__device__ inline void fetch_mask(const SampledRow& row, Sync sync) {
  if (!is_masked(row.sequence)) return;
  Adjustments& adjustments = *row.sequence.adjustments;
  const uint4* const source = reinterpret_cast<const uint4*>(adjustments.host_mask + (row.is_draft() ? row.depth * adjustments.host_mask_words : 0));
  uint4* const target = reinterpret_cast<uint4*>(row.mask());
  if (threadIdx.x == 0 && !await_mask(row)) row.totals.is_late = 1;
  __syncwarp(), sync();
  if (missed_mask(row)) return;
  if (MOST_DRAFTS && !row.is_draft() && threadIdx.x < TRAIL) adjustments.forced[threadIdx.x] = ptx::acquire_from_host(&adjustments.line->forced[threadIdx.x]);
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
  const u64 ticket = adjustments.ticket = __ldcg(&adjustments.ticket) + 1;
  if (MOST_DRAFTS) ptx::store_to_host(&adjustments.line->trail[ticket % TRAIL], with_ticket(ticket, token));
  ptx::store_to_host(&adjustments.line->question, with_ticket(ticket, token));
}

// Only once under a ticket, since the host may be at work on the first drafts when a step comes again.
__device__ inline bool may_ask_for_drafts(const Adjustments& adjustments) { return __ldcg(&adjustments.drafted_ticket) != __ldcg(&adjustments.ticket); }

__device__ inline void ask_for_drafts(Adjustments& adjustments, const int* drafts, int count) {
  const u64 ticket = adjustments.drafted_ticket = __ldcg(&adjustments.ticket);
#pragma unroll 1
  for (int i = 0; i < count; ++i) ptx::store_to_host(&adjustments.line->drafts[i], with_ticket(ticket, drafts[i]));
}

// Returns the token that the grammar forces so many places after the next, or -1.
__device__ inline int forced_token(const Adjustments& adjustments, int ahead) {
  const u64 ticket = __ldcg(&adjustments.ticket) + 1 + ahead, word = __ldcg(&adjustments.forced[ticket % TRAIL]);
  return ticket_of(word) == ticket ? without_ticket(word) : -1;
}

__device__ inline void report_miss(Adjustments& adjustments) { ptx::store_to_host(&adjustments.line->misses, ++adjustments.misses); }
