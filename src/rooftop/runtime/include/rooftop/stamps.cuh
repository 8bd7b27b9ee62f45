// Time stamps from inside a kernel, on the one clock that all of a card's blocks share.
// This header is public and stands alone: compile with -I and the folder that rooftop.probes.include_folder() names.
#pragma once

namespace rooftop {

// Notes when this block reached `event`, in a table of nanoseconds shaped [events][blocks of the grid].
// One thread of the block calls it. A null table turns it off.
__device__ inline void stamp(unsigned long long* table, int event) {
  if (!table) return;
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  const unsigned long long plane = 1ull * event * gridDim.z + blockIdx.z;
  table[(plane * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] = now;
}

}  // namespace rooftop
