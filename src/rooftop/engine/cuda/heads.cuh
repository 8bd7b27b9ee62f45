// Attention's pages and arithmetic, for decoding and prefill alike.
//
// Each page gives a softmax part. Parts are folded page by page within a span of WARPS pages, and
// then span by span, so the order of every sum depends on absolute positions alone.
#pragma once
#include "arithmetic.cuh"

constexpr int SPAN = WARPS * PAGE;
constexpr int VALUE_OFFSET = HEAD_WIDTH * 16;
constexpr int PAGE_BYTES = PAGE * HEAD_WIDTH * 4;
static_assert(PAGE % 16 == 0 && HEAD_WIDTH % 16 == 0);

// A page is [position / 8][key, value][dimension / 8][position % 8][8]: the 8 x 8 matrices that tensor cores load.
__device__ inline u32 entry_offset(u32 position) { return position / 8 * (2 * VALUE_OFFSET) + position % 8 * 16; }
__device__ inline u32 page_bytes(int positions) { return ceil_div(min(PAGE, positions), 8) * 2 * VALUE_OFFSET; }
__device__ inline u64 page_offset(int page, int head) { return (u64(page) * KV_HEADS + head) * PAGE_BYTES; }

// One query, key or value on its way from the projection to bf16. A warp takes one, and lane l has
// the pairs l, l + 32 and so on. The rows of the matrix are ordered so that RoPE turns each pair.
class HeadVector {
 public:
  static constexpr int PAIRS = HEAD_WIDTH / 2, PER_LANE = ceil_div(PAIRS, 32);
  static constexpr int ENTRY_STRIDE = 1024;  // in a page, from one of a lane's pairs to the next

  __device__ static bool has_pair(int i) { return PAIRS % 32 == 0 || i * 32 + lane_id() < PAIRS; }
  __device__ static int in_entry(bool is_value) { return is_value * VALUE_OFFSET + lane_id() / 4 * 128 + lane_id() % 4 * 4; }

  // `gains` are those of the query norm and then the key norm.
  __device__ void fetch_constants(const float2* rotary, const float* gains, int position, bool is_query) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (has_pair(i)) {
        turn[i] = __ldg(rotary + position * PAIRS + i * 32 + lane_id());
        if (HEAD_NORM) gain[i] = __ldg(reinterpret_cast<const float2*>(gains) + (is_query ? 0 : PAIRS) + i * 32 + lane_id());
      }
  }

  // Calls store(i, pair) for each of this lane's pairs, the first of which is at `source`.
  template <class Store>
  __device__ void convert(const float* source, bool is_value, float epsilon, Store store) const {
    float2 x[PER_LANE] = {};
    float energy = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (has_pair(i)) x[i] = __ldcg(reinterpret_cast<const float2*>(source) + i * 32);
      energy += squares(x[i]);
    }
    const float scale = HEAD_NORM ? rms_scale(energy, HEAD_SIZE, epsilon) : 1;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const float2 t = turn[i], n = HEAD_NORM ? make_float2(x[i].x * scale * gain[i].x, x[i].y * scale * gain[i].y) : x[i];
      const u32 pair = is_value ? ptx::pack_bf16(x[i].x, x[i].y) : ptx::pack_bf16(fmaf(n.x, t.x, -n.y * t.y), fmaf(n.y, t.x, n.x * t.y));
      if (has_pair(i)) store(i, pair);
    }
  }

 private:
  float2 turn[PER_LANE] = {}, gain[PER_LANE] = {};
};

// Of one query over some positions: its top score, and the sum of its weights.
struct alignas(8) Softmax {
  float top, total;

  __device__ static Softmax empty() { return {minus_infinity(), 0}; }
};

// Weighs the first `visible` positions of a page for the query in the upper (0) or lower (1) half of the product.
// With none visible the top stays finite, so that folding two such parts makes no NaN.
__device__ inline Softmax weigh(float (&scores)[PAGE / 8][4], int half, int visible, float scale, u32 (&weights)[PAGE / 8]) {
  float top = -3e38f, total = 0;
#pragma unroll
  for (int j = 0; j < PAGE / 8; ++j)
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float& score = scores[j][2 * half + i];
      score = j * 8 + i < visible - lane_id() % 4 * 2 ? score * scale : minus_infinity();
      top = max(top, score);
    }
  top = lanes_max<4>(top);
#pragma unroll
  for (int j = 0; j < PAGE / 8; ++j) {
    weights[j] = ptx::pack_bf16(ptx::exp2(scores[j][2 * half] - top), ptx::exp2(scores[j][2 * half + 1] - top));
    const float2 rounded = unpack_bf16(weights[j]);
    total += rounded.x + rounded.y;
  }
  return {top, lanes_sum<4>(total)};
}

// Folds the next part's softmax into `mine`, and then mixes their weighted values in the same way.
class Fold {
  float own_share, next_share;

 public:
  __device__ Fold(Softmax& mine, Softmax next) {
    const float top = max(mine.top, next.top);
    own_share = ptx::exp2(mine.top - top), next_share = ptx::exp2(next.top - top);
    mine = {top, (*this)(mine.total, next.total)};
  }

  __device__ float operator()(float own, float next) const { return fmaf(own, own_share, next * next_share); }
};

__device__ inline u32 attended_pair(float first, float second, Softmax whole) {
  const float scale = ptx::reciprocal(whole.total);
  return ptx::pack_bf16(first * scale, second * scale);
}
