// A block's rows of a panel, in registers.
//
// Columns are dealt to the eight quads of a warp, so a thread has one from each group of eight, and a
// finished group drops out of every loop. Rows are dealt in runs of four to all the block's other lanes.
#pragma once
#include "matrices.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int COLUMNS = 8 * GROUPS;
constexpr int ROW_LANES = 4 * WARPS;
constexpr int ROWS = 4 * RUNS;  // of each thread
constexpr int RUN_STRIDE = 4 * ROW_LANES;
constexpr int TILE_ROWS = RUNS * RUN_STRIDE;

__device__ inline int row_lane() { return 4 * warp_id() + lane_id() % 4; }
__device__ inline int column_in(int group) { return 8 * group + lane_id() / 4; }

struct Tile {
  Real at[GROUPS][ROWS];
  int top;  // this thread's first row

  __device__ void move_to(int tile) { top = tile * TILE_ROWS + 4 * row_lane(); }
  __device__ int row(int r) const { return top + r / 4 * RUN_STRIDE + r % 4; }

  // Entries past the panel's edge read as zero.
  template <int FIRST_GROUP>
  __device__ void load(const Matrices& from, bool aligned, int matrix, int rows, int columns) {
#pragma unroll
    for (int g = FIRST_GROUP; g < GROUPS; ++g) {
      Real* const start = from.at(matrix, top, column_in(g));
      const int limit = column_in(g) < columns ? rows : 0;
      if (aligned) {
#pragma unroll
        for (int r = 0; r < ROWS; r += 4) {
          const Reals<4> run = row(r) < limit ? reals_at<4>(start + (row(r) - top)) : Reals<4>{};
#pragma unroll
          for (int i = 0; i < 4; ++i) at[g][r + i] = run.at[i];
        }
      } else {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) at[g][r] = row(r) < limit ? start[(row(r) - top) * from.row_stride] : 0;
      }
    }
  }

  // To matrices whose rows are 1 apart.
  template <int FIRST_GROUP>
  __device__ void store(const Matrices& to, bool aligned, int matrix, int rows, int columns) const {
#pragma unroll
    for (int g = FIRST_GROUP; g < GROUPS; ++g) {
      Real* const start = to.at(matrix, 0, column_in(g));
      const int limit = column_in(g) < columns ? rows : 0;
      if (aligned) {
#pragma unroll
        for (int r = 0; r < ROWS; r += 4) {
          if (row(r) < limit) reals_at<4>(start + row(r)) = {at[g][r], at[g][r + 1], at[g][r + 2], at[g][r + 3]};
        }
      } else {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
          if (row(r) < limit) start[row(r)] = at[g][r];
        }
      }
    }
  }
};
