#pragma once
#include <ptx.cuh>

namespace rooftop {
inline void stamp(u64* table, int event) {
  if (table) table[event * gridDim.x + blockIdx.x] = ptx::nanoseconds();
}
}  // namespace rooftop
