// Attention for a step in which sequences have several rows and long contexts. Their rows share one reading of the KV.
//
// An item of work is one span, and a bundle of up to BUNDLE queries that have the same sequence and KV head. Each warp
// takes eight of them through all of the span's pages. Then the blocks wait for each other, and share out the folding.
#pragma once
#include "decode/phases/attention.cuh"

constexpr int BUNDLE_COUNTER = 16;  // among the arrivals

__device__ inline int bundle_items(int variant) { return MOST_DRAFTS ? shared().first_bundle[variant][STEP_ROWS] : 0; }

template <class H>
struct Bundles {
  using Single = Attention<H>;
  using Scratch = BundleScratch<H>;

  __device__ static Scratch& scratch() { return *reinterpret_cast<Scratch*>(&shared().attention); }
  __device__ static int bundles_of(int first_fresh, int position) { return ceil_div((position + 1 - first_fresh) * H::GROUP, BUNDLE); }
  __device__ static int spans_between(int first_fresh, int position) { return position / SPAN + 1 - H::first_span(first_fresh); }

  // A block's items are neighbours, so that most have the queries of the one before.
  __device__ static int first_item_of(int rank) { return u32(rank * bundle_items(H::NUMBER)) / gridDim.x; }

  // By one warp, a lane to a row. A sequence's items go by its last. An item takes longer than a single row's, so they must save rounds.
  __device__ static void number_items(const Arguments& args, int section, bool is_last, int first_fresh, int position) {
    const int items = HAS_BUNDLES<H> && is_last ? spans_between(first_fresh, position) * H::KV * bundles_of(first_fresh, position) : 0;
    const int first = lanes_running_sum(items) - items, all = __shfl_sync(ALL_LANES, first, STEP_ROWS);
    const bool pays = repeats(args) && 2 * ceil_div(attention_items(H::NUMBER), gridDim.x) > 3 * ceil_div(all, gridDim.x) + 6;
    if (lane_id() <= STEP_ROWS) shared().first_bundle[H::NUMBER][lane_id()] = (section == MODEL ? pays : BLOCK_ROWS > 0) ? first : 0;
  }

  struct Item {
    int last_row = 0, head, first_query, span;
    bool has_new_queries;  // unlike the item before

    __device__ explicit Item(int number) {
      const int* const firsts = shared().first_bundle[H::NUMBER];
      while (firsts[last_row + 1] <= number) ++last_row;
      const u32 within = number - firsts[last_row], spans = spans_between(last().first_fresh, last().position), bundle = within / spans;
      head = bundle % H::KV, first_query = bundle / H::KV * BUNDLE, span = within - bundle * spans + H::first_span(last().first_fresh);
      has_new_queries = within == bundle * spans;
    }

    __device__ const Row& last() const { return shared().step.row[last_row]; }
    __device__ int first_row() const { return last_row + last().first_fresh - last().position; }
    __device__ int queries() const { return (last_row + 1 - first_row()) * H::GROUP; }
    __device__ int first_page() const { return max(span * WARPS, H::oldest_seen(last().first_fresh) / PAGE); }
    __device__ int end_page(int end) const { return min((span + 1) * WARPS, ceil_div(end, PAGE)); }
  };

  // One of this warp's eight. Those past the sequence's last repeat it.
  struct Query {
    bool exists;
    int row, position, head;

    __device__ Query(const Item& item, int own) {
      const int wanted = item.first_query + 8 * warp_id() + own, number = min(wanted, item.queries() - 1);
      exists = wanted == number, row = item.first_row() + number / H::GROUP, head = item.head * H::GROUP + number % H::GROUP;
      position = item.last().first_fresh + number / H::GROUP;
    }

    // Null if it sees nothing of the span.
    __device__ float* record(const Arguments& args, int span) const {
      const int own = span - H::first_span(position);
      return exists && u32(own) < spans_of(row) ? records_of(args, row) + (own * H::QUERIES + head) * H::PART_WIDTH : nullptr;
    }
  };

  __device__ static int spans_of(int row) { return u32(shared().first_item[H::NUMBER][row + 1] - shared().first_item[H::NUMBER][row]) / Single::TEAMS; }
  __device__ static float* records_of(const Arguments& args, int row) { return args.span_parts + u64(shared().first_item[H::NUMBER][row]) * (Single::TEAM * H::PART_WIDTH); }

  __device__ static void load_pages(Loader& loader, const Phase& phase) {
    for (int number = first_item_of(attention_rank()), end = first_item_of(attention_rank() + 1); number < end; ++number) {
      const Item item(number);
      for (int page = item.first_page(); page < item.end_page(item.last().first_fresh); ++page)
        loader.load(phase.matrix.data + H::page_offset(H::page_in(item.last().pages, page), item.head), H::page_bytes(item.last().first_fresh - page * PAGE));
    }
  }

  __device__ static void prepare_queries(const Arguments& args, const Phase& phase, const Item& item) {
    constexpr int TOGETHER = H::WIDTH <= 128 ? 4 : 2;
    const auto projections = [&](const Query& query) { return args.products + query.row * H::projected(phase.borrows()); };
#pragma unroll 1
    for (int done = 0; done < 8; done += TOGETHER) {
      HeadVector<H> vectors[TOGETHER];
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) {
        const Query query(item, done + i);
        vectors[i].fetch_constants(phase.vector, phase.gain, query.position, query.head), vectors[i].fetch(projections(query), query.head);
      }
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) {
        const Query query(item, done + i);
        typename HeadVector<H>::Pairs pairs;
        vectors[i].template convert<false>(projections(query), query.head, epsilon_of(args, phase), args.clip, pairs);
#pragma unroll
        for (int k = 0; k < HeadVector<H>::PER_LANE; ++k)
          if (HeadVector<H>::has_pair(k)) scratch().queries[warp_id()][done + i][32 * k + lane_id()] = pairs[k];
      }
    }
  }

  // Each is made and stored as its own row's item would.
  __device__ static void prepare_fresh_keys(const Arguments& args, const Phase& phase, const Item& item) {
#pragma unroll 1
    for (int row = item.first_row() + uniform(warp_id()); row <= item.last_row; row += WARPS) {
      const typename Single::Item single(row, item.head * H::GROUP / Single::TEAM, item.span);
      if (single.plan().position / SPAN != item.span) continue;
      typename Single::Vector vector(phase, single, Single::Vector::count(single) - 1);
      vector.fetch(args), vector.prepare(args, phase);
    }
  }

  __device__ static void attend(const Arguments& args, const Phase& phase, const Item& item, bool has_queries, Slot& slot, Deadline deadline) {
    const Row& last = item.last();
    const int begin = item.first_page(), end = item.end_page(last.position + 1), end_cached = item.end_page(last.first_fresh);
    const Query own(item, lane_id() / 4);
    const int further = phase.has(SEES_AHEAD) ? last.position - own.position : 0;
    SpanOfWarp<H> span;
#pragma unroll 1
    for (int first = begin - begin % H::STRETCH_PAGES; first < end; first += H::STRETCH_PAGES) {
      const auto is_seen = [&](int i) { return first + i >= begin && first + i < end; };
      const int skipped = max(begin - first, 0), slots = max(0, min(end_cached - first, H::STRETCH_PAGES) - skipped);
      Single::await_pages(slot, slots, deadline);
      if (has_queries) {
        const auto find = [&](int i, Entries& entries) { Single::find_entries(entries, last, (first + i) * PAGE, slot + (i - skipped)); };
        span.take_stretch(scratch().queries[warp_id()], own.position - first * PAGE, further, phase.scale, is_seen, find, [](int) {});
      }
#pragma unroll
      for (int i = 0; i < H::STRETCH_PAGES; ++i)
        if (i < slots) (slot + i).release();
      slot = slot + slots;
    }
    if (has_queries) span.store([&](int query) { return Query(item, query).record(args, item.span); });
  }

  // A launch's blocks only ever add to the counter, each once in a phase.
  __device__ static void await_all_blocks(const Arguments& args, Deadline deadline) {
    compute_sync();
    if (u32* const counter = reinterpret_cast<u32*>(args.arrivals + BUNDLE_COUNTER); threadIdx.x == 0) {
      const u32 expected = (ptx::add_acquire_release(counter, 1) / gridDim.x + 1) * gridDim.x;
      deadline.wait([&] { return ptx::load_acquire(counter) >= expected; });
    }
    __syncwarp(), compute_sync();
  }

  __device__ static void fold(const Arguments& args, const Phase& phase) {
    constexpr int QUADS = H::QUERIES * H::WIDTH / 4;
    // Neighbouring warps go to different blocks, so that a few rows still spread over the card.
#pragma unroll 1
    for (int i = (warp_id() * gridDim.x + blockIdx.x) * 32 + lane_id(); i < shared().step.rows * QUADS; i += gridDim.x * COMPUTE_THREADS) {
      const int row = i / QUADS, column = i % QUADS * 4, head = column / H::WIDTH;
      const uint2 results = fold_spans<H, H::QUERIES * H::PART_WIDTH>(records_of(args, row) + head * H::PART_WIDTH, spans_of(row), column % H::WIDTH, before_spans<H>(phase.gain, head));
      const float* const gates = args.products + row * H::projected(false) + H::gate_of(column);
      *reinterpret_cast<uint2*>(phase.rows + row * Single::COLUMNS + column) = H::GATES_HEADS ? gated_quad(results, gates) : results;
    }
  }

  __device__ static bool run(const Arguments& args, const Phase& phase, Slot& slot, Handover& handover) {
    static_assert(Single::PAGE_SLOTS == 1);
    if (!handover.before_reading() || !handover.before_writing()) return false;
    const int first = first_item_of(attention_rank()), end = first_item_of(attention_rank() + 1);
#pragma unroll 1
    for (int number = first; number < end; ++number) {
      const Item item(number);
      const bool has_queries = uniform(Query(item, 0).exists);
      if (number > first) compute_sync();  // the item before has done with the scratch
      if (has_queries && (number == first || item.has_new_queries)) prepare_queries(args, phase, item);
      prepare_fresh_keys(args, phase, item);
      compute_sync();
      attend(args, phase, item, has_queries, slot, handover.deadline);
    }
    await_all_blocks(args, handover.deadline);
    fold(args, phase), regroup();
    return true;
  }
};

// Calls act(Attention<...>()) or act(Bundles<...>()), as the phase's variant and the step need.
template <class Act>
__device__ inline auto with_attention(const Phase& phase, Act act) {
  const auto with_heads = [&](auto heads) {
    using H = decltype(heads);
    if constexpr (HAS_BUNDLES<H>)
      if (bundle_items(H::NUMBER)) return act(Bundles<H>());
    return act(Attention<H>());
  };
  return phase.variant() ? with_heads(Heads<VARIANTS - 1>()) : with_heads(Heads<0>());
}

// By one warp, a lane to a row.
template <class H>
__device__ inline void number_attention(const Arguments& args, const Step& step) {
  const Row& row = step.row[lane_id() % STEP_ROWS];
  const int position = __ldcg(&row.position), first_fresh = MOST_DRAFTS ? __ldcg(&row.first_fresh) : 0;
  const bool is_row = lane_id() < __ldcg(&step.rows);
  const int section = MOST_GUESSES ? __ldcg(&step.section) : MODEL;
  Attention<H>::number_items(is_row, position, BLOCK_ROWS && section == DRAFTER ? first_fresh + BLOCK_ROWS - 1 : position);
  if (!MOST_DRAFTS) return;
  __syncwarp();
  const u32 followers = __ballot_sync(ALL_LANES, is_row && position != first_fresh);
  Bundles<H>::number_items(args, section, is_row && !(followers >> 1 >> lane_id() & 1), first_fresh, position);
}
