// The float32 residual stream, its RMS norm, and the embedding that starts it.
//
// A norm is split over the hand-over: the writer stores residual times gain and each tile's sum of
// squares, and the reader applies the scale after its product.
#pragma once
#include "arithmetic.cuh"
#include "block.cuh"

// Four neighbouring lanes hold the tile's columns of one row. All lanes call; `live` ones store.
__device__ inline void store_residual(const Arguments& args, bool live, int row, int column, float2 value, float2 gain) {
  const float energy = lanes_sum<4>(squares(value));
  if (!live) return;
  const int at = row * HIDDEN_WIDTH + column;
  *reinterpret_cast<u32*>(args.normed + at) = times_gain(value, gain);
  *reinterpret_cast<float2*>(args.residual + at) = value;
  if (column % TILE == 0) args.energy[row * ENERGY_WIDTH + column / TILE] = energy;
}

__device__ inline float load_energy(const Arguments& args, int row) {
  return lane_energy<ENERGY_WIDTH>([&](int i) { return __ldcg(reinterpret_cast<const float4*>(args.energy + row * ENERGY_WIDTH) + i); });
}

// The table is laid out like any matrix, so that a tied output layer is the same bytes.
// A row that prefill has been through starts as the last layer would have left it.
__device__ inline void embed(const Arguments& args, const Phase& phase) {
  constexpr int PAIRS = HIDDEN_WIDTH / 2;
  static_assert(PAIRS % 32 == 0, "a warp stays within a row");
  const Step& step = shared().step;
  for (int i = blockIdx.x * COMPUTE_THREADS + threadIdx.x; i < step.rows * PAIRS; i += gridDim.x * COMPUTE_THREADS) {
    const int row = i / PAIRS, column = i % PAIRS * 2;
    const float* const residual = step.row[row].residual;
    const float* const gain = residual ? args.program[HEAD_PHASE - 1].gain : phase.gain;
    const float2 value = residual ? *reinterpret_cast<const float2*>(residual + column) : weight_pair(phase.matrix, step.row[row].token, column, HIDDEN);
    store_residual(args, true, row, column, value, *reinterpret_cast<const float2*>(gain + column));
  }
}
