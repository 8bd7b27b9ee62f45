// One thread follows a ring of addresses, so that each load waits for the one before and nothing else.
#include "probe.cuh"

template <class Hop>
__device__ inline void chase(int warm_rounds, int rounds, int samples, long long* cycles, Hop hop) {
  const auto round = [&] {
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) hop();
  };
#pragma unroll 1
  for (int i = 0; i < warm_rounds; ++i) round();
#pragma unroll 1
  for (int sample = 0; sample < samples; ++sample) cycles[sample] = slope(rounds, round);
}

extern "C" __global__ void chase_global(u64 node, int warm_rounds, int rounds, int samples, long long* cycles, u32* sink) {
  chase(warm_rounds, rounds, samples, cycles, [&] { asm volatile("ld.global.u64 %0, [%0];" : "+l"(node)); });
  keep(u32(node), sink);
}

extern "C" __global__ void chase_shared(const long long* next, int nodes, int rounds, int samples, long long* cycles, u32* sink) {
  u32* ring = reinterpret_cast<u32*>(ptx::dynamic_shared());
  for (int i = 0; i < nodes; ++i) ring[i] = ptx::shared_address(ring + next[i]);
  __syncthreads();
  u32 node = ring[threadIdx.x];
  chase(1, rounds, samples, cycles, [&] { node = load_shared<4>(node).at[0]; });
  keep(node, sink);
}
