// Kernels that only let time pass.
#include <rooftop/stamps.cuh>
#include "probe.cuh"

__device__ inline u64 pass_time(u64 duration) {
  const u64 start = ptx::nanoseconds();
  u64 now = start;
  while (now - start < duration) now = ptx::nanoseconds();
  return now;
}

// `counts` gets nanoseconds and cycles, from one tick of the nanosecond clock to another.
extern "C" __global__ void spin(u64 duration, long long* counts) {
  const u64 start = pass_time(1);
  const long long first_cycle = clock64();
  counts[0] = pass_time(duration) - start;
  counts[1] = clock64() - first_cycle;
}

extern "C" __global__ void __launch_bounds__(1024) stamped(u64 duration, u64* table) {
  if (threadIdx.x == 0) {
    rooftop::stamp(table, 0);
    pass_time(duration);
    rooftop::stamp(table, 1);
  }
  __syncthreads();
}
