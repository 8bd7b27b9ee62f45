// One warp's attention for up to eight query heads of one row, a page at a time. Every decoding row goes through this.
#pragma once
#include "common/heads.cuh"

// Where in shared memory a lane finds its keys, for each 16 positions of a page. Future positions point at the
// row's own, so that stale memory is never read: a zero weight would not cancel a NaN.
using Entries = u32[PAGE / 16];

// The lanes 4h to 4h + 3 get head h's weights and softmax. query(i) gives this lane's pair of the dimensions 8i to 8i + 7.
template <class H, class Query>
__device__ inline Softmax weigh_page(const Entries& entries, Query query, int ahead, float scale, u32 (&weights)[PAGE / 8]) {
  float scores[PAGE / 8][4] = {};
#pragma unroll
  for (int d = 0; d < H::WIDTH / 16; ++d) {
    const uint4 q = make_uint4(query(2 * d), 0, query(2 * d + 1), 0);
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j) {
      const uint4 keys = ptx::load_matrices(entries[j] + d * 256);
      ptx::mma(scores[2 * j], q, keys.x, keys.y);
      ptx::mma(scores[2 * j + 1], q, keys.z, keys.w);
    }
  }
  return weigh<H>(scores, 0, ahead, scale, weights);
}

// Calls take(i, d, weighted value) for the head lane % 4 * 2 + i and the dimension 8d + lane / 4.
template <class H, class Take>
__device__ inline void mix_page(const Entries& entries, const u32 (&weights)[PAGE / 8], Take take) {
  constexpr int STEPS = H::WIDTH / 16, TOGETHER = STEPS % 8 ? STEPS : 8;  // which bounds the registers
#pragma unroll
  for (int first = 0; first < STEPS; first += TOGETHER) {
    float values[TOGETHER][4] = {};
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j)
#pragma unroll
      for (int d = 0; d < TOGETHER; ++d)
        ptx::mma(values[d], ptx::load_matrices_transposed(entries[j] + H::VALUE_OFFSET + (first + d) * 256), weights[2 * j], weights[2 * j + 1]);
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int d = 0; d < 2 * TOGETHER; ++d) take(i, 2 * first + d, values[d / 2][d % 2 * 2 + i]);
  }
}

// Four dimensions of one head's softmax over some positions.
struct Part {
  float4 values;
  Softmax softmax;

  __device__ void fold(const Part& next) {
    const Fold mix(softmax, next.softmax);
    values = make_float4(mix(values.x, next.values.x), mix(values.y, next.values.y), mix(values.z, next.values.z), mix(values.w, next.values.w));
  }

  __device__ uint2 attended() const { return make_uint2(attended_pair(values.x, values.y, softmax), attended_pair(values.z, values.w, softmax)); }
};

// Folds `count` records that lie `stride` floats apart, with WARPS loads in flight. A record is H::PART_WIDTH floats.
template <class H>
__device__ inline Part fold_parts(const float* record, int stride, int count, int dimension) {
  Part folded = {make_float4(0, 0, 0, 0), Softmax::empty()};
  for (; count > 0; count -= WARPS, record += WARPS * stride) {
    Part parts[WARPS];
#pragma unroll
    for (int i = 0; i < WARPS; ++i) {
      const float* from = record + min(i, count - 1) * stride;
      parts[i] = {*reinterpret_cast<const float4*>(from + dimension), *reinterpret_cast<const Softmax*>(from + H::WIDTH)};
      if (i >= count) parts[i].softmax.top = minus_infinity();  // weighs exactly nothing
    }
#pragma unroll
    for (int i = 0; i < WARPS; ++i) folded.fold(parts[i]);
  }
  return folded;
}
