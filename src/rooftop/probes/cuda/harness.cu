// The timing harness's own kernels.
#include "probe.cuh"

// Keeps the stream waiting until the host has queued what follows. Both words are host memory.
extern "C" __global__ void hold(const u32* released, u32 ticket, u64 timeout_ns, u32* expired) {
  for (const u64 start = ptx::nanoseconds(); int(ptx::load_from_host(released) - ticket) < 0;)
    if (ptx::nanoseconds() - start > timeout_ns) {
      *expired = 1;
      return;
    }
}

// Reads, since writing would leave dirty lines for the timed work to write back.
extern "C" __global__ void flush(const Words<16>* data, u32* sink) {
  u32 digest = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) digest ^= load_global(data + (u64(blockIdx.x) * 4 + i) * blockDim.x + threadIdx.x).digest();
  keep(digest, sink);
}

extern "C" __global__ void empty() {}
