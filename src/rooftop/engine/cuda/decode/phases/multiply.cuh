// A block's product of a batch of tiles with up to STEP_ROWS rows.
//
// The order of the sum is a function of the matrix alone. Strip s of STRIP columns belongs to segment
// s % WARPS, and so to one warp. A segment is one chain of mma steps from zero, left to right, and the
// segments are then added in order.
#pragma once
#include "decode/ring.cuh"

constexpr int PAIRS = WARPS / 2;  // of tiles in a batch

// Brings a warp's strips of the input from L2 to registers, through a buffer that only this warp uses.
// The buffer holds STEP_ROWS pieces, each one row of one strip, so the fewer the rows, the more slabs a fill covers.
template <int HALVES>
class Input {
  static constexpr int COPIES = STEP_ROWS / 2;  // of a lane; half a warp copies a piece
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
    const bool wraps = column + SLAB >= columns, fits_one_fill = columns <= (STEP_ROWS * SLAB >> shift);
    piece = wraps ? 0 : (piece + (1 << shift)) & (STEP_ROWS - 1);
    if (piece == 0 && !(wraps && (is_last_batch || fits_one_fill))) {
      __syncwarp();
      fill(wraps ? 0 : column + SLAB);
    }
  }
};

// This warp's strip of the next one or two tiles, which make the 16-row operand. Eight input rows make the other.
template <class F, int HALVES, class Levels>
__device__ inline void multiply_pair(const Matrix& matrix, bool has_strip, bool two, const Levels& levels, const uint4 (&x)[HALVES][STRIP / 32],
                                     Slot& slot, Deadline deadline, float (&sums)[HALVES][4]) {
  constexpr bool SHARE_A_SLOT = F::IS_QUANTISED;
  constexpr bool RELEASES_EARLY = PORTABLE && !SHARE_A_SLOT;  // where slots are few
  const bool two_slots = two && !SHARE_A_SLOT;
  const Slot first = slot, second = slot + two_slots;
  const u32 unit = warp_id() * F::UNIT_BYTES, weights = (lane_id() & 8 ? second : first).data() + unit + lane_id() / 16 * 128 + place_of_row(lane_id() % 8) * 16;
  const auto release = [&] {
    first.release();
    if (two_slots) second.release();
  };
  slot = second + 1;
  deadline.wait([&] { return first.is_filled() & (SHARE_A_SLOT || second.is_filled()); });
  __syncwarp();
  if (has_strip) {
    uint4 w[STRIP / 16];
    if constexpr (F::CODE == BF16) {
#pragma unroll
      for (int i = 0; i < STRIP / 16; ++i) w[i] = ptx::load_matrices(weights + i * 256);
    } else {
      const char* const lower = shared().slots[second.index] + (two && SHARE_A_SLOT ? SLOT_BYTES / 2 : 0);
      // Once the block is late a unit may not have arrived, and a number in it must not be followed.
      const auto spills = [&] { return shared().is_late ? nullptr : matrix.spills(); };
      u32 words[2][STRIP / 8];
      Coded<F>(shared().slots[first.index] + unit, lane_id() / 4, lane_id() % 4).unpack(words, levels, spills);
      Coded<F>(lower + unit, lane_id() / 4, lane_id() % 4).unpack(words + 1, levels, spills);
      interleave<F>(words, w);
    }
    if (RELEASES_EARLY) release();
#pragma unroll
    for (int i = 0; i < STRIP / 16; ++i)
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        const uint4 b = x[half][i / 2];
        ptx::mma(sums[half], w[i], i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
      }
  }
  if (!RELEASES_EARLY || !has_strip) release();
}

__device__ inline auto nf4_levels() {
  if constexpr (HAS_LEVEL_TABLE) return LevelsInTable(level_table());
  else return LevelsInLanes();
}

// This warp's segment of the next batch of tiles.
template <class F, int HALVES>
__device__ inline void multiply(const Matrix& matrix, int tiles_left, Input<HALVES>& input, int first_column,
                                Slot& slot, Deadline deadline, float (&sums)[PAIRS][HALVES][4]) {
  const auto levels = nf4_levels();
  const int columns = matrix.columns();
  for (int column = 0; column < columns; column += SLAB) {
    const bool has_strip = column + warp_id() * STRIP < columns;
    uint4 x[HALVES][STRIP / 32];
    input.take(first_column + column, tiles_left <= WARPS, x);
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      if (2 * pair >= tiles_left) break;
      multiply_pair<F>(matrix, has_strip, 2 * pair + 1 < tiles_left, levels, x, slot, deadline, sums[pair]);
    }
  }
}

// Adds the segments of eight rows to `total`. Warp t gets tile t of the batch: lane l has row l / 4 and two columns.
template <int HALVES>
__device__ inline float2 add_segments(const float (&sums)[PAIRS][HALVES][4], int half, int tiles, int rows, float2 total) {
  auto& all = shared().linear.sums;
#pragma unroll
  for (int first = 0; first < WARPS; first += SUMMED_TILES) {
    if (first > 0 && first >= tiles) break;
    if (first > 0) compute_sync();
#pragma unroll
    for (int tile = first; tile < first + SUMMED_TILES; ++tile)
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (const int row = lane_id() % 4 * 2 + i; tile < tiles && row < rows)
          all[warp_id()][tile - first][row][lane_id() / 4] = sums[tile / 2][half][tile % 2 * 2 + i];
    compute_sync();
    if (warp_id() >= first && warp_id() < min(tiles, first + SUMMED_TILES) && lane_id() / 4 < rows)
#pragma unroll
      for (int segment = 0; segment < WARPS; ++segment) {
        const float2 part = reinterpret_cast<const float2*>(all[segment][warp_id() - first])[lane_id()];
        total.x += part.x, total.y += part.y;
      }
  }
  return total;
}
