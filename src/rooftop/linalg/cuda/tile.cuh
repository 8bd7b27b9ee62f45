// A block's rows of a panel, in registers.
//
// Columns are dealt to the eight quads of a warp, so a thread has one from each group of eight, and a finished group
// drops out of every loop. Rows are dealt to all the block's other lanes: in runs of four, but singly where there may
// be pivots. Those of a group then lie in one register, which code can name.
#pragma once
#include "matrices.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int COLUMNS = 8 * GROUPS;
constexpr int ROW_LANES = 4 * WARPS;
constexpr int ROWS = 4 * RUNS;  // of each thread
constexpr int TILE_ROWS = ROWS * ROW_LANES;
constexpr int SINGLES = 4 * ceil_div(COLUMNS, 4 * ROW_LANES);
constexpr int FIRST_RUN = STREAMED ? 0 : SINGLES < ROWS ? SINGLES : ROWS;  // of streamed tiles, only the first has singles

__device__ inline int row_lane() { return 4 * warp_id() + lane_id() % 4; }
__device__ inline int quad_id() { return lane_id() / 4; }
__device__ inline int column_in(int group) { return 8 * group + quad_id(); }

struct Tile {
  Real at[GROUPS][ROWS];
  int top;

  __device__ void move_to(int tile) { top = tile * TILE_ROWS; }
  __device__ bool is_single(int r) const { return r < SINGLES && (!STREAMED || top == 0); }
  __device__ int row(int r) const { return top + (is_single(r) ? r * ROW_LANES + row_lane() : r / 4 * 4 * ROW_LANES + 4 * row_lane() + r % 4); }

  // Entries past the panel's edge read as zero.
  template <int FIRST_GROUP>
  __device__ void load(const Matrices& from, bool aligned, int matrix, int rows, int columns) {
#pragma unroll
    for (int g = FIRST_GROUP; g < GROUPS; ++g) {
      Real* const start = from.at(matrix, 0, column_in(g));
      const int limit = column_in(g) < columns ? rows : 0;
      if (aligned && !is_single(FIRST_RUN)) {
#pragma unroll
        for (int r = 0; r < FIRST_RUN; ++r) at[g][r] = row(r) < limit ? start[row(r)] : 0;
#pragma unroll
        for (int r = FIRST_RUN; r < ROWS; r += 4) {
          const Reals<4> run = row(r) < limit ? reals_at<4>(start + row(r)) : Reals<4>{};
#pragma unroll
          for (int i = 0; i < 4; ++i) at[g][r + i] = run.at[i];
        }
      } else {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) at[g][r] = row(r) < limit ? start[row(r) * from.row_stride] : 0;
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
      const auto store_singly = [&](int end) {
#pragma unroll
        for (int r = 0; r < end; ++r) {
          if (row(r) < limit) start[row(r)] = at[g][r];
        }
      };
      if (aligned && !is_single(FIRST_RUN)) {
        store_singly(FIRST_RUN);
#pragma unroll
        for (int r = FIRST_RUN; r < ROWS; r += 4) {
          if (row(r) < limit) reals_at<4>(start + row(r)) = {at[g][r], at[g][r + 1], at[g][r + 2], at[g][r + 3]};
        }
      } else {
        store_singly(ROWS);
      }
    }
  }
};
