// Floats as integers of the same order, so that integer atomics can find a maximum.
#pragma once
#include <warp.cuh>

// NaN ranks above everything, and so cannot hide behind a larger logit.
__device__ inline u32 key_of(float value) {
  if (value != value) return ~0u;
  const u32 bits = __float_as_uint(value + 0.0f);  // -0 becomes 0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// The largest such key names the largest value and its token. Among equal values the lowest token wins.
__device__ inline u64 argmax_key(float value, int token) { return u64(key_of(value)) << 32 | u32(~token); }
__device__ inline int token_of(u64 argmax) { return ~u32(argmax); }

__device__ inline float value_of(u64 argmax) {
  const u32 key = argmax >> 32;
  return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key);
}

__device__ inline bool is_finite(float value) { return (__float_as_uint(value) >> 23 & 0xff) != 0xff; }
