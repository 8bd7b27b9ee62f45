// The ring of shared-memory slots through which weights and cached KV reach the computing warps.
// The loader fills it in the order of use and ignores phase boundaries, so memory stays busy during hand-overs.
#pragma once
#include "common/fetch.cuh"
#include "decode/deadline.cuh"

struct Slot {
  int index = 0;
  u32 lap = 0;

  __device__ Slot operator+(int count) const {
    const bool wraps = index + count >= SLOTS;
    return {index + count - (wraps ? SLOTS : 0), lap ^ wraps};
  }

  // The lap before the first counts as filled.
  __device__ Slot before(int count) const { return {index - count + (index < count ? SLOTS : 0), lap ^ (index < count)}; }

  // For a count of up to MOST, which may be more than a lap.
  template <int MOST>
  __device__ Slot after(int count) const {
    if (MOST <= SLOTS) return *this + count;
    return {(index + count) % SLOTS, lap ^ (index + count) / SLOTS % 2};
  }

  __device__ u32 data() const { return ptx::shared_address(shared().slots) + index * SLOT_BYTES; }
  __device__ u32 filled() const { return ptx::shared_address(shared().filled) + index * 8; }
  __device__ u32 drained() const { return ptx::shared_address(shared().drained) + index * 8; }

  __device__ bool is_filled() const { return ptx::mbarrier_try_wait(filled(), lap); }
  __device__ bool is_free() const { return ptx::mbarrier_try_wait(drained(), lap ^ 1); }

  // Every computing thread does. One could speak for others, but racecheck cannot follow that.
  __device__ void release() const { ptx::mbarrier_arrive(drained(), 1); }
};

__device__ inline void init_ring() {
  for (int index = 0; index < SLOTS; ++index) {
    ptx::mbarrier_init(Slot{index}.filled(), FETCHING_LANES);
    ptx::mbarrier_init(Slot{index}.drained(), COMPUTE_THREADS);
  }
}

// What goes into a slot. A `second` source goes to its second half.
struct Load {
  const char *source, *second;
  u32 bytes;
};

// Used by the fetching lanes. The ring is deep but the queue is shallow: a hand-over's own traffic waits behind every load in flight.
// Where shared memory allows only a few slots, the L2 stands in for more: a load goes there first, and is copied AHEAD loads later.
struct Loader {
  Deadline deadline;
  Slot next;
  int queue = SLOTS;  // copies that may be in flight
  u32 routing_turn = 0;
  bool on_time = true;
  Load delayed[AHEAD + 1] = {};

  __device__ void load(const char* source, u32 bytes, const char* second = nullptr) {
    delayed[AHEAD] = {source, second, bytes};
    for (u32 at = threadIdx.x % FETCHING_LANES * 128; AHEAD && at < bytes; at += FETCHING_LANES * 128) {
      ptx::prefetch_to_l2(source + at);
      if (second) ptx::prefetch_to_l2(second + at);
    }
    if (!AHEAD || delayed[0].bytes) copy(delayed[0]);
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) delayed[i] = delayed[i + 1];
  }

  // Before any wait for the computing warps, which may need what is delayed.
  __device__ void flush() {
#pragma unroll 1
    for (int i = 0; i < AHEAD; ++i) load(nullptr, 0);
  }

  __device__ void copy(const Load& load) {
    on_time = on_time && deadline.wait([&] { return next.before(queue).is_filled() & next.is_free(); });
    if (!on_time) return;
    const Fetch fetch(next.filled(), load.second ? 2 * load.bytes : load.bytes);
    fetch.copy<SLOT_BYTES>(next.data(), load.source, load.bytes, true);
    if (load.second) fetch.copy<SLOT_BYTES / 2>(next.data() + SLOT_BYTES / 2, load.second, load.bytes, true);
    next = next + 1;
  }

  // No copy may land in a block that has left, so even a late one gives them another second.
  __device__ void finish() {
    flush();
    deadline.time = max(deadline.time, ptx::nanoseconds() + 1'000'000'000);
#pragma unroll 1
    for (int back = SLOTS; back > 0 && deadline.wait([&] { return next.before(back).is_filled(); });) --back;
  }
};
