// Copies to shared memory that complete on a barrier: a bulk copy by one lane on Hopper, and else
// 16 bytes at a time by FETCHING_WARPS neighbouring warps. The lanes need not keep together.
#pragma once
#include <constants.cuh>
#include <hopper.cuh>
#include <warp.cuh>

constexpr int FETCHING_LANES = PORTABLE ? 32 * FETCHING_WARPS : 1;  // each arrives once on the barrier

__device__ inline bool is_fetching_lane() {
  if constexpr (PORTABLE) return true;
  else return ptx::elect_one();
}

// For the barriers' initial state, and for what ordinary stores wrote.
__device__ inline void fence_before_fetches() {
  if constexpr (!PORTABLE) ptx::fence_before_bulk();
}

// Lives for as long as it takes to ask for its `bytes`. Its slot's readers must have released it.
class Fetch {
  const u32 barrier;

 public:
  __device__ Fetch(u32 barrier, u32 bytes) : barrier(barrier) {
    // The readers' loads and the copy are in different proxies, which a barrier alone does not order.
    if constexpr (!PORTABLE) ptx::fence_shared_for_async(), ptx::mbarrier_arrive_and_expect(barrier, bytes);
  }

  __device__ ~Fetch() {
    if constexpr (PORTABLE) ptx::mbarrier_arrive_after_copies(barrier);
  }

  // `bytes` is at most MOST.
  template <int MOST>
  __device__ void copy(u32 target, const char* source, u32 bytes, bool is_read_once) const {
    if constexpr (PORTABLE) {
      const int first = ptx::settled(threadIdx.x % FETCHING_LANES * 16), left = bytes - first;
      const char* const own = ptx::settled(source + first);  // so that no copy waits for the registers of another
#pragma unroll
      for (int at = 0; at < MOST; at += FETCHING_LANES * 16)
        if (at < left) ptx::copy_async(target + first + at, own + at);
    } else {
      ptx::bulk_copy(target, source, bytes, barrier, is_read_once ? ptx::evict_first_policy() : ptx::evict_normal_policy());
    }
  }
};
