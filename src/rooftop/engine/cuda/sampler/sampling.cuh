// Sampling over the whole vocabulary, spread over the grid. sampling.py states the rule.
//
// Top-k and top-p each find their threshold by a radix selection, a digit of the logit's key to a
// phase. Probabilities are summed as fixed-point integers, so how the blocks divide a row changes no bit.
#pragma once
#include "common/arithmetic.cuh"
#include "common/ordered.cuh"
#include "sampler/adjust.cuh"

constexpr int DIGIT_BITS = 32 / ROUNDS;
static_assert(DIGITS == 1 << DIGIT_BITS && DIGITS == COMPUTE_THREADS && VOCABULARY < 1 << 23);

__device__ inline bool filters_by(const Sequence& sequence, int kind) {
  return sequence.inverse_temperature > 0 && (kind == TOP_K ? sequence.top_k > 0 : sequence.top_p < 1);
}

// The finaliser of SplitMix64.
__device__ inline u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

__device__ inline u64 branch(u64 key, u32 index) { return scramble(key + (index + 1ull) * 0x9e3779b97f4a7c15ull); }

// Small uniforms win, because floats are densest there.
__device__ inline float gumbel_noise(u64 key, int token) {
  const float uniform = min((float(u32(branch(key, token) >> 32)) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}

// The leading digits of the largest key at which the weight from the top reaches the filter's target. One warp.
__device__ inline u32 find_threshold(const Tally& tally, const Sequence& sequence, int kind, int rounds) {
  constexpr int PER_LANE = DIGITS / 32;
  u32 digits = 0;
  u64 target = sequence.top_k;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    const int highest = DIGITS - 1 - lane_id() * PER_LANE;
    u64 weights[PER_LANE], mine = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) mine += weights[i] = __ldcg(&tally.histograms[kind == TOP_P][round][highest - i]);
    const u64 through_mine = lanes_running_sum(mine), total = __shfl_sync(ALL_LANES, through_mine, 31);
    if (kind == TOP_P && round == 0) target = max(1ull, min(total, __double2ull_ru(double(total) * sequence.top_p)));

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

__device__ inline void count_digits(const Share& share, const float* logits, int kind, int round, float top) {
  SamplingScratch& scratch = shared().sampling;
  const u32 digits = scratch.threshold[kind == TOP_P], floor = kind == TOP_P ? scratch.threshold[0] : 0;
  const float inverse_temperature = share.sequence.inverse_temperature;
  share.for_each_logit(logits, [&](int, float logit) {
    const u32 key = key_of(logit), leading = key >> (32 - DIGIT_BITS * (round + 1));
    if (key < floor || leading / DIGITS != digits) return;
    const u64 weight = kind == TOP_P ? mass_of((logit - top) * inverse_temperature) : 1;
    if (!weight) return;
    const u32 carry = atomicAdd(&scratch.low[leading % DIGITS], u32(weight)) > ~u32(weight);
    if (const u32 high = u32(weight >> 32) + carry) atomicAdd(&scratch.high[leading % DIGITS], high);
  });
  compute_sync();
  if (const u64 weight = u64(scratch.high[threadIdx.x]) << 32 | scratch.low[threadIdx.x])
    atomicAdd(&share.tally.histograms[kind == TOP_P][round][threadIdx.x], weight);
}

__device__ inline void draw(const Share& share, const float* logits, float top) {
  const Sequence sequence = share.sequence;
  const u32 floor = max(shared().sampling.threshold[0], shared().sampling.threshold[1]);
  const u64 key = branch(branch(sequence.seed, 0), share.row.position);
  u64 drawn = 0, mass = 0;
  share.for_each_logit(logits, [&](int token, float logit) {
    mass += mass_of(logit - top);
    const float log_ratio = (logit - top) * sequence.inverse_temperature;
    if (sequence.inverse_temperature > 0 && key_of(logit) >= floor && log_ratio >= sequence.log_min_p)
      drawn = max(drawn, ballot_of(log_ratio + gumbel_noise(key, token), token));
  });
  drawn = lanes_max(drawn), mass = lanes_sum(mass);
  if (lane_id() == 0 && drawn) atomicMax(&share.tally.drawn, drawn);
  if (lane_id() == 0 && sequence.wants_logprobs && logits == share.row.logits) atomicAdd(&share.tally.mass, mass);
}

// The SURVEY, a round of TOP_K or TOP_P, or the DRAW.
__device__ inline void sample(const Arguments& args, const Phase& phase) {
  SamplingScratch& scratch = shared().sampling;
  const Step& step = shared().step;
  const int shares = max(1, int(gridDim.x) / step.drawers), width = ceil_div(VOCABULARY, shares);
  for (int number = blockIdx.x; number < step.drawers * shares; number += gridDim.x) {
    const int row = step.drawer[number / shares], first = number % shares * width;
    const Share share = {step.row[row], args.control->sequences[step.row[row].slot], args.tallies[row], first, min(first + width, VOCABULARY)};
    const float* logits = share.row.logits;
    float top = value_of(__ldcg(&share.tally.best));
    if (!is_finite(top)) continue;
    if (const Survey* survey = share.sequence.survey) {
      if (phase.kind == SURVEY && survey->adjusted) adjust(share, top);
      if (phase.kind == SURVEY && survey->top_count) find_peaks(share);
      if (phase.kind == DRAW && survey->top_count) rank_tokens(share);
      if (survey->adjusted) logits = survey->adjusted, top = value_of(__ldcg(&survey->favourite));
    }
    if (phase.kind == SURVEY || !is_finite(top) || (phase.kind != DRAW && !filters_by(share.sequence, phase.kind))) continue;

    if (warp_id() < 2) {
      const int filter = TOP_K + warp_id(), rounds = filter < phase.kind ? ROUNDS : filter == phase.kind ? phase.index : 0;
      static_assert(TOP_P == TOP_K + 1 && DRAW > TOP_P);
      const u32 digits = find_threshold(share.tally, share.sequence, filter, filters_by(share.sequence, filter) ? rounds : 0);
      if (lane_id() == 0) scratch.threshold[warp_id()] = digits;
    }
    scratch.low[threadIdx.x] = scratch.high[threadIdx.x] = 0;
    compute_sync();
    if (phase.kind == DRAW) draw(share, logits, top);
    else count_digits(share, logits, phase.kind, phase.index, top);
    compute_sync();
  }
}

__device__ inline void clear_histograms(const Arguments& args) {
  const Step& step = shared().step;
  for (int i = blockIdx.x; i < step.drawers * 2 * ROUNDS; i += gridDim.x)
    args.tallies[step.drawer[i / (2 * ROUNDS)]].histograms[i / ROUNDS % 2][i % ROUNDS][threadIdx.x] = 0;
}
