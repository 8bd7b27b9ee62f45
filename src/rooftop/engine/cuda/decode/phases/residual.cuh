// The float32 residual stream, its RMS norm, and the phases besides products that write it.
//
// A norm is split over the hand-over: the writer stores residual times gain and each tile's sum of
// squares, and the reader applies the scale after its product.
#pragma once
#include "common/join.cuh"
#include "decode/block.cuh"

__device__ inline float2 load_pair(const float* vector, int at) { return __ldcg(reinterpret_cast<const float2*>(vector + at)); }

// Four neighbouring lanes hold the tile's columns of one row. All lanes call; `live` ones store.
__device__ inline void store_residual(const Arguments& args, const Phase& phase, bool live, int row, int column, float2 value, float2 gain) {
  const float sum_squares = lanes_sum<4>(squares(value));
  if (!live) return;
  const int at = row * HIDDEN_WIDTH + column;
  *reinterpret_cast<u32*>((phase.has(TWIN) ? args.twin_normed : args.normed) + at) = times_gain(value, gain);
  *reinterpret_cast<float2*>(args.residual + at) = value;
  if (column % TILE == 0) sum_squares_of(args, phase, row)[column / TILE] = sum_squares;
}

__device__ inline float load_sum_squares(const Arguments& args, const Phase& phase, int row) {
  return lane_sum_squares(SUM_SQUARES_WIDTH, [&](int i) { return __ldcg(reinterpret_cast<const float4*>(sum_squares_of(args, phase, row)) + i); });
}

// Spreads the step's pairs of columns over the grid. A warp stays within a row.
template <class Visit>
__device__ inline void for_each_pair(Visit visit) {
  constexpr int PAIRS = HIDDEN_WIDTH / 2;
  static_assert(PAIRS % 32 == 0);
  for (int i = (blockIdx.x * WARPS + uniform(warp_id())) * 32; i < shared().step.rows * PAIRS; i += gridDim.x * COMPUTE_THREADS) visit(i / PAIRS, (i % PAIRS + lane_id()) * 2);
}

// The table is laid out like any matrix, so that a tied output layer is the same bytes.
__device__ inline void embed(const Arguments& args, const Phase& phase) {
  for_each_pair([&](int row, int column) {
    const float2 gain = load_pair(phase.gain, column);
    store_residual(args, phase, true, row, column, embedded(phase.matrix, shared().step.tokens[row], column, HIDDEN, phase.scale), gain);
  });
}

// A thread's columns of a row of the residual's width, as a Join deals them out.
struct JoinedRow {
  static constexpr int TURNS = ceil_div(HIDDEN_WIDTH, 2 * COMPUTE_THREADS);
  float2 pairs[TURNS] = {};

  __device__ static int column(int turn) { return 2 * (turn * COMPUTE_THREADS + ptx::settled(threadIdx.x)); }

  __device__ void load(const float* row) {
#pragma unroll
    for (int i = 0; i < TURNS; ++i)
      if (column(i) < HIDDEN) pairs[i] = load_pair(row, column(i));
  }
};

// A Join whose loads all come first.
struct Branch {
  JoinedRow values, gains;
  float factor;

  __device__ void load_gains(const Phase& phase, int norm) {
    const float* const own = phase.vector + norm * (HIDDEN_WIDTH + 2);
    gains.load(own), factor = __ldg(own + HIDDEN_WIDTH);
  }

  __device__ void add_to(JoinedRow& sum, float epsilon, float* of_warps) const {
    float own_squares = 0;
#pragma unroll
    for (float2 pair : values.pairs) own_squares += squares(pair);
    const float scale = block_rms_scale(own_squares, HIDDEN, epsilon, of_warps, compute_sync);
#pragma unroll
    for (int i = 0; i < JoinedRow::TURNS; ++i) sum.pairs[i] = joined_pair(sum.pairs[i], values.pairs[i], scale, gains.pairs[i], factor);
  }
};

// A block to a row. All others wait for it, so it makes a single trip to memory.
__device__ inline void join(const Arguments& args, const Phase& phase) {
  static_assert(JOINING_THREADS == COMPUTE_THREADS);
  float* const of_warps = shared().linear.sums[0][0][0];
  for (int row = blockIdx.x; row < shared().step.rows; row += phase.workers) {
    const int start = row * ceil_div(HIDDEN, TILE) * TILE;
    JoinedRow residual, gains[3];
    Branch whole, parts[2];
    residual.load(args.residual + row * HIDDEN_WIDTH), whole.load_gains(phase, 0), gains[0].load(phase.gain);
    if (phase.has(THREE_NORMS)) gains[1].load(phase.gain + HIDDEN_WIDTH), gains[2].load(phase.gain + 2 * HIDDEN_WIDTH);
    if (phase.has(TWO_BRANCHES)) {
      parts[0].values.load(args.products + start), parts[0].load_gains(phase, 1), parts[1].values.load(args.aside + start), parts[1].load_gains(phase, 2);
      parts[0].add_to(whole.values, args.epsilon, of_warps + WARPS), parts[1].add_to(whole.values, args.epsilon, of_warps + 2 * WARPS);
    } else {
      whole.values.load(args.products + start);
    }
    whole.add_to(residual, args.epsilon, of_warps);
#pragma unroll
    for (int i = 0; i < JoinedRow::TURNS; ++i) {
      const int column = JoinedRow::column(i);
      store_residual(args, phase, column < HIDDEN_WIDTH, row, column, residual.pairs[i], gains[0].pairs[i]);
#pragma unroll
      for (int norm = 0; norm < 2; ++norm)
        if (phase.has(THREE_NORMS) && column < HIDDEN_WIDTH)
          *reinterpret_cast<u32*>(args.further_normed[norm] + row * HIDDEN_WIDTH + column) = times_gain(residual.pairs[i], gains[norm + 1].pairs[i]);
    }
    compute_sync();
  }
}

// The projection before this took the residual without a gain, so the first layer's is applied here.
__device__ inline void embed_for_layers(const Arguments& args, const Phase& phase) {
  for (int i = blockIdx.x * WARPS + uniform(warp_id()); i < shared().step.rows * LAYERS; i += gridDim.x * WARPS) {
    const float* const projection = args.products + i / LAYERS * ceil_div(LAYERS * LAYER_EMBEDDING_SIZE, TILE) * TILE;
    embed_for_layer(args.layer_embeddings + i * LAYER_EMBEDDING_WIDTH, projection, phase.vector, phase.matrix, phase.scale, shared().step.tokens[i / LAYERS], i % LAYERS, LAYER_EMBEDDING_SIZE, args.epsilon);
  }
  for_each_pair([&](int row, int column) {
    store_residual(args, phase, true, row, column, load_pair(args.residual, row * HIDDEN_WIDTH + column), load_pair(phase.gain, column));
  });
}
