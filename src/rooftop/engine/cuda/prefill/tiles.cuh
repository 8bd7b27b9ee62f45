// The rows that a pass multiplies.
#pragma once
#include <ptx.cuh>

// They are [columns / 64][capacity][64] in bf16, with the 128-byte swizzle.
// A plain copy then brings a tile to shared memory as tensor cores want it.
__device__ inline u64 swizzled_offset(u32 row, u32 column, u32 capacity) {
  return u64(column / 64 * capacity + row) * 128 + (column % 64 * 2 ^ row % 8 * 16);
}

// A tile of them that goes to one expert. It starts at a multiple of 8.
struct Group {
  int expert, first_row, end_row;

  __device__ int count() const { return end_row - first_row; }
};

constexpr int NO_POSITION = -1;  // of a row that only fills a pass up to its size

struct PassRow {
  const int* pages;
  int token, position;
};

// For a drafter, the pages of one cache group keep more than their KV.
struct Paging {
  int tokens, group, groups;

  __device__ int page(const int* table, int position) const { return table[position / tokens * groups + group]; }
};
