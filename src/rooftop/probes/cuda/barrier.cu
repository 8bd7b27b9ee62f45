// A counter barrier among the first `members` blocks. Where a block has warps beyond its first, they read memory at full speed.
#include "probe.cuh"

struct Counters {
  alignas(128) u32 arrivals;
  alignas(128) u32 finished;
  u32 expired;
};

__device__ inline void wait_for(const u32* word, u32 value, u64 deadline, Counters* counters) {
  while (ptx::load_acquire(word) < value)
    if (ptx::nanoseconds() > deadline) {
      counters->expired = 1;
      return;
    }
}

// `times` gets block 0's clock after each `rounds` barriers.
extern "C" __global__ void __launch_bounds__(1024)
barriers(Counters* counters, u32 members, int rounds, int samples, u64* times, u64 timeout_ns, const Words<16>* data, u32 tiles, u32* sink) {
  __shared__ volatile bool done;
  done = false;
  __syncthreads();
  const u64 deadline = ptx::nanoseconds() + timeout_ns;

  if (threadIdx.x >= 32) {
    u32 digest = 0;
    for (u32 tile = blockIdx.x; !done; tile = (tile + gridDim.x) % tiles)  // the first warp's deadline ends this too
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) digest ^= load_global(data + (u64(tile) * UNROLL + i) * (blockDim.x - 32) + threadIdx.x - 32).digest();
    keep(digest, sink);
    return;
  }

  if (blockIdx.x < members)
    for (int sample = 0, passed = 0; sample < samples; ++sample) {
      for (int round = 0; round < rounds; ++round) {
        if (threadIdx.x == 0) {
          ptx::add_release(&counters->arrivals, 1);
          wait_for(&counters->arrivals, ++passed * members, deadline, counters);
        }
        ptx::barrier<1, 32>();
      }
      if (global_thread() == 0) times[sample] = ptx::nanoseconds();
    }
  if (global_thread() == 0) ptx::add_release(&counters->finished, 1);
  if (threadIdx.x == 0) wait_for(&counters->finished, 1, deadline, counters), done = true;
}
