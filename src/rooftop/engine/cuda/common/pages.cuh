// What both kernels for decoding rows do: up to eight query heads of one row take the upper half of a product.
#pragma once
#include "common/softmax.cuh"

// Where in shared memory a lane finds its keys, for each 16 positions of a page. Future positions point at the
// row's own, so that stale memory is never read: a zero weight would not cancel a NaN.
using Entries = u32[PAGE / 16];

__device__ inline int entry_position(int step) { return step * 16 + lane_id() / 16 * 8 + lane_id() % 8; }
__device__ inline u32 entry_half() { return lane_id() / 8 % 2 * 128; }

// The lanes 4h to 4h + 3 get head h's scores. They all give its `query`.
template <class H>
__device__ inline void score_page(const Entries& entries, const u32* query, float* scores) {
#pragma unroll
  for (int d = 0; d < H::WIDTH / 16; ++d) {
    const uint4 q = make_uint4(query[8 * d + lane_id() % 4], 0, query[8 * d + 4 + lane_id() % 4], 0);
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j) {
      const uint4 keys = ptx::load_matrices(entries[j] + d * 256);
      ptx::mma(part_of<4>(scores, 8 * j), q, keys.x, keys.y);
      ptx::mma(part_of<4>(scores, 8 * j + 4), q, keys.z, keys.w);
    }
  }
}

// The weights of 16 positions, as tensor cores take them.
__device__ inline uint2 packed_weights(const float* weights) { return make_uint2(ptx::pack_bf16(weights[0], weights[1]), ptx::pack_bf16(weights[4], weights[5])); }

// Folds the spans' records, which lie `stride` floats apart, for four dimensions. A record is H::PART_WIDTH floats.
template <class H>
__device__ inline uint2 fold_spans(const float* record, int stride, int count, int dimension) {
  float4 sums = {};
  Softmax whole;
  for (; count > 0; count -= WARPS, record += WARPS * stride) {
    float4 values[WARPS];
    Softmax softmax[WARPS];
#pragma unroll
    for (int i = 0; i < WARPS; ++i) {
      const float* from = record + min(i, count - 1) * stride;
      values[i] = *reinterpret_cast<const float4*>(from + dimension), softmax[i] = *reinterpret_cast<const Softmax*>(from + H::WIDTH);
      if (i >= count) softmax[i].top = minus_infinity();  // weighs exactly nothing
    }
#pragma unroll
    for (int i = 0; i < WARPS; ++i) {
      const Fold mix(whole, softmax[i]);
      sums = make_float4(mix(sums.x, values[i].x), mix(sums.y, values[i].y), mix(sums.z, values[i].z), mix(sums.w, values[i].w));
    }
  }
  return make_uint2(attended_pair(sums.x, sums.y, whole), attended_pair(sums.z, sums.w, whole));
}
