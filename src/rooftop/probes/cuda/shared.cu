// Every warp reads shared memory with its lanes `stride` accesses of WIDTH bytes apart. No two lanes
// share an address, so a broadcast cannot hide a conflict.
#include "probe.cuh"

extern "C" __global__ void __launch_bounds__(1024) read_shared(int stride, int rounds, long long* cycles, u32* sink) {
  u32* memory = reinterpret_cast<u32*>(ptx::dynamic_shared());
  for (int i = threadIdx.x; i < (32 * stride * WIDTH + UNROLL * 128) / 4; i += blockDim.x) memory[i] = mix(i);
  const u32 address = ptx::shared_address(memory) + threadIdx.x % 32 * stride * WIDTH;
  u32 digest = 0;
  const long long taken = slope(rounds, [&] {
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) digest ^= load_shared<WIDTH>(address + i * 128).digest();
  });
  if (threadIdx.x == 0) cycles[blockIdx.x] = taken;
  keep(digest, sink);
}
