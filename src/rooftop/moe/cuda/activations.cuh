// The activations of activations.py, with their slopes. The compiler drops what goes unused.
// Comparisons let a NaN through, as PyTorch does.
#pragma once
#include <constants.cuh>
#include <warp.cuh>

struct Activated {
  float value, slope, up_slope;
};

__device__ inline float sigmoid(float x) { return ptx::reciprocal(1 + ptx::exp2(-LOG2_E * x)); }

// x sigmoid(u), where u has this slope.
__device__ inline Activated swish(float x, float u, float u_slope) {
  const float opening = sigmoid(u), value = x * opening;
  return {value, fmaf(value * u_slope, 1 - opening, opening), 0};
}

__device__ inline Activated activate(float x) {
  constexpr float SQRT_HALF = 0.7071067811865476f, NORMAL_PEAK = 0.3989422804014327f;
  constexpr float TANH_SCALE = 1.5957691216057308f, TANH_CUBIC = 0.044715f;
  if constexpr (ACTIVATION == IDENTITY) return {x, 1, 0};
  if constexpr (ACTIVATION == SILU) return swish(x, x, 1);
  if constexpr (ACTIVATION == GELU_TANH) return swish(x, x * TANH_SCALE * fmaf(x * x, TANH_CUBIC, 1), fmaf(x * x, 3 * TANH_SCALE * TANH_CUBIC, TANH_SCALE));
  if constexpr (ACTIVATION == GELU) {
    const float below = fmaf(0.5f, erff(x * SQRT_HALF), 0.5f);
    return {x * below, fmaf(x * NORMAL_PEAK, ptx::exp2(-0.5f * LOG2_E * x * x), below), 0};
  }
  const float positive = x < 0 ? 0 : x;
  if constexpr (ACTIVATION == RELU2) return {positive * positive, 2 * positive, 0};
  return {positive, float(x > 0), 0};
}

__device__ inline Activated activate_gated(float gate, float up, float alpha, float limit) {
  if constexpr (ACTIVATION != CLAMPED_SWIGLU) {
    const Activated opened = activate(gate);
    return {opened.value * up, opened.slope * up, opened.value};
  }
  const float g = gate > limit ? limit : gate, factor = (up > limit ? limit : up < -limit ? -limit : up) + 1;
  const Activated opened = swish(g, alpha * g, alpha);
  return {opened.value * factor, gate > limit ? 0 : opened.slope * factor, fabsf(up) > limit ? 0 : opened.value};
}
