// Waiting with a deadline.
#pragma once
#include "block.cuh"

// All waits of a step share one deadline, which keeps each spin loop down to a few instructions.
// Nothing traps, since that would kill the CUDA context: the block notes that it is late, withholds
// its arrival so that nothing builds on its results, and leaves at its next hand-over.
struct Deadline {
  u64 time;

  __device__ static Deadline from_now(const Arguments& args) { return {ptx::nanoseconds() + args.patience}; }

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
