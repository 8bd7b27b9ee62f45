// Causal attention of many queries, for one VARIANT. The first kernel puts keys and values into their pages.
//
// In the second a block takes one KV head, QUERIES of a sequence's (position, query head) pairs, and SLICE dimensions
// of the values. A warp has 16 of the queries, and each stretch is read once for all. While one stretch is weighed,
// Hopper's tensor cores mix the values of the one before.
#include "common/fetch.cuh"
#include "common/softmax.cuh"
#include "prefill/tiles.cuh"

using H = Heads<VARIANT>;
constexpr int CONSUMERS = 2 * QUERIES, THREADS = CONSUMERS + (PORTABLE ? 0 : 128);  // other cards lack the registers for a loader
constexpr int SLICES = ceil_div(H::WIDTH, SLICE);
constexpr int EIGHT_POSITIONS = 2 * H::VALUE_OFFSET;  // bytes
constexpr bool IS_WIDE = H::WIDTH > SLICE;            // then the queries take the registers of the folded spans

// Some of a sequence's queries. Query q is head q % GROUP of the group, at position q / GROUP.
struct QueryTile {
  int first, end;    // equal, if the tile only fills the grid up to its size
  int row_of_start;  // the row that position 0 would have
};

struct Arguments {
  const PassRow* rows;
  const QueryTile* tiles;
  const float* rotary;
  const float* gains;     // or sinks
  const float* products;  // the projections, or their terms
  const float* scales;    // for terms: of each row's norm
  const float* bias;      // for terms, or null
  u32* queries;           // [rows][heads][WIDTH / 2]
  char* cache;            // of the layer
  char* attended;         // swizzled
  float epsilon, clip, scale;
  int row_count, capacity, borrows, term_count;
};

struct Shared {
  alignas(128) char stretches[STAGES][H::STRETCH_PAGES][H::PAGE_BYTES];
  float4 folded[IS_WIDE ? SLICE / 8 * CONSUMERS : 1];
  u64 filled[STAGES], drained[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGES >= 2);

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::dynamic_shared()); }

// A warp takes a key with its value, or two queries, of which the second may repeat the first.
template <bool ADDS_TERMS>
__device__ inline void place(const Arguments& args) {
  using Vector = HeadVector<H>;
  constexpr int QUERY_WARPS = ceil_div(H::QUERIES, 2);
  const u32 warps = QUERY_WARPS + (args.borrows ? 0 : H::KV), number = blockIdx.x * WARPS + warp_id();
  const int row = number / warps, part = number % warps;
  const bool is_query = part < QUERY_WARPS;
  const int head = is_query ? 2 * part : H::QUERIES + part - QUERY_WARPS, other = is_query ? min(head + 1, H::QUERIES - 1) : head + H::KV;
  const PassRow plan = row < args.row_count ? args.rows[row] : PassRow{nullptr, 0, NO_POSITION};
  Vector vectors[2];
  int page = 0;
  if (plan.position != NO_POSITION) {  // a product writes none of these, and invites only after its own wait
    page = H::page_in(plan.pages, plan.position / PAGE);
    vectors[0].fetch_constants(args.rotary, args.gains, plan.position, head);
    if (is_query) vectors[1].fetch_constants(args.rotary, args.gains, plan.position, other);
  }
  ptx::follow_previous();
  if (plan.position == NO_POSITION) return;

  const float* const projections = args.products + u64(row) * H::projected(args.borrows);
  if constexpr (ADDS_TERMS) {
    const auto finished = [&](int pair) {
      const float2 sums = sum_of_terms<WARPS>(reinterpret_cast<const float2*>(projections) + pair, args.term_count, args.row_count * H::projected(args.borrows) / 2);
      return scaled(sums, args.scales[row], args.bias ? __ldg(reinterpret_cast<const float2*>(args.bias) + pair) : float2{});
    };
    vectors[0].fetch_by(finished, head), vectors[1].fetch_by(finished, other);
  } else {
    vectors[0].fetch(projections, head), vectors[1].fetch(projections, other);
  }
  Vector::Pairs first, second;
  vectors[0].convert<false>(projections, head, args.epsilon, args.clip, first);
  if (is_query) vectors[1].convert<false>(projections, other, args.epsilon, args.clip, second);
  else vectors[1].convert<true>(projections, other, args.epsilon, args.clip, second);
  if (!is_query) return Vector::store_entry(args.cache + H::page_offset(page, part - QUERY_WARPS), plan.position, first, second);
  u32* const queries = args.queries + u64(row) * H::QUERIES * Vector::PAIRS + lane_id();
#pragma unroll
  for (int i = 0; i < Vector::PER_LANE; ++i)
    if (Vector::has_pair(i)) queries[head * Vector::PAIRS + i * 32] = first[i], queries[other * Vector::PAIRS + i * 32] = second[i];
}

// Norming whole projections needs more registers than the assembler grants unless it is told of one block.
extern "C" __global__ void __launch_bounds__(32 * WARPS, H::NORMS_PROJECTIONS) place_heads(const __grid_constant__ Arguments args) { place<false>(args); }

// First adds the terms of the blocks that shared the product's sum. A norm of whole projections cannot follow that,
// and the terms of the widest heads would not fit the registers.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) add_and_place_heads(const __grid_constant__ Arguments args) {
  if constexpr (H::WIDTH <= WIDEST_HEAD) place<true>(args);
}

// After all attention, of decoding rows too. A thread takes four dimensions of a head.
extern "C" __global__ void __launch_bounds__(32 * WARPS) gate_heads(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  constexpr int OF_A_ROW = H::QUERIES * H::WIDTH / 4;
  const int number = blockIdx.x * 32 * WARPS + threadIdx.x, row = number / OF_A_ROW, column = number % OF_A_ROW * 4;
  if (row >= args.row_count || args.rows[row].position == NO_POSITION) return;
  uint2& attended = *reinterpret_cast<uint2*>(args.attended + swizzled_offset(row, column, args.capacity));
  attended = gated_quad(attended, args.products + u64(row) * H::projected(false) + H::gate_of(column));
}

// A block's work.
struct Tile : QueryTile {
  int head, slice, oldest, last;  // the last two are positions

  __device__ explicit Tile(const Arguments& args) : QueryTile(args.tiles[blockIdx.x / (SLICES * H::KV)]) {
    head = blockIdx.x / SLICES % H::KV, slice = min(int(blockIdx.x % SLICES) * SLICE, H::WIDTH - SLICE);  // the last two may overlap
    oldest = H::oldest_seen(first / H::GROUP), last = (end - 1) / H::GROUP;
  }
};

// One of a tile's stretches, and where it lies in shared memory.
struct Stretch {
  int start, index = 0;
  u32 lap = 0;

  __device__ explicit Stretch(const Tile& tile) : start(tile.oldest / H::STRETCH * H::STRETCH) {}
  __device__ u32 data() const { return ptx::shared_address(shared().stretches[index]); }
  __device__ u32 filled() const { return ptx::shared_address(&shared().filled[index]); }
  __device__ u32 drained() const { return ptx::shared_address(&shared().drained[index]); }
  __device__ bool starts_span() const { return start % SPAN == 0; }
  __device__ void await() const { ptx::mbarrier_wait_or_trap(filled(), lap), __syncwarp(); }
  __device__ void release() const { ptx::mbarrier_arrive(drained(), 1); }

  __device__ void advance() {
    start += H::STRETCH;
    if (++index == STAGES) index = 0, lap ^= 1;
  }
};

// By one warp. What no query sees becomes zero, since a zero weight would not cancel a stale NaN.
__device__ inline void load(const Arguments& args, const Tile& tile, Stretch& next) {
  if (next.start > tile.last) return;
  const int* const table = args.rows[tile.row_of_start + tile.last].pages;
  const char* pages[H::STRETCH_PAGES];
#pragma unroll
  for (int i = 0; i < H::STRETCH_PAGES; ++i)
    pages[i] = args.cache + H::page_offset(H::page_in(table, min(max(next.start + i * PAGE, tile.oldest), tile.last) / PAGE), tile.head);
  ptx::mbarrier_wait_or_trap(next.drained(), next.lap ^ 1);
  if (PORTABLE || next.start < tile.oldest || next.start + H::STRETCH > tile.last + 1) {
#pragma unroll
    for (int i = 0; i < H::STRETCH_PAGES; ++i)
#pragma unroll 4
      for (int at = lane_id() * 16; at < H::PAGE_BYTES; at += 32 * 16) {
        const int position = next.start + i * PAGE + at / EIGHT_POSITIONS * 8 + lane_id() % 8;
        ptx::copy_async_or_zero<16>(next.data() + i * H::PAGE_BYTES + at, pages[i] + at, position >= tile.oldest && position <= tile.last);
      }
    if constexpr (PORTABLE) {
      ptx::mbarrier_arrive_after_copies(next.filled());
    } else {
      ptx::wait_copies(), ptx::fence_shared_for_async(), __syncwarp();
      if (lane_id() == 0) ptx::mbarrier_arrive(next.filled(), 1);
    }
  } else if (is_fetching_lane()) {
    const Fetch fetch(next.filled(), H::STRETCH_PAGES * H::PAGE_BYTES);
#pragma unroll
    for (int i = 0; i < H::STRETCH_PAGES; ++i) fetch.copy<H::PAGE_BYTES>(next.data() + i * H::PAGE_BYTES, pages[i], H::PAGE_BYTES, false);
  }
  __syncwarp();
  next.advance();
}

// sums (+)= a b, where b is COLUMNS of a stretch's keys or values. On Hopper it has only begun.
template <bool IS_KEYS, int COLUMNS, int STEPS>
__device__ inline void multiply(float* sums, const uint4 (&a)[STEPS], u32 b, bool adds) {
  constexpr int STEP_IN_K = IS_KEYS ? 128 : EIGHT_POSITIONS, STEP_IN_N = IS_KEYS ? EIGHT_POSITIONS : 128;
  if constexpr (PORTABLE) {
    const u32 own = b + lane_id() / 16 * STEP_IN_N + lane_id() / 8 % 2 * STEP_IN_K + lane_id() % 8 * 16;
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) sums[i] = adds ? sums[i] : 0;
#pragma unroll
    for (int k = 0; k < STEPS; ++k)
#pragma unroll
      for (int n = 0; n < COLUMNS / 16; ++n) {
        const u32 at = own + 2 * (k * STEP_IN_K + n * STEP_IN_N);
        const uint4 m = IS_KEYS ? ptx::load_matrices(at) : ptx::load_matrices_transposed(at);
        ptx::mma(part_of<4>(sums, 8 * n), a[k], m.x, m.y), ptx::mma(part_of<4>(sums, 8 * n + 4), a[k], m.z, m.w);
      }
  } else {
    constexpr int NOW = COLUMNS >= 128 ? 128 : COLUMNS >= 64 ? 64 : COLUMNS >= 32 ? 32 : 16;
    const u64 operand = ptx::describe_matrices(uniform(b), STEP_IN_K, STEP_IN_N);
    ptx::pin(part_of<NOW / 2>(sums, 0)), ptx::begin_products();
#pragma unroll
    for (int k = 0; k < STEPS; ++k) ptx::warpgroup_mma<IS_KEYS>(part_of<NOW / 2>(sums, 0), a[k], operand + k * STEP_IN_K / 8, k > 0 || adds);
    if constexpr (NOW < COLUMNS) multiply<IS_KEYS, COLUMNS - NOW>(sums + NOW / 2, a, b + NOW / 8 * STEP_IN_N, adds);
    else ptx::end_products();
  }
}

template <int STILL_RUNNING, int COUNT>
__device__ inline void await_product(float (&sums)[COUNT]) {
  if constexpr (!PORTABLE) ptx::wait_products<STILL_RUNNING>(), ptx::pin(sums);
}

// The spans so far, for a lane's two queries.
struct Folded {
  float4 in_registers[IS_WIDE ? 1 : SLICE / 8];
  Softmax softmax[2];

  __device__ float4& operator[](int d) { return IS_WIDE ? shared().folded[d * CONSUMERS + threadIdx.x] : in_registers[d]; }

  __device__ Folded() {
#pragma unroll
    for (int d = 0; d < SLICE / 8; ++d) (*this)[d] = {};
  }

  __device__ void add(const float (&values)[SLICE / 2], const Softmax (&span)[2]) {
    const Fold upper(softmax[0], span[0]), lower(softmax[1], span[1]);
#pragma unroll
    for (int d = 0; d < SLICE / 8; ++d) {
      float4& own = (*this)[d];
      own = make_float4(upper(own.x, values[4 * d]), upper(own.y, values[4 * d + 1]), lower(own.z, values[4 * d + 2]), lower(own.w, values[4 * d + 3]));
    }
  }
};

__device__ inline void consume(const Arguments& args, const Tile& tile) {
  // Queries past the tile's end repeat its last.
  const auto query = [&](int half) { return min(tile.first + warp_id() * 16 + half * 8 + lane_id() / 4, tile.end - 1); };
  const auto row = [&](int half) { return tile.row_of_start + query(half) / H::GROUP; };
  const auto column = [&](int half) { return (tile.head * H::GROUP + query(half) % H::GROUP) * H::WIDTH + lane_id() % 4 * 2; };
  const auto source = [&](int half) { return args.queries + (u64(row(half)) * H::QUERIES * H::WIDTH + column(half)) / 2; };
  uint4 queries[H::WIDTH / 16];
#pragma unroll
  for (int d = 0; d < H::WIDTH / 16; ++d) queries[d] = make_uint4(source(0)[d * 8], source(1)[d * 8], source(0)[d * 8 + 4], source(1)[d * 8 + 4]);

  Stretch current(tile), ahead(tile);
  const auto load_here = [&] { if (PORTABLE && warp_id() == 0) load(args, tile, ahead); };
  for (int i = 0; i < STAGES; ++i) load_here();

  float scores[H::STRETCH / 2] = {}, values[SLICE / 2] = {};
  uint4 weights[H::STRETCH / 16];
  Softmax span[2];
  Folded folded;
  for (int half = 0; half < 2; ++half) folded.softmax[half] = before_spans<H>(args.gains, column(half) / H::WIDTH);
  bool adds = false;
  const auto score = [&](const Stretch& stretch) { stretch.await(), multiply<true, H::STRETCH>(scores, queries, stretch.data(), false); };
  const auto mix = [&] { multiply<false, SLICE>(values, weights, current.data() + H::VALUE_OFFSET + tile.slice * 16, adds); };
  const auto weigh = [&](int start) {
    if (start + H::STRETCH > tile.first / H::GROUP + 1 || start < H::oldest_seen(tile.last))
      mask<H, 0>(scores, query(0) / H::GROUP - start), mask<H, 1>(scores, query(1) / H::GROUP - start);
    return make_float2(weigh_stretch<0>(scores, args.scale, span[0]), weigh_stretch<1>(scores, args.scale, span[1]));
  };
  const auto pack = [&] {
    const auto pair = [&](int i) { return ptx::pack_bf16(scores[2 * i], scores[2 * i + 1]); };
#pragma unroll
    for (int j = 0; j < H::STRETCH / 16; ++j) weights[j] = make_uint4(pair(4 * j), pair(4 * j + 1), pair(4 * j + 2), pair(4 * j + 3));
  };

  score(current), await_product<0>(scores), weigh(current.start), pack();
  for (Stretch next = current; next.advance(), next.start <= tile.last; current = next) {
    score(next), mix();
    await_product<1>(scores);
    const Softmax before[] = {span[0], span[1]};
    adds = !next.starts_span();
    if (!adds) span[0] = span[1] = {};
    const float2 shares = weigh(next.start);
    if (adds) {  // a wait before the branch would move above the weighing
      await_product<0>(values);
#pragma unroll
      for (int i = 0; i < SLICE / 2; ++i) values[i] *= i % 4 < 2 ? shares.x : shares.y;
    } else {
      const Softmax totals[] = {before[0].of_quad(), before[1].of_quad()};
      await_product<0>(values), folded.add(values, totals);
    }
    pack(), current.release(), load_here();
  }
  mix(), await_product<0>(values);
  folded.add(values, {span[0].of_quad(), span[1].of_quad()});

#pragma unroll
  for (int half = 0; half < 2; ++half)
    if (tile.first + warp_id() * 16 + half * 8 + lane_id() / 4 < tile.end)
#pragma unroll
      for (int d = 0; d < SLICE / 8; ++d) {
        const float4 v = folded[d];
        *reinterpret_cast<u32*>(args.attended + swizzled_offset(row(half), column(half) + tile.slice + d * 8, args.capacity)) =
            attended_pair(half ? v.z : v.x, half ? v.w : v.y, folded.softmax[half].total);
      }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Arguments args) {
  if (threadIdx.x < STAGES) {
    ptx::mbarrier_init(ptx::shared_address(&shared().filled[threadIdx.x]), FETCHING_LANES);
    ptx::mbarrier_init(ptx::shared_address(&shared().drained[threadIdx.x]), CONSUMERS);
  }
  ptx::follow_previous();
  const Tile tile(args);
  if (tile.first == tile.end) return;
  __syncthreads();
  const int warp = uniform(warp_id());
  if (warp < CONSUMERS / 32) {
    if constexpr (THREADS == 384) ptx::take_registers<240>();
    consume(args, tile);
  } else {
    if constexpr (THREADS == 384) ptx::give_up_registers<24>();
    if (warp == CONSUMERS / 32)
      for (Stretch next(tile); next.start <= tile.last;) load(args, tile, next);
  }
}
