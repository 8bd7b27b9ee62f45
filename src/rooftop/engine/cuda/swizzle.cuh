// The layout of the rows that prefill multiplies: [columns / 64][capacity][64] in bf16, with the
// 128-byte swizzle. A plain bulk copy then brings a tile to shared memory as wgmma wants it.
#pragma once
#include <ptx.cuh>

__device__ inline u64 swizzled_offset(u32 row, u32 column, u32 capacity) {
  return u64(column / 64 * capacity + row) * 128 + (column % 64 * 2 ^ row % 8 * 16);
}
