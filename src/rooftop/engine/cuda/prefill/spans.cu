// Attention of a pass's decoding rows, for one VARIANT. Their keys and values are in the pages already.
// The kernel before writes only those and the queries, so the list and the older pages need not wait for it.
//
// A block is one warp, and takes one span of one row for a TEAM of query heads. It has no ring and no partner to
// wait for: a multiprocessor holds several such blocks, and while one computes, the copies of the others are under way.
#include "common/fetch.cuh"
#include "common/pages.cuh"
#include "prefill/tiles.cuh"

using H = Heads<VARIANT>;
constexpr int TEAMS = H::QUERIES / TEAM, RECORDS = TEAM * H::PART_WIDTH;

struct RowSpan {
  const int* pages;
  int row, position, span;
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
  int slots;           // for pages in a block: 2 or 4
};

struct Shared {
  alignas(16) Queries<H, TEAM> queries;
  u64 filled[MOST_SLOTS];
  alignas(128) char pages[MOST_SLOTS][H::PAGE_BYTES];  // only `slots` of them exist
};
static_assert(sizeof(Shared) <= SCRATCH_BYTES + MOST_SLOTS * H::PAGE_BYTES);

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
    for (int i = 0; i < count; ++i) args.spans[start + i] = {args.rows[row].pages, row, position, H::first_span(position) + i};
    listed += lanes_sum(of_warp);
    __syncthreads();
  }
  if (threadIdx.x == 0) *args.span_count = listed;
}

// Leaves the span's records. `turn` counts the pages that the block has taken.
__device__ inline void attend_span(const Arguments& args, const RowSpan& item, int team, float* records, u32& turn) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const int quad = lane_id() / 4, member = lane_id() % 4;
  const int first_page = max(item.span * WARPS, H::oldest_seen(item.position) / PAGE);
  const int pages = min((item.span + 1) * WARPS, item.position / PAGE + 1) - first_page;
  const int own_page = H::page_in(item.pages, first_page + min(lane_id(), pages - 1));

  const auto data = [&](int i) { return ptx::shared_address(shared.pages[(turn + i) & (args.slots - 1)]); };
  const auto filled = [&](int i) { return ptx::shared_address(&shared.filled[(turn + i) & (args.slots - 1)]); };
  const auto ahead = [&](int i) { return item.position - (first_page + i) * PAGE; };
  const auto load = [&](int i) {
    const char* const source = args.cache + H::page_offset(__shfl_sync(ALL_LANES, own_page, i), team * TEAM / H::GROUP);
    if (i >= pages || !is_fetching_lane()) return;
    const u32 bytes = H::page_bytes(ahead(i) + 1);
    Fetch(filled(i), bytes).copy<H::PAGE_BYTES>(data(i), source, bytes, true);
  };
  int asked = 0;
  while (asked < args.slots && ahead(asked) >= PAGE) load(asked++);
  ptx::follow_previous();
  while (asked < args.slots) load(asked++);

  const u32* const queries = args.queries + (u64(item.row) * H::QUERIES + team * TEAM) * (H::WIDTH / 2);
  for (int i = 4 * lane_id(); i < TEAM * H::WIDTH / 2; i += 4 * 32) ptx::copy_async(ptx::shared_address(&shared.queries[i / (H::WIDTH / 2)][i % (H::WIDTH / 2)]), queries + i);
  ptx::wait_copies();

  float values[H::WIDTH / 16][4] = {};
  Softmax softmax;
#pragma unroll 1
  for (int first = -(first_page % H::STRETCH_PAGES); first < pages; first += H::STRETCH_PAGES) {
    const auto is_seen = [&](int i) { return u32(first + i) < u32(pages); };
    Entries entries[H::STRETCH_PAGES];
    float scores[H::STRETCH / 2] = {};
#pragma unroll
    for (int i = 0; i < H::STRETCH_PAGES; ++i) {
      if (!is_seen(i)) continue;
#pragma unroll
      for (int j = 0; j < PAGE / 16; ++j) entries[i][j] = data(first + i) + H::entry_offset(min(entry_position(j), ahead(first + i))) + entry_half();
      ptx::mbarrier_wait_or_trap(filled(first + i), bool((turn + first + i) & args.slots));
      __syncwarp();
      score_page<H>(entries[i], shared.queries, scores + i * PAGE / 2);
    }
    mask<H, 0>(scores, ahead(first));
    const float2 shares = of_own_heads(weigh_stretch<0>(scores, args.scale, softmax));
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
      __syncwarp();
      load(first + i + args.slots);
    }
  }
  turn += pages;

  softmax = softmax.of_quad();
  if (member == 0 && quad < TEAM) *reinterpret_cast<Softmax*>(records + quad * H::PART_WIDTH + H::WIDTH) = softmax;
#pragma unroll
  for (int i = 0; i < H::WIDTH / 4; ++i)
    if (const int head = 2 * member + i % 2; head < TEAM) records[head * H::PART_WIDTH + i / 2 * 8 + quad] = values[i / 4][i % 4];
}

extern "C" __global__ void __launch_bounds__(32, 1) attend_spans(const __grid_constant__ Arguments args) {
  if (lane_id() == 0)
    for (u64& filled : reinterpret_cast<Shared*>(ptx::dynamic_shared())->filled) ptx::mbarrier_init(ptx::shared_address(&filled), FETCHING_LANES);
  __syncwarp();
  u32 turn = 0;
  for (int number = blockIdx.x, items = __ldcg(args.span_count) * TEAMS; number < items; number += gridDim.x) {
    const RowSpan item = args.spans[number / TEAMS];
    const int team = number % TEAMS, spans = H::spans_of(item.position);
    float* const records = args.span_parts + u64(number) * RECORDS;
    attend_span(args, item, team, records, turn);
    __syncwarp();

    // Whichever of a row's spans finishes last folds them all.
    u32* const ticket = args.span_tickets + item.row * TEAMS + team;
    if (spans > 1 && !__ballot_sync(ALL_LANES, lane_id() == 0 && ptx::add_acquire_release(ticket, 1) == spans - 1)) continue;
    if (spans > 1 && lane_id() == 0) *ticket = 0;
    __syncwarp();
    const float* const first = records - u64(item.span - H::first_span(item.position)) * (TEAMS * RECORDS);
    for (int i = lane_id(); i < TEAM * H::WIDTH / 4; i += 32) {
      const int head = i / (H::WIDTH / 4), dimension = i % (H::WIDTH / 4) * 4;
      *reinterpret_cast<uint2*>(args.attended + swizzled_offset(item.row, (team * TEAM + head) * H::WIDTH + dimension, args.capacity)) =
          fold_spans<H, TEAMS * RECORDS>(first + head * H::PART_WIDTH, spans, dimension);
    }
  }
  ptx::follow_previous();  // a block without work must not let the next kernel start either
}
