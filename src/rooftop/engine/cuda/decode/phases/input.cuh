// The input of a product, which streams along k like its weights.
#pragma once
#include "decode/block.cuh"

// Brings a warp's strips of the input from L2 to registers, through a buffer that only this warp uses.
// The buffer holds ROWS pieces, each one row of one strip, so the fewer the rows, the more slabs a fill covers.
template <int HALVES>
class Input {
  static constexpr int COPIES = ROWS / 2;  // of a lane; half a warp copies a piece
  static constexpr int NEVER = 1 << 30;
  const u16* const source;
  const int columns, rows;
  const int shift;  // a strip takes 1 << shift pieces
  const u32 buffer = ptx::shared_address(shared().linear.staged[warp_id()]);
  int offsets[COPIES], starts[COPIES];  // from a fill's first column: of this lane's 16 bytes, and of their strip
  int piece = 0;

 public:
  __device__ Input(const u16* source, int columns, int rows)
      : source(source), columns(columns), rows(rows), shift(HALVES == 2 ? 4 : (rows > 1) + (rows > 2) + (rows > 4)) {
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int number = 2 * i + lane_id() / 16, row = number & ((1 << shift) - 1);
      const int start = (number >> shift) * SLAB + warp_id() * STRIP;
      starts[i] = row < rows ? start : NEVER, offsets[i] = row * columns + start + lane_id() % 16 * 8;
      if (HALVES == 1) starts[i] = ptx::settled(starts[i]), offsets[i] = ptx::settled(offsets[i]);
    }
  }

  __device__ void fill(int column) {
    const u32 target = buffer + lane_id() / 16 * STAGED_BYTES + lane_id() % 16 * 16;
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      if (starts[i] < columns - column) ptx::copy_async(target + 2 * i * STAGED_BYTES, source + u32(column + offsets[i]));
  }

  // Takes the strip of the slab at `column`, and asks for what follows it. Rows beyond the last repeat it.
  __device__ void take(int column, bool is_last_batch, uint4 (&strip)[HALVES][STRIP / 32]) {
    ptx::wait_copies();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const u32 row = buffer + (piece + min(half * 8 + lane_id() % 8, rows - 1)) * STAGED_BYTES + lane_id() / 8 * 16;
#pragma unroll
      for (int i = 0; i < STRIP / 32; ++i) strip[half][i] = ptx::load_matrices(row + i * 64);
    }
    const bool wraps = column + SLAB >= columns, fits_one_fill = columns <= (ROWS * SLAB >> shift);
    piece = wraps ? 0 : (piece + (1 << shift)) & (ROWS - 1);
    if (piece == 0 && !(wraps && (is_last_batch || fits_one_fill))) {
      __syncwarp();
      fill(wraps ? 0 : column + SLAB);
    }
  }
};
