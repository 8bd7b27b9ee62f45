// Causal attention of many queries over KV pages that already hold their own positions.
//
// A block takes one KV head and QUERIES of a sequence's (position, query head) pairs, 16 to a warp.
// Each page is read once for all of them, and is weighed and folded just as decoding would.
#pragma once
#include <hopper.cuh>
#include "heads.cuh"
#include "prefill_arguments.cuh"
#include "swizzle.cuh"

constexpr int ATTENTION_THREADS = 2 * QUERIES;
constexpr int PAGE_SLOTS = 6, PAGES_AHEAD = 4;  // the difference lets warps drift apart

struct AttentionShared {
  alignas(128) char pages[PAGE_SLOTS][PAGE_BYTES];
  float4 whole[HEAD_WIDTH / 8][ATTENTION_THREADS];  // the spans so far, which need no registers
  u64 filled[PAGE_SLOTS], drained[PAGE_SLOTS];
};
static_assert(sizeof(AttentionShared) <= ATTENTION_BYTES);

// Some positions' part for this lane's two queries, laid out as a product.
struct Parts {
  float values[HEAD_WIDTH / 8][4] = {};
  Softmax softmax[2] = {Softmax::empty(), Softmax::empty()};
};

// Positions after `last` point at it, so that stale memory is never read: a zero weight would not cancel a NaN.
__device__ inline void fold_page(Parts& span, const uint4 (&queries)[HEAD_WIDTH / 16], u32 page, int last, const int (&visible)[2], float scale) {
  u32 entries[PAGE / 16];
#pragma unroll
  for (int j = 0; j < PAGE / 16; ++j) entries[j] = page + entry_offset(min(j * 16 + lane_id() / 16 * 8 + lane_id() % 8, last)) + lane_id() / 8 % 2 * 128;

  float scores[PAGE / 8][4] = {};
#pragma unroll
  for (int d = 0; d < HEAD_WIDTH / 16; ++d)
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j) {
      const uint4 keys = ptx::load_matrices(entries[j] + d * 256);
      ptx::mma(scores[2 * j], queries[d], keys.x, keys.y);
      ptx::mma(scores[2 * j + 1], queries[d], keys.z, keys.w);
    }
  u32 upper[PAGE / 8], lower[PAGE / 8];
  const Fold folds[] = {{span.softmax[0], weigh(scores, 0, visible[0], scale, upper)}, {span.softmax[1], weigh(scores, 1, visible[1], scale, lower)}};

#pragma unroll
  for (int d = 0; d < HEAD_WIDTH / 16; ++d) {
    float values[2][4] = {};
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j) {
      const uint4 weights = make_uint4(upper[2 * j], lower[2 * j], upper[2 * j + 1], lower[2 * j + 1]);
      const uint4 v = ptx::load_matrices_transposed(entries[j] + VALUE_OFFSET + d * 256);
      ptx::mma(values[0], weights, v.x, v.z);
      ptx::mma(values[1], weights, v.y, v.w);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) span.values[2 * d + i / 4][i % 4] = folds[i / 2 % 2](span.values[2 * d + i / 4][i % 4], values[i / 4][i % 4]);
  }
}

__device__ inline void attend_tile(const Arguments& args) {
  AttentionShared& shared = *reinterpret_cast<AttentionShared*>(ptx::dynamic_shared());
  const auto filled = [&](int page) { return ptx::shared_address(&shared.filled[page % PAGE_SLOTS]); };
  const auto drained = [&](int page) { return ptx::shared_address(&shared.drained[page % PAGE_SLOTS]); };
  const auto data = [&](int page) { return ptx::shared_address(shared.pages[page % PAGE_SLOTS]); };

  const QueryTile tile = args.tiles[blockIdx.x / KV_HEADS];
  const int head = blockIdx.x % KV_HEADS, last = (tile.end - 1) / GROUP, pages = last / PAGE + 1;
  const auto load = [&](int page) {
    if (page >= pages) return;
    ptx::mbarrier_wait_or_trap(drained(page), page / PAGE_SLOTS % 2 ^ 1);
    ptx::bulk_load(data(page), args.cache + page_offset(__ldg(args.page_tables + tile.page_table + page), head),
                   page_bytes(last + 1 - page * PAGE), filled(page), ptx::evict_normal_policy());
  };
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < PAGE_SLOTS; ++slot) ptx::mbarrier_init(filled(slot), 1), ptx::mbarrier_init(drained(slot), ATTENTION_THREADS);
    ptx::fence_before_bulk();
    for (int page = 0; page < PAGES_AHEAD; ++page) load(page);
  }

  // Queries past the tile's end repeat its last.
  const int first = tile.first + warp_id() * 16, own_pages = first < tile.end ? min(first + 15, tile.end - 1) / GROUP / PAGE + 1 : 0;
  int positions[2], columns[2];
  const u32* sources[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = min(first + half * 8 + lane_id() / 4, tile.end - 1);
    positions[half] = query / GROUP, columns[half] = (head * GROUP + query % GROUP) * HEAD_WIDTH + lane_id() % 4 * 2;
    sources[half] = args.queries + (u64(tile.row_of_start + positions[half]) * QUERY_WIDTH + columns[half]) / 2;
  }
  uint4 queries[HEAD_WIDTH / 16];
#pragma unroll
  for (int d = 0; d < HEAD_WIDTH / 16; ++d) queries[d] = make_uint4(sources[0][d * 8], sources[1][d * 8], sources[0][d * 8 + 4], sources[1][d * 8 + 4]);
#pragma unroll
  for (auto& each : shared.whole) each[threadIdx.x] = make_float4(0, 0, 0, 0);
  __syncthreads();

  Softmax whole[2] = {Softmax::empty(), Softmax::empty()};
  for (int span_start = 0; span_start < pages; span_start += WARPS) {
    Parts span;
#pragma unroll 1
    for (int page = span_start; page < min(pages, span_start + WARPS); ++page) {
      if (threadIdx.x == 0) load(page + PAGES_AHEAD);
      ptx::mbarrier_wait_or_trap(filled(page), page / PAGE_SLOTS % 2);
      __syncwarp();
      const int visible[] = {positions[0] + 1 - page * PAGE, positions[1] + 1 - page * PAGE};
      if (page < own_pages) fold_page(span, queries, data(page), last - page * PAGE, visible, args.score_scale);
      ptx::mbarrier_arrive(drained(page), 1);
    }
    if (span_start >= own_pages) continue;
    const Fold upper(whole[0], span.softmax[0]), lower(whole[1], span.softmax[1]);
#pragma unroll
    for (int d = 0; d < HEAD_WIDTH / 8; ++d) {
      float4& own = shared.whole[d][threadIdx.x];
      const auto& next = span.values[d];
      own = make_float4(upper(own.x, next[0]), upper(own.y, next[1]), lower(own.z, next[2]), lower(own.w, next[3]));
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half)
    if (first + half * 8 + lane_id() / 4 < tile.end)
#pragma unroll
      for (int d = 0; d < HEAD_WIDTH / 8; ++d) {
        const float4 v = shared.whole[d][threadIdx.x];
        *reinterpret_cast<u32*>(args.attended + swizzled_offset(tile.row_of_start + positions[half], columns[half] + d * 8, args.capacity)) =
            attended_pair(half ? v.z : v.x, half ? v.w : v.y, whole[half]);
      }
}
