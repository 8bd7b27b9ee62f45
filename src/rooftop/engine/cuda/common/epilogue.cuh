// What becomes of a product's sums, for decoding and prefill alike. program/phases.py lists the epilogues.
// Beside those, each expert's TERM of a row's weighted sum is rounded to bf16.
#pragma once
#include "common/arithmetic.cuh"

struct Nonlinearity {
  bool is_gelu;
  float cap;  // of the logits; 0: none
};

// A NaN passes through the limits.
__device__ inline float gated(float gate, float up, Nonlinearity f) {
  if (!CLAMPS) return activated(gate, f.is_gelu) * up;
  constexpr int SLOPE_BITS = CLAMP_BITS[0], LIMIT_BITS = CLAMP_BITS[1];
  const float limit = __uint_as_float(LIMIT_BITS);
  gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
  return (up + 1) * gate * sigmoid_of_log2(gate * __uint_as_float(SLOPE_BITS));
}

// The type of a result says where it goes: float32 is kept as it is, and bf16 is the next product's input.
template <int WHICH>
struct Epilogue {
  static constexpr int KIND = WHICH;
  static constexpr bool IS_SCALED = KIND != ADD && KIND != TERM;
  static constexpr bool HAS_OPERAND = KIND == GATE_EMBEDDING;  // the layer's embedding

  // Takes two neighbouring outputs.
  __device__ static auto apply(float2 sums, float scale, float2 bias, float2 operand, Nonlinearity f) {
    const float2 y = scaled(sums, scale, bias);
    if constexpr (KIND == ADD) return sums;  // which began as residual + bias
    if constexpr (KIND == TERM) return EXPERT_BIASES ? ptx::pack_bf16(sums.x + bias.x, sums.y + bias.y) : ptx::pack_bf16(sums.x, sums.y);
    if constexpr (KIND == STORE) return y;
    if constexpr (KIND == GATE) return u16(ptx::pack_bf16(gated(y.x, y.y, f), 0));  // gate and up rows alternate
    if constexpr (KIND == GATE_EMBEDDING) return ptx::pack_bf16(activated(y.x, f.is_gelu) * operand.x, activated(y.y, f.is_gelu) * operand.y);
    if constexpr (KIND == LOGITS) return make_float2(capped(y.x, f.cap), capped(y.y, f.cap));
  }
};

// Calls act(Epilogue<kind>()). Those that are not in the mask cost the kernel nothing.
template <u32 MASK, int CANDIDATE = 0, class Act>
__device__ inline void with_epilogue(int kind, Act act) {
  if constexpr (MASK >> CANDIDATE & 1)
    if (MASK >> CANDIDATE == 1 || kind == CANDIDATE) return act(Epilogue<CANDIDATE>());
  if constexpr (MASK >> CANDIDATE > 1) with_epilogue<MASK, CANDIDATE + 1>(kind, act);
}
