// What only some rows ask of sampling: a bias, penalties, a mask and a least length, and their likeliest tokens.
// Each logit is adjusted by itself, and the ranking is of integers, so no order of work changes a bit.
#pragma once
#include "common/arithmetic.cuh"
#include "common/ordered.cuh"
#include "sampler/mask.cuh"

static_assert(MAX_TOP_LOGPROBS <= PEAKS && PEAKS == 32);

// Stores the logits that the filters and the draw will read. The mass of raw log-probs is summed here.
__device__ inline void adjust(const LogitSlice& slice, float top) {
  const Adjustments& adjustments = *slice.sequence.adjustments;
  const Penalties penalties = adjustments.penalties;
  const float *const raw = slice.logits, *const bias = adjustments.bias;
  const u32 *const uses = adjustments.uses, *const mask = adjustments.mask ? slice.mask() : nullptr;
  float* const adjusted = slice.adjusted();
  const bool is_too_short = slice.position + 1 < adjustments.min_length;

  struct Token { float logit, bias; u32 uses, allowed; };
  const auto load = [=](int id) { return Token{__ldcg(raw + id), bias ? __ldcg(bias + id) : 0, bias ? __ldcg(uses + id) : 0, mask ? __ldcg(mask + id / 32) : ~0u}; };
  u64 favourite = 0, mass = 0;
  slice.for_each(load, [&](int id, Token token) {
    mass += mass_of(token.logit - top);
    float logit = token.logit + token.bias;
#pragma unroll 1
    for (int i = 0; slice.is_draft() && bias && i < slice.depth; ++i) token.uses += slice.drafts[i] == id ? USE_AS_OUTPUT : 0;
    if (token.uses) logit *= logit > 0 ? penalties.inverse_repetition : penalties.repetition;
    if (const u32 count = token.uses / USE_AS_OUTPUT) logit -= float(count) * penalties.frequency + penalties.presence;
    if (!(token.allowed >> id % 32 & 1) || (is_too_short && is_end_token(slice.sequence, id))) logit = minus_infinity();
    adjusted[id] = logit;
    favourite = max(favourite, argmax_key(logit, id));
  }, [] {});
  favourite = lanes_max(favourite), mass = lanes_sum(mass);
  if (lane_id() == 0) atomicMax(&slice.totals.favourite, favourite);
  if (lane_id() == 0 && slice.sequence.logprobs == RAW_LOGPROBS) atomicAdd(&slice.totals.mass, mass);
}

struct LogSoftmax {
  float top, scale, log_mass;
  __device__ float of(float logit) const { return (logit - top) * scale - log_mass; }
};

// The lanes of all warps part the tokens into 32 sets. The n-th best of the sets' peaks is no better than the n-th best token.
__device__ inline void find_peaks(const LogitSlice& slice) {
  u64 peak = 0;
  // A thread reads only those adjusted logits that it has just stored itself.
  slice.for_each_logit(slice.reported(), [&](int token, float logit) { peak = max(peak, argmax_key(logit, token)); });
  atomicMax(&slice.totals.peaks[lane_id()], peak);
}

// A phase later, the few dozen tokens above that bound sort themselves. Each goes down the list, and at every
// place leaves the better of itself and what it finds there.
template <class Competes>
__device__ inline void rank_tokens(const LogitSlice& slice, Competes competes) {
  const int count = slice.sequence.adjustments->top_count;
  const u64 peak = __ldcg(&slice.totals.peaks[lane_id()]);
  int above = 0;
#pragma unroll 4
  for (int other = 0; other < PEAKS; ++other) above += __shfl_sync(ALL_LANES, peak, other) > peak;
  const u64 bound = lanes_max(above + 1 >= count ? peak : 0);

  slice.for_each_logit(slice.reported(), [&](int token, float logit) {
    u64 key = competes(logit) ? argmax_key(logit, token) : 0;
#pragma unroll 1
    for (int place = 0; place < count && key && key >= bound; ++place) key = min(key, atomicMax(&slice.totals.ranked[place], key));
  });
}

__device__ inline u64 journal_entry(int token, float logprob) { return u64(__float_as_uint(logprob)) << 32 | u32(token); }

// Once `token` is chosen: asks for the next mask, counts it, and reports the ranking. One thread.
__device__ inline void close_adjustments(const Sequence& sequence, const RowTotals& totals, int token, LogSoftmax softmax) {
  Adjustments& adjustments = *sequence.adjustments;
  if (adjustments.mask) ask_for_mask(adjustments, token);
  if (adjustments.uses) atomicAdd(adjustments.uses + token, u32(USE_AS_OUTPUT));
  const int count = adjustments.top_count;
  u64* const entries = sequence.rankings + sequence.sampled * MAX_TOP_LOGPROBS;
#pragma unroll 1
  for (int place = 0; place < count; ++place) {
    const u64 key = __ldcg(&totals.ranked[place]);
    ptx::store_to_host(entries + place, key ? journal_entry(token_of(key), softmax.of(value_of(key))) : journal_entry(NOT_FINITE, 0));
  }
}
