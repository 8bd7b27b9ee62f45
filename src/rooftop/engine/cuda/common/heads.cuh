// Attention's heads and pages, for decoding and prefill alike. softmax.cuh says what stretches and spans are for.
#pragma once
#include "common/arithmetic.cuh"

constexpr int SPAN = WARPS * PAGE;

// A model has a variant of attention for each of its cache groups.
template <int VARIANT>
struct Heads {
  static constexpr int NUMBER = VARIANT;
  static constexpr int KV = KV_HEADS[VARIANT];
  static constexpr int GROUP = GROUPS[VARIANT];    // query heads for each of them
  static constexpr int SIZE = HEAD_SIZES[VARIANT];
  static constexpr int WINDOW = WINDOWS[VARIANT];  // 0: none
  static constexpr int WIDTH = ceil_div(SIZE, 16) * 16, QUERIES = KV * GROUP;
  static constexpr int VALUE_OFFSET = WIDTH * 16, PAGE_BYTES = PAGE * WIDTH * 4;
  static constexpr int STRETCH = STRETCHES[VARIANT], STRETCH_PAGES = STRETCH / PAGE;
  static constexpr int PART_WIDTH = WIDTH + 4;  // a head's weighted values and its softmax

  // A page is [position / 8][key, value][dimension / 8][position % 8][8]: the 8 x 8 matrices that tensor cores load.
  __device__ static u32 entry_offset(u32 position) { return position / 8 * (2 * VALUE_OFFSET) + position % 8 * 16; }
  __device__ static u32 page_bytes(int positions) { return ceil_div(min(PAGE, positions), 8) * 2 * VALUE_OFFSET; }
  __device__ static u64 page_offset(int page, int head) { return (u64(page) * KV + head) * PAGE_BYTES; }

  __device__ static int page_in(const int* table, int number) { return __ldg(table + number * VARIANTS + VARIANT); }

  __device__ static int oldest_seen(int position) { return WINDOW ? max(0, position + 1 - WINDOW) : 0; }
  __device__ static int first_span(int position) { return oldest_seen(position) / SPAN; }
  __device__ static int spans_of(int position) { return position / SPAN + 1 - first_span(position); }

  // Of a row of projections. A layer that borrows its KV has only the queries.
  __device__ static int projected(bool borrows) { return (QUERIES + (borrows ? 0 : 2 * KV)) * WIDTH; }
};

// One query, key or value on its way from the projections to bf16: normed, clipped and turned. A warp takes one,
// and lane l has the pairs l, l + 32 and so on. The rows of the matrix are ordered so that RoPE turns each pair.
template <class H>
class HeadVector {
 public:
  static constexpr int PAIRS = H::WIDTH / 2, PER_LANE = ceil_div(PAIRS, 32);
  static constexpr int ENTRY_STRIDE = 1024;  // in a page, from one of a lane's pairs to the next

  __device__ static bool has_pair(int i) { return PAIRS % 32 == 0 || i * 32 + lane_id() < PAIRS; }
  __device__ static bool is_value(int head) { return head >= H::QUERIES + H::KV; }
  __device__ static int in_entry(int head) { return is_value(head) * H::VALUE_OFFSET + lane_id() / 4 * 128 + lane_id() % 4 * 4; }

  // `head` counts through the queries, the keys and the values. The first two have gains.
  __device__ void fetch_constants(const float* rotary, const float* gains, int position, int head) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (has_pair(i) && !is_value(head)) {
        turn[i] = __ldg(reinterpret_cast<const float2*>(rotary) + position * PAIRS + i * 32 + lane_id());
        if (NORMS_HEADS || NORMS_PROJECTIONS) gain[i] = __ldg(reinterpret_cast<const float2*>(gains) + head * PAIRS + i * 32 + lane_id());
      }
  }

  __device__ void fetch(const float* row, int head) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (has_pair(i)) x[i] = __ldcg(reinterpret_cast<const float2*>(row) + head * PAIRS + i * 32 + lane_id());
  }

  // Calls store(i, pair) for each of this lane's pairs.
  template <class Store>
  __device__ void convert(const float* row, int head, float epsilon, float clip, Store store) const {
    float sum_squares = 0, scale = 1;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sum_squares += squares(x[i]);
    if (NORMS_PROJECTIONS) scale = head < H::QUERIES ? projection_scale<H::QUERIES>(row, epsilon) : projection_scale<H::KV>(row + H::QUERIES * H::WIDTH, epsilon);
    else if (NORMS_HEADS || NORMS_VALUES) scale = rms_scale(sum_squares, H::SIZE, epsilon);
    const auto clipped = [&](float value) { return !CLIPS ? value : value > clip ? clip : value < -clip ? -clip : value; };  // keeps a NaN
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const float2 t = turn[i], normed = make_float2(x[i].x * scale, x[i].y * scale);
      const float2 v = NORMS_VALUES ? normed : x[i], k = NORMS_HEADS || NORMS_PROJECTIONS ? make_float2(normed.x * gain[i].x, normed.y * gain[i].y) : x[i];
      const float2 n = make_float2(clipped(k.x), clipped(k.y));
      const u32 pair = is_value(head) ? ptx::pack_bf16(clipped(v.x), clipped(v.y)) : ptx::pack_bf16(fmaf(n.x, t.x, -n.y * t.y), fmaf(n.y, t.x, n.x * t.y));
      if (has_pair(i)) store(i, pair);
    }
  }

 private:
  static_assert(!(NORMS_PROJECTIONS && NORMS_VALUES));
  float2 x[PER_LANE] = {}, turn[PER_LANE] = {}, gain[PER_LANE] = {};

  template <int HEADS>
  __device__ static float projection_scale(const float* first, float epsilon) {
    float sum_squares = 0;
#pragma unroll 16
    for (int i = 0; i < ceil_div(HEADS * H::WIDTH, 128); ++i)
      if (const int at = i * 32 + lane_id(); HEADS * H::WIDTH % 128 == 0 || at < HEADS * H::WIDTH / 4) {
        const float4 x = __ldcg(reinterpret_cast<const float4*>(first) + at);
        sum_squares += squares(make_float2(x.x, x.y)) + squares(make_float2(x.z, x.w));
      }
    return rms_scale(sum_squares, HEADS * H::SIZE, epsilon);
  }
};
