// CHAINS independent chains of fused multiply-adds in each thread, in float64 if DOUBLE.
// x * x - 1.9 is chaotic and stays within (-2, 2), so the bits keep changing as real data's do.
#include "probe.cuh"

template <class Real>
__device__ inline void iterate(Real offset, int rounds, long long* cycles, u32* sink) {
  Real x[CHAINS];
#pragma unroll
  for (int chain = 0; chain < CHAINS; ++chain) x[chain] = Real(mix(global_thread() * CHAINS + chain)) * Real(0x1p-32);
  const long long taken = slope(rounds, [&] {
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) x[i % CHAINS] = fma(x[i % CHAINS], x[i % CHAINS], offset);
  });
  if (threadIdx.x == 0) cycles[blockIdx.x] = taken;
#pragma unroll
  for (Real value : x) keep(__float_as_uint(value), sink);
}

extern "C" __global__ void __launch_bounds__(1024) multiply_add(float offset, int rounds, long long* cycles, u32* sink) {
  if constexpr (DOUBLE) iterate<double>(offset, rounds, cycles, sink);
  else iterate<float>(offset, rounds, cycles, sink);
}
