// The arithmetic of Gemma's phases that are not products, for decoding and prefill alike.
#pragma once
#include "common/arithmetic.cuh"
#include "weights/matrix.cuh"

constexpr int JOINING_THREADS = 32 * WARPS;

// From each thread's share of a row's squares. `of_warps` is WARPS floats.
template <class Sync>
__device__ inline float block_rms_scale(float own_squares, int size, float epsilon, float* of_warps, Sync sync) {
  const float sum_squares = lanes_sum(own_squares);
  if (lane_id() == 0) of_warps[warp_id()] = sum_squares;
  sync();
  return rms_scale(lane_id() < WARPS ? of_warps[lane_id()] : 0, size, epsilon);
}

__device__ inline float2 joined_pair(float2 residual, float2 branch, float scale, float2 gain, float factor) {
  return make_float2(fmaf(branch.x * scale, gain.x, residual.x) * factor, fmaf(branch.y * scale, gain.y, residual.y) * factor);
}

// (residual + norm(branch)) * factor, by JOINING_THREADS threads. `gains` has the factor after its padding.
class Join {
  const float *const branch, *const gains;
  const int size;
  float scale, factor;

  __device__ float2 pair(int column) const {
    return column < size ? __ldcg(reinterpret_cast<const float2*>(branch + column)) : make_float2(0, 0);
  }

 public:
  template <class Sync>
  __device__ Join(const float* branch, const float* gains, int size, float epsilon, float* of_warps, Sync sync) : branch(branch), gains(gains), size(size) {
    factor = __ldg(gains + ceil_div(size, STRIP) * STRIP);
    float own_squares = 0;
#pragma unroll 4
    for (int column = 2 * threadIdx.x; column < size; column += 2 * JOINING_THREADS) own_squares += squares(pair(column));
    scale = block_rms_scale(own_squares, size, epsilon, of_warps, sync);
  }

  __device__ float2 operator()(float2 residual, int column) const {
    return joined_pair(residual, pair(column), scale, __ldg(reinterpret_cast<const float2*>(gains + column)), factor);
  }
};

// Leaves norm(branch) + norm(other) in the first. A thread writes the columns that it reads in a Join.
// Their gains follow those of the join itself. `of_warps` is 2 * WARPS floats.
template <class Sync>
__device__ inline void add_branches(float* branch, const float* other, const float* gains, int size, float epsilon, float* of_warps, Sync sync) {
  const int stride = ceil_div(size, STRIP) * STRIP + 2;
  const Join first(branch, gains + stride, size, epsilon, of_warps, sync), second(other, gains + 2 * stride, size, epsilon, of_warps + WARPS, sync);
#pragma unroll 4
  for (int column = 2 * threadIdx.x; column < size; column += 2 * JOINING_THREADS) *reinterpret_cast<float2*>(branch + column) = second(first({}, column), column);
}

// One layer's own embedding of a token, by one warp: its part of the projection, normed, plus its part of the table.
__device__ inline void embed_for_layer(float* embedding, const float* projection, const float* gains, const Matrix& table, float table_scale,
                                       int token, int layer, int size, float epsilon) {
  const auto pair = [&](int column) { return __ldcg(reinterpret_cast<const float2*>(projection + layer * size + column)); };
  float sum_squares = 0;
  for (int column = 2 * lane_id(); column < size; column += 64) sum_squares += squares(pair(column));
  const float scale = rms_scale(sum_squares, size, epsilon);
#pragma unroll 1
  for (int column = 2 * lane_id(); column < size; column += 64) {
    const float2 x = pair(column), gain = __ldg(reinterpret_cast<const float2*>(gains + column));
    const float2 stored = weight_pair(table, token, layer * size + column, table.columns());
    *reinterpret_cast<float2*>(embedding + column) = weighted_sum(make_float2(x.x * scale * gain.x, x.y * scale * gain.y), table_scale, stored);
  }
}
