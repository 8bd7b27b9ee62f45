// Attention's heads and pages, for decoding and prefill alike. softmax.cuh says what stretches and spans are for.
#pragma once
#include "common/arithmetic.cuh"
#include "common/ordered.cuh"

constexpr int SPAN = WARPS * PAGE;

// A model has a variant of attention for each of its cache groups.
template <int VARIANT>
struct Heads {
  static constexpr int NUMBER = VARIANT;
  static constexpr int KV = KV_HEADS[VARIANT];
  static constexpr int GROUP = GROUPS[VARIANT];    // query heads for each of them
  static constexpr int SIZE = HEAD_SIZES[VARIANT];
  static constexpr int WINDOW = WINDOWS[VARIANT];  // 0: none
  static constexpr int STYLE = STYLES[VARIANT];
  static constexpr bool HAS_SINKS = STYLE & WITH_SINKS, GATES_HEADS = STYLE & WITH_GATES, CLIPS = STYLE & WITH_CLIPPING;
  static constexpr bool NORMS_HEADS = STYLE & WITH_HEAD_NORMS, NORMS_PROJECTIONS = STYLE & WITH_PROJECTION_NORMS, NORMS_VALUES = STYLE & WITH_VALUE_NORMS;
  static_assert(!(GATES_HEADS && NORMS_PROJECTIONS));
  static_assert(!(HAS_SINKS && (NORMS_HEADS || NORMS_PROJECTIONS)), "sinks take the place of the gains");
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

  // Of a row of projections. A layer that borrows its KV has only the queries. If there are gates, they follow each query.
  __device__ static int projected(bool borrows) { return ((1 + GATES_HEADS) * QUERIES + (borrows ? 0 : 2 * KV)) * WIDTH; }
  __device__ static int place_of(int head) { return head + (GATES_HEADS ? min(head, int(QUERIES)) : 0); }
  __device__ static int gate_of(int column) { return column + (column / WIDTH + 1) * WIDTH; }  // a column of the result
};

// A weight of zero would not cancel a value's NaN, which would so reach queries that cannot see it. In the key, the mask does.
__device__ inline void move_nan(u32& values, u32& keys) {
  if (!is_finite(unpack_bf16(values).x) || !is_finite(unpack_bf16(values).y)) values = 0, keys = ~0u;
}

// One query, key or value on its way from the projections to bf16: normed, clipped and turned. A warp takes one,
// and lane l has the pairs l, l + 32 and so on. The rows of the matrix are ordered so that RoPE turns each pair.
template <class H>
class HeadVector {
 public:
  static constexpr int PAIRS = H::WIDTH / 2, PER_LANE = ceil_div(PAIRS, 32);
  static constexpr int ENTRY_STRIDE = 1024;  // in a page, from one of a lane's pairs to the next
  using Pairs = u32[PER_LANE];

  __device__ static bool has_pair(int i) { return PAIRS % 32 == 0 || i * 32 + lane_id() < PAIRS; }
  __device__ static int in_entry() { return lane_id() / 4 * 128 + lane_id() % 4 * 4; }

  // `head` counts through the queries and the keys. A value needs none of these.
  __device__ void fetch_constants(const float* rotary, const float* gains, int position, int head) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (has_pair(i)) {
        turn[i] = __ldg(reinterpret_cast<const float2*>(rotary) + position * PAIRS + i * 32 + lane_id());
        if (H::NORMS_HEADS || H::NORMS_PROJECTIONS) gain[i] = __ldg(reinterpret_cast<const float2*>(gains) + head * PAIRS + i * 32 + lane_id());
      }
  }

  // Here `head` goes on through the values. load(i) gives a pair of the row's projections.
  template <class Load>
  __device__ void fetch_by(Load load, int head) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (has_pair(i)) x[i] = load(H::place_of(head) * PAIRS + i * 32 + lane_id());
  }

  __device__ void fetch(const float* row, int head) {
    fetch_by([&](int pair) { return __ldcg(reinterpret_cast<const float2*>(row) + pair); }, head);
  }

  // It is NaN if any of this lane's part is.
  __device__ float lane_squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sum += squares(x[i]);
    return sum;
  }

  template <bool IS_VALUE>
  __device__ void convert(const float* row, int head, float epsilon, float clip, Pairs& pairs) const {
    float scale = 1;
    if (IS_VALUE ? H::NORMS_VALUES : H::NORMS_HEADS) scale = rms_scale(lane_squares(), H::SIZE, epsilon);
    if (!IS_VALUE && H::NORMS_PROJECTIONS) scale = head < H::QUERIES ? projection_scale<H::QUERIES>(row, epsilon) : projection_scale<H::KV>(row + H::QUERIES * H::WIDTH, epsilon);
    const auto clipped = [&](float value) { return !H::CLIPS ? value : value > clip ? clip : value < -clip ? -clip : value; };  // keeps a NaN
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const float2 t = turn[i], g = !IS_VALUE && (H::NORMS_HEADS || H::NORMS_PROJECTIONS) ? gain[i] : make_float2(1, 1);
      const float2 n = make_float2(clipped(x[i].x * scale * g.x), clipped(x[i].y * scale * g.y));
      pairs[i] = IS_VALUE ? ptx::pack_bf16(n.x, n.y) : ptx::pack_bf16(fmaf(n.x, t.x, -n.y * t.y), fmaf(n.y, t.x, n.x * t.y));
    }
  }

  __device__ static void store_entry(char* page, int position, Pairs& keys, Pairs& values) {
    char* const entry = page + H::entry_offset(u32(position) % PAGE) + in_entry();
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (!has_pair(i)) continue;
      move_nan(values[i], keys[i]);
      *reinterpret_cast<u32*>(entry + i * ENTRY_STRIDE) = keys[i], *reinterpret_cast<u32*>(entry + H::VALUE_OFFSET + i * ENTRY_STRIDE) = values[i];
    }
  }

 private:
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

// Attention's results have been rounded to bf16 when their gates scale them.
__device__ inline u32 gated_pair(u32 attended, float2 gates) {
  const float2 x = unpack_bf16(attended);
  return ptx::pack_bf16(x.x * sigmoid_of_log2(gates.x * LOG2_E), x.y * sigmoid_of_log2(gates.y * LOG2_E));
}

__device__ inline uint2 gated_quad(uint2 attended, const float* gates) {
  const float4 g = __ldcg(reinterpret_cast<const float4*>(gates));
  return make_uint2(gated_pair(attended.x, make_float2(g.x, g.y)), gated_pair(attended.y, make_float2(g.z, g.w)));
}
