// ROWS rows of 64 columns on their way through shared memory, copied by 128 threads, VECTOR entries at a time.
#pragma once
#include "matrices.cuh"

template <int ROWS>
struct alignas(16) Stage {
  static constexpr int PITCH = ROWS + PACK;  // free of bank conflicts
  static constexpr int COPIERS = ROWS / VECTOR, COLUMN_STEP = 128 / COPIERS;

  Real at[64][PITCH];

  __device__ static int own_row() { return threadIdx.x % COPIERS * VECTOR; }
  __device__ static int own_column() { return threadIdx.x / COPIERS; }

  // Entries past `rows` or `columns` become zero.
  __device__ void fetch(const Real* corner, i64 column_stride, int rows, int columns) {
    const Real* source = corner + own_column() * column_stride + own_row();
    const u32 target = ptx::shared_address(&at[own_column()][own_row()]);
    const int limit = own_row() < rows ? columns - own_column() : 0;
#pragma unroll
    for (int c = 0; c < 64; c += COLUMN_STEP, source += COLUMN_STEP * column_stride) {
      ptx::copy_async_or_zero<ITEMSIZE * VECTOR>(target + ITEMSIZE * PITCH * c, source, c < limit);
    }
  }

  // Each of the four warps stores 16 columns.
  __device__ void store_warps_columns(Real* corner, i64 column_stride, int rows, int columns) {
    constexpr int LANES = COPIERS < 32 ? COPIERS : 32, STEP = 32 / LANES;
    const int row = lane_id() % LANES * VECTOR, column = 16 * warp_id() + lane_id() / LANES;
    Real* target = corner + column * column_stride + row;
#pragma unroll
    for (int c = 0; c < 16; c += STEP, target += STEP * column_stride) {
#pragma unroll
      for (int r = 0; r < ROWS; r += LANES * VECTOR) {
        const Reals<VECTOR> run = reals_at<VECTOR>(&at[column + c][row + r]);
        if (row + r < rows && column + c < columns) reals_at<VECTOR>(target + r) = run;
      }
    }
  }

  // Reflectors are stored under R. A thread mends what it fetched itself, and so needs no barrier first.
  __device__ void make_unit_lower(int top) {
    if (top >= 64) return;
#pragma unroll 4
    for (int column = own_column(); column < 64; column += COLUMN_STEP) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        const int row = own_row() + i;
        if (top + row <= column) at[column][row] = top + row == column;
      }
    }
  }
};
