// The model's arithmetic, apart from the products. Decoding and prefill have the same bits because both call this.
#pragma once
#include <constants.cuh>
#include <warp.cuh>

__device__ inline float squares(float2 pair) { return fmaf(pair.x, pair.x, pair.y * pair.y); }

__device__ inline bool is_nan(float x) { return x != x; }

// A row's squares are summed by tile. This is a lane's share of those sums; `load` gives four of them.
template <class Load>
__device__ inline float lane_sum_squares(int width, Load load) {
  float sum_squares = 0;
#pragma unroll
  for (int i = 0; i < width / 128; ++i) {
    const float4 tiles = load(i * 32 + lane_id());
    sum_squares += (tiles.x + tiles.y) + (tiles.z + tiles.w);
  }
  return sum_squares;
}

__device__ inline float rms_scale(float lane_sum_squares, int size, float epsilon) {
  return rsqrtf(fmaf(lanes_sum(lane_sum_squares), 1.0f / size, epsilon));
}

__device__ inline u32 times_gain(float2 residual, float2 gain) { return ptx::pack_bf16(residual.x * gain.x, residual.y * gain.y); }

__device__ inline float2 added(float2 first, float2 second) { return make_float2(first.x + second.x, first.y + second.y); }

__device__ inline float2 scaled(float2 sums, float scale, float2 bias) { return make_float2(fmaf(sums.x, scale, bias.x), fmaf(sums.y, scale, bias.y)); }

// Of the blocks that shared a product's sum. All loads come first.
template <int MOST>
__device__ inline float2 sum_of_terms(const float2* first, int count, u32 stride) {
  float2 terms[MOST] = {}, sums = {};
#pragma unroll
  for (int i = 0; i < MOST; ++i)
    if (i < count) terms[i] = __ldcg(first + i * stride);
#pragma unroll
  for (const float2& term : terms) sums = added(sums, term);
  return sums;
}

__device__ inline float sigmoid_of_log2(float x) { return ptx::reciprocal(1 + ptx::exp2(-x)); }

// SiLU, or GELU in its tanh form, which is a sigmoid too.
__device__ inline float activated(float x, bool is_gelu) {
  constexpr float SLOPE = 2 * 0.7978845608028654f * LOG2_E;
  return x * sigmoid_of_log2(x * (is_gelu ? fmaf(x * x, 0.044715f * SLOPE, SLOPE) : LOG2_E));
}

// cap * tanh(logit / cap), if there is a cap. An infinite logit becomes NaN, and so stays an error.
__device__ inline float capped(float logit, float cap) {
  if (cap == 0) return logit;
  return fmaf(2 * cap, sigmoid_of_log2(logit * (2 * LOG2_E * ptx::reciprocal(cap))), -cap) + (logit - logit);
}

__device__ inline float2 weighted_sum(float2 so_far, float weight, float2 y) {
  return make_float2(fmaf(weight, y.x, so_far.x), fmaf(weight, y.y, so_far.y));
}

// Probabilities are summed as fixed-point integers, so that their order does not matter.

constexpr float UNIT_MASS = 0x1p40f;  // of the likeliest token

__device__ inline u64 mass_of(float log_ratio) { return __float2ull_rn(ptx::exp2(log_ratio * LOG2_E) * UNIT_MASS); }
__device__ inline float log_of_mass(u64 mass) { return logf(float(mass) * (1 / UNIT_MASS)); }
