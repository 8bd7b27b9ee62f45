// Attention of a pass's decoding rows, for one VARIANT. Their keys and values are in the pages already.
//
// A block is one warp, and takes one span of one row for a TEAM of query heads. It has no ring and no partner to
// wait for: a multiprocessor holds several such blocks, and while one computes, the copies of the others are under way.
#include "common/fetch.cuh"
#include "common/pages.cuh"
#include "prefill/tiles.cuh"

using H = Heads<VARIANT>;
constexpr int TEAMS = H::QUERIES / TEAM, RECORDS = TEAM * H::PART_WIDTH;

struct RowSpan {
  int row, span;
};

struct Arguments {
  const PassRow* rows;
  RowSpan* spans;      // those of a row are neighbours
  int* span_count;
  const u32* queries;  // [rows][heads][WIDTH / 2]
  const char* cache;   // of the layer
  float* span_parts;   // [spans][TEAMS][RECORDS]
  u32* span_tickets;   // [rows][TEAMS], zero between launches
  char* attended;      // swizzled
  const int* decoders; // how many of the first rows decode
  float scale;
  int capacity;
};

struct Shared {
  alignas(128) char pages[PAGE_SLOTS][H::PAGE_BYTES];
  u64 filled[PAGE_SLOTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One block of WARPS warps, once a step.
extern "C" __global__ void __launch_bounds__(32 * WARPS) list_spans(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  int* const of_warps = reinterpret_cast<int*>(ptx::dynamic_shared());
  const int rows = *args.decoders;
  int listed = 0;
  for (int first_row = 0; first_row < rows; first_row += 32 * WARPS) {
    const int row = first_row + threadIdx.x, position = row < rows ? args.rows[row].position : NO_POSITION;
    const int count = position == NO_POSITION ? 0 : H::spans_of(position), through_mine = lanes_running_sum(count);
    if (lane_id() == 31) of_warps[warp_id()] = through_mine;
    __syncthreads();
    const int of_warp = lane_id() < WARPS ? of_warps[lane_id()] : 0;
    const int start = listed + lanes_sum(lane_id() < warp_id() ? of_warp : 0) + through_mine - count;
    for (int i = 0; i < count; ++i) args.spans[start + i] = {row, H::first_span(position) + i};
    listed += lanes_sum(of_warp);
    __syncthreads();
  }
  if (threadIdx.x == 0) *args.span_count = listed;
}

// Leaves the span's records. `turn` counts the pages that the block has taken.
__device__ inline void attend_span(const Arguments& args, RowSpan item, const PassRow& row, int team, float* records, u32& turn) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const int quad = lane_id() / 4, member = lane_id() % 4;
  const int first_page = max(item.span * WARPS, H::oldest_seen(row.position) / PAGE);
  const int pages = min((item.span + 1) * WARPS, row.position / PAGE + 1) - first_page;
  const int own_page = H::page_in(row.pages, first_page + min(lane_id(), pages - 1));

  const auto data = [&](int i) { return ptx::shared_address(shared.pages[(turn + i) % PAGE_SLOTS]); };
  const auto filled = [&](int i) { return ptx::shared_address(&shared.filled[(turn + i) % PAGE_SLOTS]); };
  const auto ahead = [&](int i) { return row.position - (first_page + i) * PAGE; };
  const auto load = [&](int i) {
    const char* const source = args.cache + H::page_offset(__shfl_sync(ALL_LANES, own_page, i), team * TEAM / H::GROUP);
    if (i >= pages || lane_id() >= FETCHING_LANES) return;
    const u32 bytes = H::page_bytes(ahead(i) + 1);
    Fetch(filled(i), bytes).copy<H::PAGE_BYTES>(data(i), source, bytes, true);
  };
  for (int i = 0; i < PAGE_SLOTS; ++i) load(i);

  u32 query[H::WIDTH / 8];
#pragma unroll
  for (int i = 0; i < H::WIDTH / 8; ++i) query[i] = __ldcg(args.queries + (u64(item.row) * H::QUERIES + team * TEAM + min(quad, TEAM - 1)) * (H::WIDTH / 2) + 4 * i + member);

  float values[2][H::WIDTH / 8] = {};
  Softmax softmax[2] = {Softmax::empty(), Softmax::empty()};
#pragma unroll 1
  for (int page = 0; page < pages; ++page) {
    Entries entries;
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j) entries[j] = data(page) + H::entry_offset(min(j * 16 + lane_id() / 16 * 8 + lane_id() % 8, ahead(page))) + lane_id() / 8 % 2 * 128;
    ptx::mbarrier_wait_or_trap(filled(page), (turn + page) / PAGE_SLOTS % 2);
    __syncwarp();
    u32 weights[PAGE / 8];
    const Softmax of_quad = weigh_page<H>(entries, [&](int i) { return query[i]; }, ahead(page), args.scale, weights);
    const auto of_head = [&](int head) { return Softmax{__shfl_sync(ALL_LANES, of_quad.top, 4 * head), __shfl_sync(ALL_LANES, of_quad.total, 4 * head)}; };
    const Fold folds[] = {{softmax[0], of_head(2 * member)}, {softmax[1], of_head(2 * member + 1)}};
    mix_page<H>(entries, weights, [&](int i, int d, float value) { values[i][d] = folds[i](values[i][d], value); });
    __syncwarp();
    load(page + PAGE_SLOTS);
  }
  turn += pages;

#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (2 * member + i < TEAM) {
      float* const record = records + (2 * member + i) * H::PART_WIDTH;
#pragma unroll
      for (int d = 0; d < H::WIDTH / 8; ++d) record[d * 8 + quad] = values[i][d];
      if (quad == 0) *reinterpret_cast<Softmax*>(record + H::WIDTH) = softmax[i];
    }
}

extern "C" __global__ void __launch_bounds__(32) attend_spans(const __grid_constant__ Arguments args) {
  if (lane_id() == 0)
    for (u64& filled : reinterpret_cast<Shared*>(ptx::dynamic_shared())->filled) ptx::mbarrier_init(ptx::shared_address(&filled), FETCHING_LANES);
  ptx::follow_previous();
  fence_before_fetches();
  __syncwarp();
  u32 turn = 0;
  for (int number = blockIdx.x, items = __ldcg(args.span_count) * TEAMS; number < items; number += gridDim.x) {
    const RowSpan item = args.spans[number / TEAMS];
    const PassRow row = args.rows[item.row];
    const int team = number % TEAMS, spans = H::spans_of(row.position);
    float* const records = args.span_parts + u64(number) * RECORDS;
    attend_span(args, item, row, team, records, turn);
    __syncwarp();

    // Whichever of a row's spans finishes last folds them all.
    u32* const ticket = args.span_tickets + item.row * TEAMS + team;
    if (spans > 1 && !__ballot_sync(ALL_LANES, lane_id() == 0 && ptx::add_acquire_release(ticket, 1) == spans - 1)) continue;
    if (spans > 1 && lane_id() == 0) *ticket = 0;
    __syncwarp();
    const float* const first = records - u64(item.span - H::first_span(row.position)) * (TEAMS * RECORDS);
    for (int i = lane_id(); i < TEAM * H::WIDTH / 4; i += 32) {
      const int head = i / (H::WIDTH / 4), dimension = i % (H::WIDTH / 4) * 4;
      *reinterpret_cast<uint2*>(args.attended + swizzled_offset(item.row, (team * TEAM + head) * H::WIDTH + dimension, args.capacity)) =
          fold_parts<H>(first + head * H::PART_WIDTH, TEAMS * RECORDS, spans, dimension).attended();
    }
  }
}
