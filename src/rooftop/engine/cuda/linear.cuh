// The phases that multiply up to ROWS rows by a matrix. They share one loop and differ in what they do with the sums.
//
// The order of the sum is a function of the matrix alone. Strip s of STRIP columns belongs to segment
// s % WARPS. A segment is one chain of mma steps from zero, left to right, and the segments are then
// added in order. Block w of `workers` takes the tiles w, w + workers, ..., in batches of WARPS, and
// goes through a batch slab by slab, so that the input streams too and need not fit anywhere.
#pragma once
#include "ballot.cuh"
#include "handover.cuh"
#include "residual.cuh"
#include "ring.cuh"

__device__ inline void load_matrix(Loader& loader, const Phase& phase) {
  const Matrix& matrix = phase.matrix;
  const int batch_stride = WARPS * phase.workers;
  for (int first = blockIdx.x; first < matrix.tiles; first += batch_stride)
    for (int slab = 0; slab * WARPS < matrix.strips; ++slab)
      for (int tile = first; tile < min(matrix.tiles, first + batch_stride); tile += phase.workers)
        loader.load(matrix.unit(tile, slab * WARPS), matrix.slab_strips(slab) * matrix.unit_bytes());
}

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
  __device__ Input(const Phase& phase, int rows)
      : source(phase.input), columns(phase.matrix.columns()), rows(rows), shift(HALVES == 2 ? 4 : (rows > 1) + (rows > 2) + (rows > 4)) {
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

// This warp's segment of the next batch of tiles. Two tiles make the 16-row operand, and eight input rows the other.
template <int HALVES>
__device__ inline void multiply(const Matrix& matrix, int tiles_left, Input<HALVES>& input, Slot& slot, Deadline deadline,
                                float (&sums)[HALVES][WARPS / 2][4]) {
  const u32 lane_offset = warp_id() * STRIP * TILE * 2 + lane_id() / 16 * 128 + lane_id() % 8 * 16;
  const bool addresses_second = lane_id() & 8, is_packed = matrix.is_packed();
  const int columns = matrix.columns();
  for (int column = 0; column < columns; column += SLAB) {
    const bool has_strip = column + warp_id() * STRIP < columns;
    uint4 x[HALVES][STRIP / 32];
    input.take(column, tiles_left <= WARPS, x);
#pragma unroll
    for (int pair = 0; pair < WARPS / 2; ++pair) {
      if (2 * pair >= tiles_left) break;
      const bool two = 2 * pair + 1 < tiles_left;
      const Slot first = slot, second = slot + two;
      const u32 weights = (addresses_second ? second : first).data() + lane_offset;
      slot = second + 1;
      const bool on_time = deadline.wait([&] { return first.is_filled() & second.is_filled(); });
      __syncwarp();
      if (has_strip) {
        Operand w;
        if (is_packed) {
          const auto unit = [](Slot of) { return shared().slots[of.index] + warp_id() * PACKED_UNIT_BYTES; };
          unpack_operand(unit(first), lane_id() / 4, unit(second), lane_id() / 4, w, on_time);
        } else {
#pragma unroll
          for (int i = 0; i < STRIP / 16; ++i) w[i] = ptx::load_matrices(weights + i * 256);
        }
#pragma unroll
        for (int i = 0; i < STRIP / 16; ++i)
#pragma unroll
          for (int half = 0; half < HALVES; ++half) {
            const uint4 b = x[half][i / 2];
            ptx::mma(sums[half][pair], w[i], i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
          }
      }
      first.release(1);
      if (two) second.release(1);
    }
  }
}

// Adds the segments of eight rows. Warp t gets tile t of the batch: lane l has row l / 4 and two columns.
__device__ inline float2 add_segments(const float (&sums)[WARPS / 2][4], int tiles, int rows) {
  auto& all = shared().linear.sums;
#pragma unroll
  for (int tile = 0; tile < WARPS; ++tile)
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (const int row = lane_id() % 4 * 2 + i; tile < tiles && row < rows)
        all[warp_id()][tile][row][lane_id() / 4] = sums[tile / 2][tile % 2 * 2 + i];
  compute_sync();
  float2 total = make_float2(0, 0);
  if (warp_id() < tiles && lane_id() / 4 < rows)
#pragma unroll
    for (int segment = 0; segment < WARPS; ++segment) {
      const float2 part = reinterpret_cast<const float2*>(all[segment][warp_id()])[lane_id()];
      total.x += part.x, total.y += part.y;
    }
  return total;
}

__device__ inline u64 store_logit(int row, int token, float logit) {
  if (token >= VOCABULARY) return 0;
  if (float* logits = shared().step.row[row].logits) logits[token] = logit;
  return ballot_of(logit, token);
}

__device__ inline float2 load_pair(const float* vector, int at) { return __ldcg(reinterpret_cast<const float2*>(vector + at)); }

// HALVES is 1 for up to eight rows, which need half the arithmetic, and else 2.
template <int HALVES>
__device__ inline bool linear(const Arguments& args, const Phase& phase, Slot& slot, Deadline deadline) {
  LinearScratch& scratch = shared().linear;
  const int kind = phase.kind, rows = shared().step.rows;
  const bool adds_to_residual = kind == ATTENTION_OUT || kind == DOWN;
  Input<HALVES> input(phase, rows);
  int tiles_left = ptx::settled(ceil_div(phase.matrix.tiles - blockIdx.x, phase.workers));
  int column = ptx::settled((blockIdx.x + warp_id() * phase.workers) * TILE + lane_id() % 4 * 2);
  if (!await_inputs()) return false;

  input.fill(0);
  if (!adds_to_residual && warp_id() < rows) {
    float energy[HALVES];
#pragma unroll
    for (int half = 0; half < HALVES; ++half) energy[half] = load_energy(args, half * 8 + warp_id());
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const float scale = rms_scale(energy[half], HIDDEN, args.epsilon);
      if (lane_id() == 0) scratch.scale[half * 8 + warp_id()] = scale, scratch.best[half * 8 + warp_id()] = 0;
    }
  }

  u64 best[HALVES] = {};
  for (; tiles_left > 0; tiles_left -= WARPS, column += WARPS * phase.workers * TILE) {
    const int tiles = min(tiles_left, WARPS);
    const bool has_tile = warp_id() < tiles;

    // Asked for now, needed after the product.
    float2 bias = {}, gain = {}, residual[HALVES] = {};
    if (has_tile && phase.bias) bias = load_pair(phase.bias, column);
    if (has_tile && adds_to_residual) {
      gain = load_pair(phase.gain, column);
#pragma unroll
      for (int half = 0; half < HALVES; ++half)
        if (const int row = half * 8 + lane_id() / 4; row < rows) residual[half] = load_pair(args.residual, row * HIDDEN_WIDTH + column);
    }

    float sums[HALVES][WARPS / 2][4] = {};
    multiply(phase.matrix, tiles_left, input, slot, deadline, sums);

#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const int row = half * 8 + lane_id() / 4;
      const bool live = has_tile && row < rows;
      float2 y = add_segments(sums[half], tiles, rows - half * 8);
      if (adds_to_residual) {
        store_residual(args, live, row, column, added(residual[half], y, bias), gain);
      } else if (live) {
        y = scaled(y, scratch.scale[row], bias);
        if (kind == QKV) *reinterpret_cast<float2*>(args.qkv + row * QKV_WIDTH + column) = y;
        else if (kind == GATE_UP) args.gated[row * GATED_WIDTH + column / 2] = gated(y);
        else best[half] = max(best[half], max(store_logit(row, column, y.x), store_logit(row, column + 1, y.y)));
      }
      if (half + 1 < HALVES || tiles_left > WARPS) compute_sync();  // before the sums are overwritten
    }
  }

  if (kind == HEAD) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const u64 of_row = lanes_max<4>(best[half]);
      if (lane_id() % 4 == 0 && of_row) atomicMax(&scratch.best[half * 8 + lane_id() / 4], of_row);
    }
    compute_sync();
    if (threadIdx.x < rows) atomicMax(&args.tallies[threadIdx.x].best, scratch.best[threadIdx.x]);
  }
  return true;
}
