// The ring of shared-memory slots through which weights and cached KV reach the computing warps.
// The loader fills it in the order of use and ignores phase boundaries, so memory stays busy during hand-overs.
#pragma once
#include "fetch.cuh"
#include "wait.cuh"

struct Slot {
  int index = 0;
  u32 lap = 0;

  __device__ Slot operator+(int count) const {
    const bool wraps = index + count >= SLOTS;
    return {index + count - (wraps ? SLOTS : 0), lap ^ wraps};
  }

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

  // A slot is free once every lane has given back WARPS shares: one in each warp, or all in its only reader.
  // One lane could speak for its warp, but is no faster, and racecheck cannot follow that.
  __device__ void release(int shares) const { ptx::mbarrier_arrive(drained(), shares); }
};

__device__ inline void init_ring() {
  for (int index = 0; index < SLOTS; ++index) {
    ptx::mbarrier_init(Slot{index}.filled(), FETCHING_LANES);
    ptx::mbarrier_init(Slot{index}.drained(), COMPUTE_THREADS);
  }
}

// Used by the fetching lanes. The ring is deep but the queue is shallow: a hand-over's own traffic waits behind every load in flight.
struct Loader {
  Deadline deadline;
  Slot next, oldest;
  int in_flight = 0;
  u32 routing_turn = 0;
  bool on_time = true;

  // A `second` source goes to the slot's second half.
  __device__ void load(const char* source, u32 bytes, const char* second = nullptr) {
    if (on_time && in_flight == min(IN_FLIGHT, SLOTS)) on_time = retire_oldest();
    on_time = on_time && deadline.wait([&] { return next.is_free(); });
    if (!on_time) return;
    const Fetch fetch(next.filled(), second ? 2 * bytes : bytes);
    fetch.copy(next.data(), source, bytes, true);
    if (second) fetch.copy(next.data() + SLOT_BYTES / 2, second, bytes, true);
    next = next + 1, ++in_flight;
  }

  __device__ bool retire_oldest() {
    if (!deadline.wait([&] { return oldest.is_filled(); })) return false;
    oldest = oldest + 1, --in_flight;
    return true;
  }

  // No copy may land in a block that has left, so even a late one gives them another second.
  __device__ void finish() {
    deadline.time = max(deadline.time, ptx::nanoseconds() + 1'000'000'000);
    while (in_flight && retire_oldest()) {}
  }
};
