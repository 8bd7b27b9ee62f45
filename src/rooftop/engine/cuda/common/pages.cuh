// What the kernels for decoding rows do, for a TEAM of up to eight queries that read the same pages.
#pragma once
#include "common/softmax.cuh"

// Where in shared memory a lane finds its keys, for each 16 positions of a page. Future positions point at the
// row's own, so that stale memory is never read: a zero weight would not cancel a NaN.
using Entries = u32[PAGE / 16];

__device__ inline int entry_position(int step) { return step * 16 + lane_id() / 16 * 8 + lane_id() % 8; }
__device__ inline u32 entry_half() { return lane_id() / 8 % 2 * 128; }

template <class H, int TEAM>
using Queries = u32[TEAM][H::WIDTH / 2 + 4];  // in shared memory; the padding spreads them over the banks

// The lanes 4h to 4h + 3 get head h's scores.
template <class H, int TEAM>
__device__ inline void score_page(const Entries& entries, const Queries<H, TEAM>& queries, float* scores) {
  const u32 query = ptx::shared_address(queries[min(lane_id() % 8, TEAM - 1)]) + lane_id() / 16 * 16;
#pragma unroll
  for (int d = 0; d < H::WIDTH / 16; ++d) {
    const uint4 q = ptx::load_matrices(query + d * 32);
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

// Adds 16 positions to 16 dimensions. The values are the first operand, so that none of it is idle:
// values[i] is of the head lane % 4 * 2 + i % 2, and of the dimension i / 2 * 8 + lane / 4.
template <class H>
__device__ inline void mix_step(float (&values)[4], u32 entry, int dimension, uint2 weights) {
  ptx::mma(values, ptx::load_matrices_transposed(entry + H::VALUE_OFFSET + dimension * 16), weights.x, weights.y);
}

// Takes a number from the lanes that have a head's scores to those that have its values.
__device__ inline float2 of_own_heads(float of_quad) {
  return make_float2(__shfl_sync(ALL_LANES, of_quad, lane_id() % 4 * 8), __shfl_sync(ALL_LANES, of_quad, lane_id() % 4 * 8 + 4));
}

__device__ inline void shrink(float (&values)[4], float2 shares) { values[0] *= shares.x, values[1] *= shares.y, values[2] *= shares.x, values[3] *= shares.y; }

// One warp takes its queries through a whole span.
template <class H>
struct SpanOfWarp {
  float values[H::WIDTH / 16][4] = {};
  Softmax softmax;

  // A lane's query lies `ahead` of the stretch's start, as `mask` has it. For each page that is_seen(i), it calls find(i, entries) and at last leave(i).
  template <int TEAM, class IsSeen, class Find, class Leave>
  __device__ void take_stretch(const Queries<H, TEAM>& queries, int ahead, int further, float scale, IsSeen is_seen, Find find, Leave leave) {
    Entries entries[H::STRETCH_PAGES];
    float scores[H::STRETCH / 2] = {};
#pragma unroll
    for (int i = 0; i < H::STRETCH_PAGES; ++i)
      if (is_seen(i)) find(i, entries[i]), score_page<H>(entries[i], queries, scores + i * PAGE / 2);
    mask<H, 0>(scores, ahead, further);
    const float2 shares = of_own_heads(weigh_stretch<0>(scores, scale, softmax));
#pragma unroll
    for (auto& step : values) shrink(step, shares);
#pragma unroll
    for (int i = 0; i < H::STRETCH_PAGES; ++i) {
      if (!is_seen(i)) continue;
#pragma unroll
      for (int j = 0; j < PAGE / 16; ++j) {
        const uint2 weights = packed_weights(scores + i * PAGE / 2 + 8 * j);
#pragma unroll
        for (int d = 0; d < H::WIDTH / 16; ++d) mix_step<H>(values[d], entries[i][j], 16 * d, weights);
      }
      leave(i);
    }
  }

  // record_of(query) gives the place of each, or null.
  template <class RecordOf>
  __device__ void store(RecordOf record_of) const {
    const int quad = lane_id() / 4, member = lane_id() % 4;
    const Softmax whole = softmax.of_quad();
    if (float* const record = record_of(quad); record && member == 0) *reinterpret_cast<Softmax*>(record + H::WIDTH) = whole;
    float* const records[] = {record_of(2 * member), record_of(2 * member + 1)};
#pragma unroll
    for (int i = 0; i < H::WIDTH / 4; ++i)
      if (records[i % 2]) records[i % 2][i / 2 * 8 + quad] = values[i / 4][i % 4];
  }
};

// Folds the spans' records, which lie STRIDE floats apart, for four dimensions. A record is H::PART_WIDTH floats.
template <class H, int STRIDE, int IN_FLIGHT = 16>
__device__ inline uint2 fold_spans(const float* record, int count, int dimension, Softmax whole) {
  float4 sums = {};
  for (; count > 0; count -= IN_FLIGHT, record += IN_FLIGHT * STRIDE) {
    float4 values[IN_FLIGHT] = {};
    Softmax softmax[IN_FLIGHT];  // one that stays empty changes nothing
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (i < count) values[i] = *reinterpret_cast<const float4*>(record + dimension + i * STRIDE), softmax[i] = *reinterpret_cast<const Softmax*>(record + H::WIDTH + i * STRIDE);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (i % 4 == 0 && i >= count) break;
      const Fold mix(whole, softmax[i]);
      sums = make_float4(mix(sums.x, values[i].x), mix(sums.y, values[i].y), mix(sums.z, values[i].z), mix(sums.w, values[i].w));
    }
  }
  return make_uint2(attended_pair(sums.x, sums.y, whole.total), attended_pair(sums.z, sums.w, whole.total));
}
