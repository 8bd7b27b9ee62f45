// The values of the activations in activations.py. Comparisons let a NaN through, as PyTorch does.
#pragma once
#include <constants.cuh>
#include <warp.cuh>

__device__ inline float sigmoid(float x) { return ptx::reciprocal(1 + ptx::exp2(-LOG2_E * x)); }

__device__ inline float activate(float x) {
  constexpr float SQRT_HALF = 0.7071067811865476f, TANH_SCALE = 1.5957691216057308f, TANH_CUBIC = 0.044715f;
  if constexpr (ACTIVATION == SILU) return x * sigmoid(x);
  if constexpr (ACTIVATION == GELU) return x * fmaf(0.5f, erff(x * SQRT_HALF), 0.5f);
  if constexpr (ACTIVATION == GELU_TANH) return x * sigmoid(x * TANH_SCALE * fmaf(x * x, TANH_CUBIC, 1));
  const float positive = x < 0 ? 0 : x;
  return ACTIVATION == RELU2 ? positive * positive : positive;
}

__device__ inline float activate_gated(float gate, float up, float alpha, float limit) {
  if constexpr (ACTIVATION != CLAMPED_SWIGLU) return activate(gate) * up;
  const float g = gate > limit ? limit : gate, u = up > limit ? limit : up < -limit ? -limit : up;
  return g * sigmoid(alpha * g) * (u + 1);
}
