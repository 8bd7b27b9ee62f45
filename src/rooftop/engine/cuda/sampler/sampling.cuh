// Sampling over the whole vocabulary, spread over the grid. reference/sampling.py states the rule.
//
// Top-k and top-p each find their threshold by a radix selection, a digit of the logit's key to a
// phase. Probabilities are summed as fixed-point integers, so how the blocks divide a row changes no bit.
#pragma once
#include "common/arithmetic.cuh"
#include "common/ordered.cuh"
#include "sampler/adjust.cuh"

constexpr int DIGIT_BITS = 32 / ROUNDS;
static_assert(DIGITS == 1 << DIGIT_BITS && VOCABULARY < 1 << TOKEN_BITS);

struct SamplingScratch {
  u32 low[DIGITS], high[DIGITS];  // halves of a histogram; shared memory has no native 64-bit add
  u32 threshold[2];
};

__device__ inline bool needs_draw(const Sequence& sequence) {
  return sequence.inverse_temperature > 0 || sequence.logprobs || sequence.adjustments;
}

__device__ inline bool filters_by(const Sequence& sequence, int stage) {
  return sequence.inverse_temperature > 0 && (stage == TOP_K ? sequence.top_k > 0 : sequence.top_p < 1);
}

// The finaliser of SplitMix64.
__device__ inline u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

__device__ inline u64 branch(u64 key, u32 index) { return scramble(key + (index + 1ull) * 0x9e3779b97f4a7c15ull); }

__device__ inline u64 noise_key(const SampledRow& row) { return branch(branch(row.sequence.seed, 0), row.position); }
__device__ inline u32 noise_bits(u64 key, int token) { return branch(key, token) >> 32; }

// Small uniforms win, because floats are densest there.
__device__ inline float gumbel_noise(u32 bits) {
  const float chance = min((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -logf(-log1pf(-chance));
}

// The noise is below -log(chance). This spares nearly every token its two logarithms.
__device__ inline float most_noise(u32 bits) { return 0.6932f * (__clz(bits) + 1); }

// The leading digits of the largest key at which the weight from the top reaches the filter's target. One warp.
__device__ inline u32 find_threshold(const RowTotals& totals, const Sequence& sequence, int stage, int rounds) {
  constexpr int PER_LANE = DIGITS / 32;
  u32 digits = 0;
  u64 target = sequence.top_k;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    const int highest = DIGITS - 1 - ptx::settled(lane_id()) * PER_LANE;
    u64 weights[PER_LANE], mine = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) mine += weights[i] = __ldcg(&totals.histograms[stage == TOP_P][round][highest - i]);
    const u64 through_mine = lanes_running_sum(mine), total = __shfl_sync(ALL_LANES, through_mine, 31);
    if (stage == TOP_P && round == 0) target = max(1ull, min(total, __double2ull_ru(double(total) * sequence.top_p)));

    u64 above = through_mine - mine;
    int digit = highest;
#pragma unroll
    for (int i = 0; i < PER_LANE - 1; ++i)
      if (digit == highest - i && above + weights[i] < target) above += weights[i], --digit;
    const int finder = __popc(__ballot_sync(ALL_LANES, through_mine < target)) % 32;
    digits = digits << DIGIT_BITS | __shfl_sync(ALL_LANES, digit, finder);
    target -= __shfl_sync(ALL_LANES, above, finder);
  }
  return digits;
}

template <class Sync>
__device__ inline void count_digits(const LogitSlice& slice, const float* logits, int stage, int round, float top, SamplingScratch& scratch, Sync sync) {
  const u32 digits = scratch.threshold[stage == TOP_P], floor = stage == TOP_P ? scratch.threshold[0] : 0;
  const float inverse_temperature = slice.sequence.inverse_temperature;
  slice.for_each_logit(logits, [&](int, float logit) {
    const u32 key = key_of(logit), leading = key >> (32 - DIGIT_BITS * (round + 1));
    if (key < floor || leading / DIGITS != digits) return;
    const u64 weight = stage == TOP_P ? mass_of((logit - top) * inverse_temperature) : 1;
    if (!weight) return;
    const u32 carry = atomicAdd(&scratch.low[leading % DIGITS], u32(weight)) > ~u32(weight);
    if (const u32 high = u32(weight >> 32) + carry) atomicAdd(&scratch.high[leading % DIGITS], high);
  });
  sync();
  if (const u64 weight = u64(scratch.high[threadIdx.x]) << 32 | scratch.low[threadIdx.x])
    atomicAdd(&slice.totals.histograms[stage == TOP_P][round][threadIdx.x], weight);
}

// What the filters leave of a row's logits.
struct Kept {
  u32 floor;
  float top, inverse_temperature, log_min_p;

  __device__ float log_ratio(float logit) const { return (logit - top) * inverse_temperature; }
  __device__ bool has(float logit) const { return key_of(logit) >= floor && log_ratio(logit) >= log_min_p; }
};

__device__ inline void draw(const LogitSlice& slice, const float* logits, Kept kept) {
  const bool sums_raw = slice.sequence.logprobs == RAW_LOGPROBS && logits == slice.logits;
  const u64 key = noise_key(slice);
  u64 drawn = 0, mass = 0;
  float leading = minus_infinity();  // in this warp
  const auto visit = [&](int token, float logit) {
    if (sums_raw) mass += mass_of(logit - kept.top);
    const float log_ratio = kept.log_ratio(logit);
    const u32 bits = noise_bits(key, token);
    if (kept.inverse_temperature > 0 && !(log_ratio + most_noise(bits) < leading) && kept.has(logit))
      drawn = max(drawn, argmax_key(log_ratio + gumbel_noise(bits), token));
  };
  slice.for_each([=](int token) { return __ldcg(logits + token); }, visit, [&] { leading = value_of(u64(__reduce_max_sync(ALL_LANES, u32(drawn >> 32))) << 32); });
  drawn = lanes_max(drawn), mass = lanes_sum(mass);
  if (lane_id() == 0 && drawn) atomicMax(&slice.totals.drawn, drawn);
  if (lane_id() == 0 && mass) atomicAdd(&slice.totals.mass, mass);
}

// Sums what processed log-probs need, and ranks the likeliest tokens of either kind.
__device__ inline void report(const LogitSlice& slice, const float* logits, Kept kept) {
  const bool is_processed = slice.sequence.logprobs == PROCESSED_LOGPROBS;
  if (is_processed) {
    u64 mass = 0;
    slice.for_each_logit(logits, [&](int, float logit) { mass += kept.has(logit) ? mass_of(kept.log_ratio(logit)) : 0; });
    mass = lanes_sum(mass);
    if (lane_id() == 0) atomicAdd(&slice.totals.mass, mass);
  }
  if (slice.sequence.adjustments && slice.sequence.adjustments->top_count)
    rank_tokens(slice, [&](float logit) { return !is_processed || (is_finite(logit) && kept.has(logit)); });
}

// Runs ADJUST, a round of TOP_K or TOP_P, or the DRAW on a slice, by SAMPLING_THREADS threads that `sync` joins.
template <class Sync>
__device__ inline void sample(const LogitSlice& slice, int stage, int round, SamplingScratch& scratch, Sync sync) {
  const float* logits = slice.logits;
  float top = value_of(__ldcg(&slice.totals.best));
  if (!is_finite(top)) return;
  if (const Adjustments* adjustments = slice.sequence.adjustments) {
    if (missed_mask(slice)) return;
    if (stage == ADJUST && adjustments->adjusted) adjust(slice, top);
    if (stage == ADJUST && adjustments->top_count) find_peaks(slice);
    if (adjustments->adjusted) logits = slice.adjusted(), top = value_of(__ldcg(&slice.totals.favourite));
  }
  if (stage == ADJUST || !is_finite(top) || (stage != DRAW && !filters_by(slice.sequence, stage))) return;

  if (warp_id() < 2) {
    const int filter = TOP_K + warp_id(), rounds = filter < stage ? ROUNDS : filter == stage ? round : 0;
    static_assert(TOP_P == TOP_K + 1 && DRAW > TOP_P);
    const u32 digits = find_threshold(slice.totals, slice.sequence, filter, filters_by(slice.sequence, filter) ? rounds : 0);
    if (lane_id() == 0) scratch.threshold[warp_id()] = digits;
  }
  scratch.low[threadIdx.x] = scratch.high[threadIdx.x] = 0;
  sync();
  if (stage == DRAW) {
    const Kept kept = {max(scratch.threshold[0], scratch.threshold[1]), top, slice.sequence.inverse_temperature, slice.sequence.log_min_p};
    report(slice, logits, kept), draw(slice, logits, kept);
  } else {
    count_digits(slice, logits, stage, round, top, scratch, sync);
  }
  sync();
}

// Spreads the work over the grid. totals_of(i) gives a row's.
template <class TotalsOf>
__device__ inline void clear_tables(int rows, TotalsOf totals_of) {
  for (int i = blockIdx.x; i < rows * 2 * ROUNDS; i += gridDim.x) {
    RowTotals& totals = totals_of(i / (2 * ROUNDS));
    totals.histograms[i / ROUNDS % 2][i % ROUNDS][threadIdx.x] = 0;
    if (i % (2 * ROUNDS) == 0 && threadIdx.x < PEAKS) totals.peaks[threadIdx.x] = totals.ranked[threadIdx.x % MAX_TOP_LOGPROBS] = 0;
  }
}
