// Time stamps from inside a kernel, on the one clock that all of a card's blocks share.
#pragma once
#include <ptx.cuh>

// Notes when this block reached `event`, in a table of nanoseconds shaped [events][blocks].
// One thread of the block calls it. A null table turns it off.
__device__ inline void stamp(u64* table, int event) {
  if (table) table[u64(event) * gridDim.x + blockIdx.x] = ptx::nanoseconds();
}
