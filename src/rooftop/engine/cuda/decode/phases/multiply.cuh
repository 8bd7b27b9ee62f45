// A block's product of a batch of tiles with up to STEP_ROWS rows.
//
// The order of the sum is a function of the matrix alone. Strip s of STRIP columns belongs to segment
// s % WARPS, and so to one warp. A segment is one chain of mma steps from zero, left to right, and the
// segments are then added in order.
#pragma once
#include "decode/handover.cuh"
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
  struct Copy { int offset, start; } copies[COPIES];  // from a fill's first column: of this lane's 16 bytes, and of their strip
  int piece = 0;

  using Strip = uint4[HALVES][STRIP / 32];

  __device__ Copy copy(int i, int stride) const {
    const int number = 2 * i + lane_id() / 16, row = number & ((1 << shift) - 1), start = (number >> shift) * SLAB + warp_id() * STRIP;
    return {row * stride + start + lane_id() % 16 * 8, row < rows ? start : NEVER};
  }

  // Rows beyond the last repeat it.
  __device__ void read(Strip& strip) const {
    ptx::wait_copies();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const u32 row = buffer + (piece + min(half * 8 + lane_id() % 8, rows - 1)) * STAGED_BYTES + lane_id() / 8 * 16;
#pragma unroll
      for (int i = 0; i < STRIP / 32; ++i) strip[half][i] = ptx::load_matrices(row + i * 64);
    }
  }

  // Infinities may look like one too, which only costs a second reading.
  __device__ static bool has_nan(const Strip& strip) {
    u32 left = 0, right = 0;
#pragma unroll
    for (int i = 0; i < HALVES * STRIP / 32; ++i) {
      const uint4 x = strip[i % HALVES][i / HALVES];
      left = ptx::fma_bf16(x.x, x.y, left), right = ptx::fma_bf16(x.z, x.w, right);
    }
    const float2 sum = unpack_bf16(ptx::fma_bf16(left, right, 0));
    return is_nan(sum.x + sum.y);
  }

 public:
  __device__ Input(const u16* source, int columns, int rows)
      : source(source), columns(columns), rows(rows), shift(HALVES == 2 ? 4 : (rows > 1) + (rows > 2) + (rows > 4)) {
#pragma unroll
    for (int i = 0; HALVES == 1 && i < COPIES; ++i) copies[i] = {ptx::settled(copy(i, columns).offset), ptx::settled(copy(i, columns).start)};
  }

  // Up to eight rows have registers to spare for the addresses, and no time to work them out.
  __device__ void fill(int column) {
    const u32 target = buffer + lane_id() / 16 * STAGED_BYTES + lane_id() % 16 * 16;
    const int stride = ptx::settled(columns);
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      if (const Copy own = HALVES == 1 ? copies[i] : copy(i, stride); own.start < columns - column)
        ptx::copy_async(target + 2 * i * STAGED_BYTES, source + u32(column + own.offset));
  }

  // Takes the strip of the slab at `column`, and asks for what follows it.
  __device__ void take(int column, bool has_strip, bool is_last_batch, const Handover& handover, Strip& strip) {
    read(strip);
    if (handover.must_read_again(has_strip & has_nan(strip))) fill(column - (piece >> shift) * SLAB), read(strip);
    const bool wraps = column + SLAB >= columns, fits_one_fill = columns <= (STEP_ROWS * SLAB >> shift);
    piece = wraps ? 0 : (piece + (1 << shift)) & (STEP_ROWS - 1);
    if (piece == 0 && !(wraps && (is_last_batch || fits_one_fill))) {
      __syncwarp();
      fill(wraps ? 0 : column + SLAB);
    }
  }
};

__device__ inline auto nf4_levels() {
  if constexpr (HAS_LEVEL_TABLE) return LevelsInTable(level_table());
  else return LevelsInLanes();
}

// The slots of the next one or two tiles. Two quantised ones share a slot.
template <class F>
struct TilePair {
  const Slot first, second;
  const bool two;

  __device__ TilePair(Slot& slot, bool two, Deadline deadline) : first(slot), second(F::IS_QUANTISED ? slot : slot + two), two(two) {
    deadline.wait([&] { return first.is_filled() & (F::IS_QUANTISED || second.is_filled()); });
    __syncwarp();
    slot = second + 1;
  }

  __device__ void release() const {
    first.release();
    if (two && !F::IS_QUANTISED) second.release();
  }
};

// For a warp that has no strip of them.
template <class F>
__device__ inline void skip_tiles(int tiles, Slot& slot, Deadline deadline) {
#pragma unroll 1
  for (int tile = 0; tile < tiles; tile += 2) TilePair<F>(slot, tile + 1 < tiles, deadline).release();
}

// This warp's strip of a pair of tiles is the 16-row operand, and eight input rows make the other.
using Operand = uint4[STRIP / 16];

// `meanwhile` runs once the slots have been read. Without HAS_LOWER, half of the operand is zero.
template <bool HAS_LOWER, class F, class Meanwhile>
__device__ inline void take_weights(const Matrix& matrix, TilePair<F> tiles, int segment, Operand& operand, Meanwhile meanwhile) {
  const u32 unit = segment * F::UNIT_BYTES;
  if constexpr (F::CODE == BF16) {
    const u32 row = (lane_id() & 8 ? tiles.second : tiles.first).data() + unit + lane_id() / 16 * 128 + place_of_row(lane_id() % 8) * 16;
#pragma unroll
    for (int i = 0; i < STRIP / 16; ++i) operand[i] = ptx::load_matrices(row + i * 256);
    tiles.release(), meanwhile();
  } else {
    const Coded<F> upper(shared().slots[tiles.first.index] + unit, lane_id() / 4, lane_id() % 4);
    const Coded<F> lower(shared().slots[tiles.second.index] + (F::IS_QUANTISED ? SLOT_BYTES / 2 : 0) + unit, lane_id() / 4, lane_id() % 4);
    tiles.release(), meanwhile();
    // Once the block is late a unit may not have arrived, and a number in it must not be followed.
    const auto spills = [&] { return shared().is_late ? nullptr : matrix.spills(); };
    u32 words[2][STRIP / 8] = {};
    upper.unpack(words, nf4_levels(), spills);
    if (HAS_LOWER) lower.unpack(words + 1, nf4_levels(), spills);
    interleave<F>(words, operand);
  }
}

template <int HALVES>
__device__ inline void multiply_pair(const Operand& weights, const uint4 (&x)[HALVES][STRIP / 32], float (&sums)[HALVES][4]) {
#pragma unroll
  for (int i = 0; i < STRIP / 16; ++i)
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const uint4 b = x[half][i / 2];
      ptx::mma(sums[half], weights[i], i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
    }
}

// A warp's segment of the next batch of tiles. With two warps to a scheduler, only the unpacking can hide the latency of
// the products' chain, so no branch may come between the two. Unpacking bounds a quantised format, so its odd tile goes alone.
template <class F, int HALVES>
__device__ inline void multiply(const Matrix& matrix, int tiles_left, int segment, Input<HALVES>& input, int first_column, Slot& slot,
                                const Handover& handover, float (&sums)[PAIRS][HALVES][4]) {
  const int columns = matrix.columns(), own_column = uniform(segment) * STRIP, tiles = min(tiles_left, WARPS);
  const int paired = F::IS_QUANTISED ? tiles & ~1 : tiles;
  float odd_sums[HALVES][4] = {};
  for (int column = 0; column < columns; column += SLAB) {
    uint4 x[HALVES][STRIP / 32];
    const auto take_input = [&](bool has_strip) { input.take(first_column + column, has_strip, tiles_left <= WARPS, handover, x); };
    Operand weights;
    if (column + own_column >= columns) {
      skip_tiles<F>(tiles, slot, handover.deadline), take_input(false);
      continue;
    }
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      if ((pair > 0 || F::IS_QUANTISED) && 2 * pair >= paired) break;
      take_weights<true>(matrix, TilePair<F>(slot, 2 * pair + 1 < tiles, handover.deadline), segment, weights, [&] { if (pair == 0) take_input(true); });
      multiply_pair(weights, x, sums[pair]);
    }
    if (paired < tiles) {
      take_weights<false>(matrix, TilePair<F>(slot, false, handover.deadline), segment, weights, [&] { if (paired == 0) take_input(true); });
      multiply_pair(weights, x, odd_sums);
    }
  }
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair)
#pragma unroll
    for (int i = 0; F::IS_QUANTISED && i < 2 * HALVES; ++i) {
      float& sum = sums[pair][i / 2][i % 2];
      sum = 2 * pair + 1 == tiles ? odd_sums[i / 2][i % 2] : sum;
    }
}

// The tile of a batch that this warp finishes. The last warps come first, since short rows leave those without a strip.
__device__ inline int own_tile() { return WARPS - 1 - warp_id(); }

// Adds the segments of eight rows to `total`, for the warp's own tile: lane l has row l / 4 and two columns.
// They pass through the scratch from `place` on. `halfway` sees the total of the first half, and may change it.
template <int HALVES, class Halfway>
__device__ inline float2 add_segments(const float (&sums)[PAIRS][HALVES][4], int half, int tiles, int rows, int place, float2 total, Halfway halfway) {
  auto& all = shared().linear.sums;
#pragma unroll
  for (int first = 0; first < WARPS; first += SUMMED_TILES) {
    if (first > 0 && first >= tiles) break;
    if (first > 0) compute_sync();
#pragma unroll
    for (int tile = first; tile < first + SUMMED_TILES; ++tile) {
      if (tile == first + SUMMED_TILES / 2 && tile >= tiles) break;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (const int row = lane_id() % 4 * 2 + i; row < rows) all[warp_id()][place + tile - first][row][lane_id() / 4] = sums[tile / 2][half][tile % 2 * 2 + i];
    }
    compute_sync();
    if (own_tile() >= first && own_tile() < min(tiles, first + SUMMED_TILES) && lane_id() / 4 < rows)
#pragma unroll
      for (int segment = 0; segment < WARPS; ++segment) {
        const float2 part = reinterpret_cast<const float2*>(all[segment][place + own_tile() - first])[lane_id()];
        if (segment == WARPS / 2) halfway(total);
        total.x += part.x, total.y += part.y;
      }
  }
  return total;
}
