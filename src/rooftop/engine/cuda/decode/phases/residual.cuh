// The float32 residual stream, its RMS norm, and the phases besides products that write it.
//
// A norm is split over the hand-over: the writer stores residual times gain and each tile's sum of
// squares, and the reader applies the scale after its product.
#pragma once
#include "common/join.cuh"
#include "decode/block.cuh"

__device__ inline float2 load_pair(const float* vector, int at) { return __ldcg(reinterpret_cast<const float2*>(vector + at)); }

// Four neighbouring lanes hold the tile's columns of one row. All lanes call; `live` ones store.
__device__ inline void store_residual(const Arguments& args, bool live, int row, int column, float2 value, float2 gain) {
  const float sum_squares = lanes_sum<4>(squares(value));
  if (!live) return;
  const int at = row * HIDDEN_WIDTH + column;
  *reinterpret_cast<u32*>(args.normed + at) = times_gain(value, gain);
  *reinterpret_cast<float2*>(args.residual + at) = value;
  if (column % TILE == 0) args.sum_squares[row * SUM_SQUARES_WIDTH + column / TILE] = sum_squares;
}

__device__ inline float load_sum_squares(const Arguments& args, int row) {
  return lane_sum_squares(SUM_SQUARES_WIDTH, [&](int i) { return __ldcg(reinterpret_cast<const float4*>(args.sum_squares + row * SUM_SQUARES_WIDTH) + i); });
}

// Spreads the step's pairs of columns over the grid. A warp stays within a row.
template <class Visit>
__device__ inline void for_each_pair(Visit visit) {
  constexpr int PAIRS = HIDDEN_WIDTH / 2;
  static_assert(PAIRS % 32 == 0);
  for (int i = blockIdx.x * COMPUTE_THREADS + threadIdx.x; i < shared().step.rows * PAIRS; i += gridDim.x * COMPUTE_THREADS) visit(i / PAIRS, i % PAIRS * 2);
}

// The table is laid out like any matrix, so that a tied output layer is the same bytes.
__device__ inline void embed(const Arguments& args, const Phase& phase) {
  for_each_pair([&](int row, int column) {
    const float2 gain = load_pair(phase.gain, column);
    store_residual(args, true, row, column, embedded(phase.matrix, shared().step.tokens[row], column, HIDDEN, phase.scale), gain);
  });
}

// A block to a row.
__device__ inline void join(const Arguments& args, const Phase& phase) {
  static_assert(JOINING_THREADS == COMPUTE_THREADS);
  for (int row = blockIdx.x; row < shared().step.rows; row += phase.workers) {
    const int start = row * ceil_div(HIDDEN, TILE) * TILE;
    if (phase.has(TWO_BRANCHES)) add_branches(args.products + start, args.aside + start, phase.vector, HIDDEN, args.epsilon, shared().linear.sums[0][0][0], compute_sync);
    const Join joined(args.products + start, phase.vector, HIDDEN, args.epsilon, shared().linear.scale, compute_sync);
    constexpr int TURNS = ceil_div(HIDDEN_WIDTH, 2 * COMPUTE_THREADS);
    float2 values[TURNS] = {}, gains[TURNS] = {};  // all loads come before the first store
#pragma unroll
    for (int i = 0; i < TURNS; ++i)
      if (const int column = 2 * (i * COMPUTE_THREADS + threadIdx.x); column < HIDDEN_WIDTH)
        values[i] = joined(load_pair(args.residual, row * HIDDEN_WIDTH + column), column), gains[i] = load_pair(phase.gain, column);
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const int column = 2 * (i * COMPUTE_THREADS + threadIdx.x);
      store_residual(args, column < HIDDEN_WIDTH, row, column, values[i], gains[i]);
#pragma unroll
      for (int norm = 0; norm < 2; ++norm)
        if (phase.has(THREE_NORMS) && column < HIDDEN_WIDTH)
          *reinterpret_cast<u32*>(args.further_normed[norm] + row * HIDDEN_WIDTH + column) = times_gain(values[i], __ldg(reinterpret_cast<const float2*>(phase.gain + (norm + 1) * HIDDEN_WIDTH + column)));
    }
    compute_sync();
  }
}

// The projection before this took the residual without a gain, so the first layer's is applied here.
__device__ inline void embed_for_layers(const Arguments& args, const Phase& phase) {
  for (int i = blockIdx.x * WARPS + warp_id(); i < shared().step.rows * LAYERS; i += gridDim.x * WARPS) {
    const float* const projection = args.products + i / LAYERS * ceil_div(LAYERS * LAYER_EMBEDDING_SIZE, TILE) * TILE;
    embed_for_layer(args.layer_embeddings + i * LAYER_EMBEDDING_WIDTH, projection, phase.vector, phase.matrix, phase.scale, shared().step.tokens[i / LAYERS], i % LAYERS, LAYER_EMBEDDING_SIZE, args.epsilon);
  }
  for_each_pair([&](int row, int column) {
    store_residual(args, true, row, column, load_pair(args.residual, row * HIDDEN_WIDTH + column), load_pair(phase.gain, column));
  });
}
