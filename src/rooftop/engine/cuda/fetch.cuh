// Copies to shared memory that complete on a barrier: a bulk copy by one lane on Hopper, and else
// 16 bytes at a time by a whole warp. The lanes need not keep together.
#pragma once
#include <constants.cuh>
#include <warp.cuh>

constexpr int FETCHING_LANES = PORTABLE ? 32 : 1;  // each arrives once on the barrier

// For the barriers' initial state, and for what ordinary stores wrote.
__device__ inline void fence_before_fetches() {
  if constexpr (!PORTABLE) ptx::fence_before_bulk();
}

// Lives for as long as it takes to ask for its `bytes`.
class Fetch {
  const u32 barrier;

 public:
  __device__ Fetch(u32 barrier, u32 bytes) : barrier(barrier) {
    if constexpr (!PORTABLE) ptx::mbarrier_arrive_and_expect(barrier, bytes);
  }

  __device__ ~Fetch() {
    if constexpr (PORTABLE) ptx::mbarrier_arrive_after_copies(barrier);
  }

  __device__ void copy(u32 target, const char* source, u32 bytes, bool is_read_once) const {
    if constexpr (PORTABLE) {
#pragma unroll 8
      for (u32 at = lane_id() * 16; at < bytes; at += 512) ptx::copy_async(target + at, source + at);
    } else {
      ptx::bulk_copy(target, source, bytes, barrier, is_read_once ? ptx::evict_first_policy() : ptx::evict_normal_policy());
    }
  }
};
