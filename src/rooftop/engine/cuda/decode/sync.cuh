// Waiting with a deadline, and the hand-over from one phase's blocks to the next one's.
//
// One counter orders all phases. Only a phase's workers wait and arrive, and none of them can arrive
// before all workers of the phase before have, so the count alone says which phases are complete.
// A warp of its own does the waiting and the fence, while the computing warps get the next phase ready.
#pragma once
#include <rooftop/stamps.cuh>
#include "decode/block.cuh"

// All waits of a step share one deadline, which keeps each spin loop down to a few instructions.
// Nothing traps, since that would kill the CUDA context: the block notes that it is late, withholds
// its arrival so that nothing builds on its results, and leaves at its next hand-over.
struct Deadline {
  u64 time;

  __device__ static Deadline from_now(const Arguments& args) { return {ptx::nanoseconds() + args.timeout_ns}; }

  template <class Ready>
  __device__ bool wait(Ready ready) const {
#pragma unroll 1
    while (!ready())
      if (ptx::nanoseconds() > time) {
        shared().is_late = true;
        return false;
      }
    return true;
  }
};

constexpr int HANDOVER_THREADS = COMPUTE_THREADS + 32;

// The computing warps' side. False, for all of them alike, if the block is late.
// Until it returns a warp must leave the scratch memory alone: others may still be in the phase before.
__device__ inline bool await_inputs() {
  ptx::barrier<OPEN_BARRIER, HANDOVER_THREADS>();
  return !shared().is_leaving;
}

__device__ inline void publish_outputs() { ptx::barrier_arrive<CLOSE_BARRIER, HANDOVER_THREADS>(); }

struct Signaller {
  const Arguments& args;
  u64* stamps;
  Deadline deadline;
  u32 expected = 0;  // arrivals of all phases before the current one

  __device__ void mark(int phase, int which) const {
    if (lane_id() == 0) rooftop::stamp(stamps, phase * MARKS + which);
  }

  // The first late block tells the host its number and the phase.
  __device__ void report(int phase) const { atomicCAS(&args.control->fault, 0u, (blockIdx.x + 1) << 16 | phase); }

  __device__ bool wait(int phase) const {
    mark(phase, MARK_WAITING);
    const bool on_time = !shared().is_late && deadline.wait([&] { return int(ptx::load_acquire(args.arrivals) - expected) >= 0; });
    if (!on_time) report(phase);
    return on_time;
  }

  // Lets the computing warps run the phase, unless the block is late, and then tells the other blocks.
  __device__ bool run(int phase, bool on_time) const {
    on_time = __ballot_sync(ALL_LANES, on_time) == ALL_LANES;
    if (!on_time) shared().is_leaving = true;
    ptx::barrier<OPEN_BARRIER, HANDOVER_THREADS>();
    if (!on_time) return false;
    mark(phase, MARK_WORKING);
    ptx::barrier<CLOSE_BARRIER, HANDOVER_THREADS>();
    mark(phase, MARK_DONE);
    if (shared().is_late) report(phase);
    else if (lane_id() == 0) ptx::add_release(args.arrivals, 1);
    return true;
  }
};
