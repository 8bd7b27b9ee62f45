// Waiting with a deadline. All waits of a step share one, which keeps each spin loop down to a few instructions.
//
// Nothing traps, since that would kill the CUDA context: the block notes that it is late, withholds
// its arrival so that nothing builds on its results, and leaves at its next hand-over.
#pragma once
#include "decode/block.cuh"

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
