// One thread follows a ring of addresses, so that each load waits for the one before and nothing else.
#include "probe.cuh"

template <class Hop>
__device__ inline void chase(int rounds, int samples, long long* cycles, Hop hop) {
  const auto round = [&] {
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) hop();
  };
  round();
#pragma unroll 1
  for (int sample = 0; sample < samples; ++sample) cycles[sample] = slope(rounds, round);
}

// First the whole block makes laps in the ring's order, which leaves the caches as the chase itself would, but far sooner.
extern "C" __global__ void chase_global(const char* memory, const u32* order, u32 nodes, u64 stride, int laps,
                                        int rounds, int samples, long long* cycles, u32* sink) {
  const auto node_at = [&](u32 step) { return memory + __ldcs(order + step) * stride; };
  u32 digest = 0;
  for (int lap = 0; lap < laps; ++lap)
    for (u32 first = 0; first < nodes; first += blockDim.x) {
      if (first + threadIdx.x < nodes) digest ^= load_global(reinterpret_cast<const Words<4>*>(node_at(first + threadIdx.x))).digest();
      __syncthreads();
    }
  keep(digest, sink);
  if (threadIdx.x > 0) return;
  const char* node = node_at(0);
  chase(rounds, samples, cycles, [&] { asm volatile("ld.global.u64 %0, [%0];" : "+l"(node)); });
  keep(u32(u64(node)), sink);
}

extern "C" __global__ void chase_shared(const long long* next, int nodes, int rounds, int samples, long long* cycles, u32* sink) {
  u32* ring = reinterpret_cast<u32*>(ptx::dynamic_shared());
  for (int i = 0; i < nodes; ++i) ring[i] = ptx::shared_address(ring + next[i]);
  __syncthreads();
  u32 node = ring[threadIdx.x];
  chase(rounds, samples, cycles, [&] { node = load_shared<4>(node).at[0]; });
  keep(node, sink);
}
