// Small arithmetic, and sums across a warp's lanes in a fixed order.
#pragma once
#include <ptx.cuh>

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ inline float minus_infinity() { return __uint_as_float(0xff800000u); }
__device__ inline float2 unpack_bf16(u32 pair) {
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

// Some of a lane's sums, as the array that a product takes.
template <int COUNT>
__device__ inline auto& part_of(float* sums, int first) { return *reinterpret_cast<float(*)[COUNT]>(sums + first); }

__device__ inline int lane_id() { return threadIdx.x % 32; }
__device__ inline int warp_id() { return threadIdx.x / 32; }

// Tells the compiler that all lanes agree, so that it may use uniform registers and knows that no branch parts them.
template <class T>
__device__ inline T uniform(T value) { return __shfl_sync(ALL_LANES, value, 0); }

__device__ inline bool lanes_any(bool vote) { return __any_sync(ALL_LANES, vote); }

// Every lane gets the result of its aligned group of LANES.
template <int LANES = 32, class T>
__device__ inline T lanes_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

template <int LANES = 32, class T>
__device__ inline T lanes_max(T value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// The sum over this lane and all below it.
template <class T>
__device__ inline T lanes_running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_id() >= distance) value += below;
  }
  return value;
}
