// Causal attention of many queries, for one VARIANT. The first kernel puts keys and values into their pages.
//
// In the second a block takes one KV head, QUERIES of a sequence's (position, query head) pairs, and SLICE
// dimensions of the values. Each page is read once for all of them, and weighed and folded as decoding would.
#include "common/fetch.cuh"
#include "common/heads.cuh"
#include "common/ordered.cuh"
#include "prefill/tiles.cuh"

using H = Heads<VARIANT>;
constexpr int THREADS = 2 * QUERIES;  // 16 queries to a warp
constexpr int SLICES = ceil_div(H::WIDTH, SLICE);
constexpr int PAGES_AHEAD = PAGE_SLOTS > 3 ? PAGE_SLOTS - 2 : PAGE_SLOTS - 1;  // the difference lets warps drift apart

// Some of a sequence's queries. Query q is head q % GROUP of the group, at position q / GROUP.
struct QueryTile {
  int first, end;    // equal, if the tile only fills the grid up to its size
  int row_of_start;  // the row that position 0 would have
};

struct Arguments {
  const PassRow* rows;
  const QueryTile* tiles;
  const float* rotary;
  const float* gains;
  const float* products;  // the projections
  u32* queries;           // [rows][heads][WIDTH / 2]
  char* cache;            // of the layer
  char* attended;         // swizzled
  float epsilon, clip, scale;
  int row_count, capacity, borrows;
};

struct Shared {
  alignas(128) char pages[PAGE_SLOTS][H::PAGE_BYTES];
  float4 whole[SLICE / 8][THREADS];  // the spans so far, which need no registers
  u64 filled[PAGE_SLOTS], drained[PAGE_SLOTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && PAGES_AHEAD >= 1);

// A warp to each query of each row, and to each key with its value.
//
// A weight of zero would not cancel a value's NaN, which would so reach earlier queries. It moves to the key, where the mask does.
extern "C" __global__ void __launch_bounds__(THREADS) place_heads(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  using Vector = HeadVector<H>;
  const int heads = H::QUERIES + (args.borrows ? 0 : H::KV);
  const int number = blockIdx.x * (THREADS / 32) + warp_id(), row = number / heads, head = number % heads;
  if (row >= args.row_count) return;
  const PassRow plan = args.rows[row];
  if (plan.position == NO_POSITION) return;
  const float* const projections = args.products + u64(row) * H::projected(args.borrows);
  Vector vector;
  vector.fetch_constants(args.rotary, args.gains, plan.position, head);
  if (head < H::QUERIES) {
    u32* const query = args.queries + u64(row * H::QUERIES + head) * Vector::PAIRS + lane_id();
    return vector.convert(projections, head, args.epsilon, args.clip, [&](int i, u32 pair) { query[i * 32] = pair; });
  }
  char* const entry = args.cache + H::page_offset(H::page_in(plan.pages, plan.position / PAGE), head % H::KV) + H::entry_offset(plan.position % PAGE);
  const auto store = [&](int of_head, int i, u32 pair) { *reinterpret_cast<u32*>(entry + Vector::in_entry(of_head) + i * Vector::ENTRY_STRIDE) = pair; };
  u32 keys[Vector::PER_LANE];
  vector.convert(projections, head, args.epsilon, args.clip, [&](int i, u32 pair) { keys[i] = pair; });
  bool has_nan = false;
  vector.convert(projections, head + H::KV, args.epsilon, args.clip, [&](int i, u32 pair) {
    const bool is_sound = is_finite(unpack_bf16(pair).x) && is_finite(unpack_bf16(pair).y);
    store(head + H::KV, i, is_sound ? pair : 0), has_nan |= !is_sound;
  });
#pragma unroll
  for (int i = 0; i < Vector::PER_LANE; ++i)
    if (Vector::has_pair(i)) store(head, i, has_nan ? ~0u : keys[i]);
}

// Some positions' part for this lane's two queries, laid out as a product.
struct Parts {
  float values[SLICE / 8][4] = {};
  Softmax softmax[2] = {Softmax::empty(), Softmax::empty()};
};

// Positions after `last` point at it, so that stale memory is never read: a zero weight would not cancel a NaN.
__device__ inline void fold_page(Parts& span, const uint4 (&queries)[H::WIDTH / 16], u32 page, int slice, int last, const int (&ahead)[2], float scale) {
  u32 entries[PAGE / 16];
#pragma unroll
  for (int j = 0; j < PAGE / 16; ++j) entries[j] = page + H::entry_offset(min(j * 16 + lane_id() / 16 * 8 + lane_id() % 8, last)) + lane_id() / 8 % 2 * 128;

  float scores[PAGE / 8][4] = {};
#pragma unroll
  for (int d = 0; d < H::WIDTH / 16; ++d)
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j) {
      const uint4 keys = ptx::load_matrices(entries[j] + d * 256);
      ptx::mma(scores[2 * j], queries[d], keys.x, keys.y);
      ptx::mma(scores[2 * j + 1], queries[d], keys.z, keys.w);
    }
  u32 upper[PAGE / 8], lower[PAGE / 8];
  const Fold folds[] = {{span.softmax[0], weigh<H>(scores, 0, ahead[0], scale, upper)}, {span.softmax[1], weigh<H>(scores, 1, ahead[1], scale, lower)}};

#pragma unroll
  for (int d = 0; d < SLICE / 16; ++d) {
    float values[2][4] = {};
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j) {
      const uint4 weights = make_uint4(upper[2 * j], lower[2 * j], upper[2 * j + 1], lower[2 * j + 1]);
      const uint4 v = ptx::load_matrices_transposed(entries[j] + H::VALUE_OFFSET + slice * 16 + d * 256);
      ptx::mma(values[0], weights, v.x, v.z);
      ptx::mma(values[1], weights, v.y, v.w);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) span.values[2 * d + i / 4][i % 4] = folds[i / 2 % 2](span.values[2 * d + i / 4][i % 4], values[i / 4][i % 4]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const QueryTile tile = args.tiles[blockIdx.x / (SLICES * H::KV)];
  if (tile.first == tile.end) return;
  const int* const pages = args.rows[tile.row_of_start + tile.first / H::GROUP].pages;
  const int head = blockIdx.x / SLICES % H::KV, slice = min(int(blockIdx.x % SLICES) * SLICE, H::WIDTH - SLICE);  // the last two may overlap
  const int last = (tile.end - 1) / H::GROUP, first_page = H::oldest_seen(tile.first / H::GROUP) / PAGE, end_page = last / PAGE + 1;

  const auto slot = [&](int page) { return u32(page - first_page) % PAGE_SLOTS; };
  const auto lap = [&](int page) { return u32(page - first_page) / PAGE_SLOTS % 2; };
  const auto filled = [&](int page) { return ptx::shared_address(&shared.filled[slot(page)]); };
  const auto drained = [&](int page) { return ptx::shared_address(&shared.drained[slot(page)]); };
  const auto data = [&](int page) { return ptx::shared_address(shared.pages[slot(page)]); };
  const auto load = [&](int page) {
    if (threadIdx.x >= FETCHING_LANES || page >= end_page) return;
    ptx::mbarrier_wait_or_trap(drained(page), lap(page) ^ 1);
    const u32 bytes = H::page_bytes(last + 1 - page * PAGE);
    Fetch(filled(page), bytes).copy<H::PAGE_BYTES>(data(page), args.cache + H::page_offset(H::page_in(pages, page), head), bytes, false);
  };
  if (threadIdx.x == 0) {
    for (int i = 0; i < PAGE_SLOTS; ++i) ptx::mbarrier_init(filled(first_page + i), FETCHING_LANES), ptx::mbarrier_init(drained(first_page + i), THREADS);
    fence_before_fetches();
  }
  __syncthreads();

  // Queries past the tile's end repeat its last.
  const int first = tile.first + warp_id() * 16;
  const int own_first = H::oldest_seen(first / H::GROUP) / PAGE, own_end = first < tile.end ? min(first + 15, tile.end - 1) / H::GROUP / PAGE + 1 : 0;
  const auto query = [&](int half) { return min(first + half * 8 + lane_id() / 4, tile.end - 1); };
  const auto column = [&](int half) { return (head * H::GROUP + query(half) % H::GROUP) * H::WIDTH + lane_id() % 4 * 2; };
  const int positions[] = {query(0) / H::GROUP, query(1) / H::GROUP};
  const auto source = [&](int half) { return args.queries + (u64(tile.row_of_start + positions[half]) * H::QUERIES * H::WIDTH + column(half)) / 2; };
  uint4 queries[H::WIDTH / 16];
#pragma unroll
  for (int d = 0; d < H::WIDTH / 16; ++d) queries[d] = make_uint4(source(0)[d * 8], source(1)[d * 8], source(0)[d * 8 + 4], source(1)[d * 8 + 4]);
  for (int i = 0; i < PAGES_AHEAD; ++i) load(first_page + i);
#pragma unroll
  for (auto& each : shared.whole) each[threadIdx.x] = make_float4(0, 0, 0, 0);

  Softmax whole[2] = {Softmax::empty(), Softmax::empty()};
  for (int start = first_page, end; start < end_page; start = end) {
    end = min(end_page, start / WARPS * WARPS + WARPS);
    Parts span;
#pragma unroll 1
    for (int page = start; page < end; ++page) {
      load(page + PAGES_AHEAD);
      ptx::mbarrier_wait_or_trap(filled(page), lap(page));
      __syncwarp();
      const int ahead[] = {positions[0] - page * PAGE, positions[1] - page * PAGE};
      if (page >= own_first && page < own_end) fold_page(span, queries, data(page), slice, last - page * PAGE, ahead, args.scale);
      ptx::mbarrier_arrive(drained(page), 1);
    }
    if (end <= own_first || start >= own_end) continue;
    const Fold upper(whole[0], span.softmax[0]), lower(whole[1], span.softmax[1]);
#pragma unroll
    for (int d = 0; d < SLICE / 8; ++d) {
      float4& own = shared.whole[d][threadIdx.x];
      const auto& next = span.values[d];
      own = make_float4(upper(own.x, next[0]), upper(own.y, next[1]), lower(own.z, next[2]), lower(own.w, next[3]));
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half)
    if (first + half * 8 + lane_id() / 4 < tile.end)
#pragma unroll
      for (int d = 0; d < SLICE / 8; ++d) {
        const float4 v = shared.whole[d][threadIdx.x];
        *reinterpret_cast<u32*>(args.attended + swizzled_offset(tile.row_of_start + positions[half], column(half) + slice + d * 8, args.capacity)) =
            attended_pair(half ? v.z : v.x, half ? v.w : v.y, whole[half]);
      }
}
