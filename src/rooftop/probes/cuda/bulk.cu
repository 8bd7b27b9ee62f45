// Reads memory into shared memory with the bulk copy engine. One thread a block keeps `depth` copies in flight.
#include "probe.cuh"

extern "C" __global__ void bulk_read(const char* data, u64 chunks, u32 chunk_bytes, int depth, u64 timeout_ns, u32* expired) {
  const u32 slots = ptx::shared_address(ptx::dynamic_shared()), barriers = slots + depth * chunk_bytes;
  for (int slot = 0; slot < depth; ++slot) ptx::mbarrier_init(barriers + 8 * slot, 1);
  ptx::fence_before_bulk();

  const u64 deadline = ptx::nanoseconds() + timeout_ns, lap = u64(depth) * gridDim.x;
  int slot = 0;
  u32 parity = 1;  // a new barrier passes this, so the first lap does not wait
  for (u64 chunk = blockIdx.x; chunk < chunks + lap; chunk += gridDim.x) {
    while (!ptx::mbarrier_try_wait(barriers + 8 * slot, parity))
      if (ptx::nanoseconds() > deadline) {
        *expired = 1;
        return;
      }
    if (chunk < chunks)
      ptx::bulk_load(slots + slot * chunk_bytes, data + chunk * chunk_bytes, chunk_bytes, barriers + 8 * slot, ptx::evict_first_policy());
    if (++slot == depth) slot = 0, parity ^= 1;
  }
}
