// Attention of a pass's decoding rows, for one VARIANT. Their keys and values are in the pages already.
// The kernel before writes only those and the queries, so the list and the older pages need not wait for it.
//
// A block is one warp, and takes one span of one row for a TEAM of query heads. It has no partner to wait for:
// a multiprocessor holds several such blocks, and while one computes, the copies of the others are under way.
// A second kernel folds the spans, since among those copies each trip to the L2 would take microseconds.
#include "common/fetch.cuh"
#include "common/pages.cuh"
#include "prefill/tiles.cuh"

using H = Heads<VARIANT>;
constexpr int TEAMS = H::QUERIES / TEAM, RECORDS = TEAM * H::PART_WIDTH;

struct RowSpan {
  int row, position, span;
  int pages[8];  // from the first that the row sees
};

struct Arguments {
  const PassRow* rows;
  RowSpan* spans;      // those of a row are neighbours
  int* span_count;
  int* first_spans;    // of each row, in that list
  const u32* queries;  // [rows][heads][WIDTH / 2]
  const char* cache;   // of the layer
  const float* sinks;  // of each head, if the model has them
  float* span_parts;   // [spans][TEAMS][RECORDS]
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
static_assert(WARPS == 8 && sizeof(Shared) <= SCRATCH_BYTES + MOST_SLOTS * H::PAGE_BYTES);

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::dynamic_shared()); }
__device__ inline int first_page(int position, int span) { return max(span * WARPS, H::oldest_seen(position) / PAGE); }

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
    if (row < rows) args.first_spans[row] = start;
    for (int i = 0; i < count; ++i) {
      RowSpan span = {row, position, H::first_span(position) + i};
#pragma unroll
      for (int page = 0; page < WARPS; ++page) span.pages[page] = H::page_in(args.rows[row].pages, min(first_page(position, span.span) + page, position / PAGE));
      args.spans[start + i] = span;
    }
    listed += lanes_sum(of_warp);
    __syncthreads();
  }
  if (threadIdx.x == 0) *args.span_count = listed;
}

// One span of one row, for one team. Past the end of the list it has no pages.
struct Item {
  int number, row = 0, position = NO_POSITION, span = 0;
  int own_page = 0;  // lane i has page i

  __device__ Item(const Arguments& args, int number, int count) : number(number) {
    if (const RowSpan* listed = args.spans + number / TEAMS; number < count) row = listed->row, position = listed->position, span = listed->span, own_page = listed->pages[lane_id() % WARPS];
  }

  __device__ int team() const { return number % TEAMS; }
  __device__ int ahead(int page) const { return position - (first_page(position, span) + page) * PAGE; }  // of that page's start
  __device__ int pages() const { return min((span + 1) * WARPS, ceil_div(position + 1, PAGE)) - first_page(position, span); }

  __device__ void ask_for_queries(const Arguments& args) const {
    if (position == NO_POSITION) return;
    constexpr int PAIRS = H::WIDTH / 2;
    const u32* const queries = args.queries + (u64(row) * H::QUERIES + team() * TEAM) * PAIRS;
    for (int i = 4 * lane_id(); i < TEAM * PAIRS; i += 4 * 32) ptx::copy_async(ptx::shared_address(&shared().queries[i / PAIRS][i % PAIRS]), queries + i);
    ptx::end_copy_group();
  }
};

// A block's pages pass through its slots in order. They are counted from the first of the item in hand, on into the next one's.
struct Ring {
  u32 start = 0;
  int asked = 0;

  __device__ u32 slot(const Arguments& args, int page) const { return (start + page) & (args.slots - 1); }
  __device__ u32 data(const Arguments& args, int page) const { return ptx::shared_address(shared().pages[slot(args, page)]); }
  __device__ u32 filled(const Arguments& args, int page) const { return ptx::shared_address(&shared().filled[slot(args, page)]); }
  __device__ void await(const Arguments& args, int page) const { ptx::mbarrier_wait_or_trap(filled(args, page), bool((start + page) & args.slots)), __syncwarp(); }

  __device__ void ask_before(int end, const Arguments& args, const Item& item, const Item& next) {
#pragma unroll 1
    for (; asked < min(end, item.pages() + next.pages()); ++asked) {
      const Item owner = asked < item.pages() ? item : next;
      const int page = asked < item.pages() ? asked : asked - item.pages();
      const char* const source = args.cache + H::page_offset(__shfl_sync(ALL_LANES, owner.own_page, page), owner.team() * TEAM / H::GROUP);
      const u32 bytes = H::page_bytes(owner.ahead(page) + 1);
      if (is_fetching_lane()) Fetch(filled(args, asked), bytes).copy<H::PAGE_BYTES>(data(args, asked), source, bytes, true);
    }
  }
};

// The arithmetic is that of a fold, for the same bits.
__device__ inline void store_whole(const Arguments& args, const Item& item, const float (&values)[H::WIDTH / 16][4], Softmax span) {
  const float2 tops = of_own_heads(span.top), totals = of_own_heads(span.total);
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const int head = lane_id() % 4 * 2 + second;
    if (head >= TEAM) return;
    Softmax whole = before_spans<H>(args.sinks, item.team() * TEAM + head);
    const Fold mix(whole, {second ? tops.y : tops.x, second ? totals.y : totals.x});
#pragma unroll
    for (int d = 0; d < H::WIDTH / 16; ++d) {
      const u32 column = (item.team() * TEAM + head) * H::WIDTH + 16 * d + lane_id() / 4;
      const u32 pair = attended_pair(mix(0, values[d][second]), mix(0, values[d][2 + second]), whole.total);
      *reinterpret_cast<u16*>(args.attended + swizzled_offset(item.row, column, args.capacity)) = pair;
      *reinterpret_cast<u16*>(args.attended + swizzled_offset(item.row, column + 8, args.capacity)) = pair >> 16;
    }
  }
}

// Leaves the span's records, or the row's result if there is nothing to fold.
__device__ inline void attend_span(const Arguments& args, const Item& item, const Item& next, Ring& ring) {
  const int pages = item.pages();
  ring.ask_before(args.slots, args, item, next);
  ptx::wait_copy_groups<0>();

  SpanOfWarp<H> span;
#pragma unroll 1
  for (int first = -(first_page(item.position, item.span) % H::STRETCH_PAGES); first < pages; first += H::STRETCH_PAGES) {
    const auto is_seen = [&](int i) { return u32(first + i) < u32(pages); };
    const auto find = [&](int i, Entries& entries) {
#pragma unroll
      for (int j = 0; j < PAGE / 16; ++j) entries[j] = ring.data(args, first + i) + H::entry_offset(min(entry_position(j), item.ahead(first + i))) + entry_half();
      ring.await(args, first + i);
    };
    const auto leave = [&](int i) { __syncwarp(), ring.ask_before(first + i + 1 + args.slots, args, item, next); };
    span.take_stretch(shared().queries, item.ahead(first), 0, args.scale, is_seen, find, leave);
  }
  ring.start += pages, ring.asked -= pages;
  next.ask_for_queries(args);

  if (FEWEST_FOLDED > 1 && H::spans_of(item.position) == 1) return store_whole(args, item, span.values, span.softmax.of_quad());
  span.store([&](int head) { return head < TEAM ? args.span_parts + u64(item.number) * RECORDS + head * H::PART_WIDTH : nullptr; });
}

extern "C" __global__ void __launch_bounds__(32, 1) attend_spans(const __grid_constant__ Arguments args) {
  if (lane_id() == 0)
    for (u64& filled : shared().filled) ptx::mbarrier_init(ptx::shared_address(&filled), FETCHING_LANES);
  __syncwarp();
  const int count = __ldcg(args.span_count) * TEAMS;
  Item item(args, blockIdx.x, count), next(args, blockIdx.x + gridDim.x, count);
  Ring ring;
  ring.ask_before(min(args.slots / 2, min(item.pages(), item.ahead(0) / PAGE)), args, item, next);  // more would hold up the loads of the kernel before
  ptx::follow_previous();
  item.ask_for_queries(args);
  while (item.number < count) {
    const Item later(args, next.number + gridDim.x, count);
    attend_span(args, item, next, ring);
    item = next, next = later;
  }
}

// A thread takes four dimensions of a head. A pass in which no row can have FEWEST_FOLDED spans leaves this out.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) fold_rows(const __grid_constant__ Arguments args) {
  constexpr int OF_A_ROW = H::QUERIES * H::WIDTH / 4, IN_FLIGHT = 8;
  const u32 number = blockIdx.x * 32 * WARPS + threadIdx.x, row = number / OF_A_ROW, column = number % OF_A_ROW * 4;
  ptx::invite_next();  // this is too short to hide a launch
  const int position = row < *args.decoders ? args.rows[row].position : NO_POSITION;
  const int spans = position == NO_POSITION ? 0 : H::spans_of(position), first = spans >= FEWEST_FOLDED ? args.first_spans[row] : 0;
  ptx::await_previous();
  if (spans < FEWEST_FOLDED) return;
  const float* const record = args.span_parts + u64(first) * (TEAMS * RECORDS) + column / H::WIDTH * H::PART_WIDTH;
  *reinterpret_cast<uint2*>(args.attended + swizzled_offset(row, column, args.capacity)) = fold_spans<H, TEAMS * RECORDS, IN_FLIGHT>(record, spans, column % H::WIDTH, before_spans<H>(args.sinks, column / H::WIDTH));
}
