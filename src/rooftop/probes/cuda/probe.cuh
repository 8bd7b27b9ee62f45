// What the probes share. A load is volatile assembly, so that the compiler can neither drop nor hoist it,
// and every result reaches a sink that the compiler cannot prove dead.
#pragma once
#include <constants.cuh>
#include <ptx.cuh>

template <int BYTES>
struct alignas(BYTES) Words {
  u32 at[BYTES / 4];

  __device__ u32 digest() const {
    u32 all = 0;
#pragma unroll
    for (u32 word : at) all ^= word;
    return all;
  }
};

template <int BYTES>
__device__ inline Words<BYTES> load_global(const Words<BYTES>* from) {
  Words<BYTES> w;
  if constexpr (BYTES == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(w.at[0]) : "l"(from));
  if constexpr (BYTES == 8) asm volatile("ld.global.v2.u32 {%0,%1}, [%2];" : "=r"(w.at[0]), "=r"(w.at[1]) : "l"(from));
  if constexpr (BYTES == 16)
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3]) : "l"(from));
  return w;
}

template <int BYTES>
__device__ inline Words<BYTES> load_shared(u32 from) {
  Words<BYTES> w;
  if constexpr (BYTES == 4) asm volatile("ld.volatile.shared.u32 %0, [%1];" : "=r"(w.at[0]) : "r"(from));
  if constexpr (BYTES == 8) asm volatile("ld.volatile.shared.v2.u32 {%0,%1}, [%2];" : "=r"(w.at[0]), "=r"(w.at[1]) : "r"(from));
  if constexpr (BYTES == 16)
    asm volatile("ld.volatile.shared.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3]) : "r"(from));
  return w;
}

__device__ inline void keep(u32 value, u32* sink) {
  if (value == 0x5eed5eed) *sink = value;
}

__device__ inline u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

__device__ inline u64 global_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Cycles that `rounds` more calls of `body` take: the slope between two lengths, which has no fixed cost in it.
template <class Body>
__device__ inline long long slope(int rounds, Body body) {
  long long difference = 0;
#pragma unroll 1
  for (int length = rounds; length <= 2 * rounds; length += rounds) {
    __syncthreads();
    const long long start = clock64();
#pragma unroll 1
    for (int round = 0; round < length; ++round) body();
    __syncthreads();
    difference = clock64() - start - difference;
  }
  return difference;
}
