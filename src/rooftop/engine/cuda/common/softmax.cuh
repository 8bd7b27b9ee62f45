// Attention's arithmetic, for decoding and prefill alike. The order of every sum depends on absolute positions alone.
//
// A span of WARPS pages is an online softmax from zero. Each stretch of it raises the top score, shrinks the sums to
// match, and goes on with their chain of mma steps. Spans are then folded in order, so any block can take any of them.
//
// Scores are laid out as a product: a lane has two positions in every eight, for a query in each HALF.
#pragma once
#include "common/heads.cuh"

// Of one query over some positions. It starts finite, so that a query which sees none of them makes no NaN.
struct alignas(8) Softmax {
  float top = -3e38f;
  float total = 0;  // of the weights; within a span, only of this lane's

  // Returns the factor for the sums so far.
  __device__ float raise(float score) {
    const float before = top;
    top = max(top, score);
    const float share = ptx::exp2(before - top);
    total *= share;
    return share;
  }

  __device__ Softmax of_quad() const { return {top, lanes_sum<4>(total)}; }
};

// The spans of a query are folded into this. A sink is a score without a value, so it weighs like a span of its own.
template <class H>
__device__ inline Softmax before_spans(const float* sinks, int head) { return H::HAS_SINKS ? Softmax{__ldg(sinks + head) * LOG2_E, 1} : Softmax{}; }

// Hides what a query cannot see. It lies `ahead` of the first position, and sees some `further` ones after its own.
template <class H, int HALF, int COUNT>
__device__ inline void mask(float (&scores)[COUNT], int ahead, int further = 0) {
  const int newest = ahead - lane_id() % 4 * 2;
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i)
    if (const int at = i / 2 * 8 + i % 2; at > newest + further || (H::WINDOW && at <= newest - H::WINDOW)) scores[i / 2 * 4 + 2 * HALF + i % 2] = minus_infinity();
}

template <int HALF, int COUNT>
__device__ inline float top_score(const float (&scores)[COUNT], float scale) {
  float2 tops = make_float2(scores[2 * HALF], scores[2 * HALF + 1]);
#pragma unroll
  for (int i = 4 + 2 * HALF; i < COUNT; i += 4) tops = make_float2(max(tops.x, scores[i]), max(tops.y, scores[i + 1]));
  return lanes_max<4>(max(tops.x, tops.y)) * scale;
}

// Turns a page's scores into weights, and returns this lane's sum of them.
template <int HALF>
__device__ inline float weigh_page(float* scores, float scale, float top) {
  float sum;
#pragma unroll
  for (int i = 2 * HALF; i < PAGE / 2; i += 4) {
    scores[i] = ptx::exp2(fmaf(scores[i], scale, -top)), scores[i + 1] = ptx::exp2(fmaf(scores[i + 1], scale, -top));
    sum = i < 4 ? scores[i] + scores[i + 1] : sum + (scores[i] + scores[i + 1]);
  }
  return sum;
}

// The same for a stretch, which joins the span. Returns the factor for the span's weighted values.
template <int HALF, int COUNT>
__device__ inline float weigh_stretch(float (&scores)[COUNT], float scale, Softmax& span) {
  const float share = span.raise(top_score<HALF>(scores, scale));
#pragma unroll
  for (int i = 0; i < COUNT; i += PAGE / 2) span.total += weigh_page<HALF>(scores + i, scale, span.top);
  return share;
}

// Folds the next span's softmax into `mine`, and then mixes their weighted values in the same way.
class Fold {
  float own_share, next_share;

 public:
  __device__ Fold(Softmax& mine, Softmax next) {
    own_share = mine.raise(next.top), next_share = ptx::exp2(next.top - mine.top);
    mine.total = fmaf(next.total, next_share, mine.total);
  }

  __device__ float operator()(float own, float next) const { return fmaf(next, next_share, own * own_share); }
};

__device__ inline u32 attended_pair(float first, float second, float total) {
  const float scale = ptx::reciprocal(total);
  return ptx::pack_bf16(first * scale, second * scale);
}
