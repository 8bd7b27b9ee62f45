// The float32 residual stream, its RMS norm, and the embedding that starts it.
//
// A norm is split over the hand-over: the writer stores residual times gain and each tile's sum of
// squares, and the reader applies the scale after its product.
#pragma once
#include "block.cuh"

// Four neighbouring lanes hold the tile's columns of one row. All lanes call; `live` ones store.
__device__ inline void store_residual(const Arguments& args, bool live, int row, int column, float2 value, float2 gain) {
  const float energy = lanes_sum<4>(fmaf(value.x, value.x, value.y * value.y));
  if (!live) return;
  const int at = row * HIDDEN_WIDTH + column;
  *reinterpret_cast<u32*>(args.normed + at) = ptx::pack_bf16(value.x * gain.x, value.y * gain.y);
  *reinterpret_cast<float2*>(args.residual + at) = value;
  if (column % TILE == 0) args.energy[row * ENERGY_WIDTH + column / TILE] = energy;
}

// This lane's share of a row's sum of squares.
__device__ inline float load_energy(const Arguments& args, int row) {
  float energy = 0;
#pragma unroll
  for (int i = 0; i < ENERGY_WIDTH / 128; ++i) {
    const float4 tiles = __ldcg(reinterpret_cast<const float4*>(args.energy + row * ENERGY_WIDTH) + i * 32 + lane_id());
    energy += (tiles.x + tiles.y) + (tiles.z + tiles.w);
  }
  return energy;
}

__device__ inline float rms_scale(const Arguments& args, float lane_energy, int size) {
  return rsqrtf(fmaf(lanes_sum(lane_energy), 1.0f / size, args.epsilon));
}

// A packed matrix is [slab][tile][columns / 8][TILE][8]; only the last slab may be narrower.
__device__ inline int slab_columns(const Phase& phase, int slab) { return min(SLAB, phase.columns - slab * SLAB); }

__device__ inline const char* chunk_of(const Phase& phase, int slab, int tile) {
  return phase.matrix + u64(slab) * phase.tiles * SLOT_BYTES + u64(tile) * (slab_columns(phase, slab) * TILE * 2);
}

// The table is packed like any matrix, so that a tied output layer is the same bytes.
__device__ inline void embed(const Arguments& args, const Phase& phase) {
  constexpr int PAIRS = HIDDEN_WIDTH / 2;
  static_assert(PAIRS % 32 == 0, "a warp stays within a row");
  const Step& step = shared().step;
  for (int i = blockIdx.x * COMPUTE_THREADS + threadIdx.x; i < step.rows * PAIRS; i += gridDim.x * COMPUTE_THREADS) {
    const int row = i / PAIRS, column = i % PAIRS * 2, token = step.row[row].token;
    const u32* chunk = reinterpret_cast<const u32*>(chunk_of(phase, column / SLAB, token / TILE));
    const u32 pair = chunk[column % SLAB / 8 * 32 + token % TILE * 4 + column % 8 / 2];
    store_residual(args, true, row, column, unpack_bf16(pair), *reinterpret_cast<const float2*>(phase.gain + column));
  }
}
