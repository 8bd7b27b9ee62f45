// Attention over paged KV, with the query and key norms and RoPE in front of it.
//
// An item of work is one row, one span, and up to eight query heads of one KV head. Each warp weighs a page,
// and then takes some dimensions through all of them.
//
// Cached pages come through the ring, before the query exists. Positions of this very step are not in
// them yet: each item works those out again from the projections, and the last span's item stores its own.
#pragma once
#include "common/pages.cuh"
#include "decode/handover.cuh"
#include "decode/ring.cuh"

// Counted from the last block, since the products leave those with the least to load.
__device__ inline int attention_rank() { return rank_from_last(); }
__device__ inline int attention_items(int variant) { return shared().first_item[variant][STEP_ROWS]; }

template <class H>
struct Attention {
  using Scratch = AttentionScratch<H>;
  static constexpr int TEAM = Scratch::TEAM, TEAMS = H::QUERIES / TEAM, PART_WIDTH = H::PART_WIDTH;
  static constexpr int PAGE_SLOTS = ceil_div(H::PAGE_BYTES, SLOT_BYTES), SLOT_POSITIONS = PAGE / PAGE_SLOTS;
  static constexpr int AT_ONCE = SLOTS >= WARPS * PAGE_SLOTS ? WARPS : SLOTS >= WARPS / 2 * PAGE_SLOTS ? WARPS / 2 : H::STRETCH_PAGES;  // pages in the ring
  static constexpr int OWN_STEPS = ceil_div(H::WIDTH, 16 * WARPS);  // of 16 dimensions, in each warp
  static constexpr int COLUMNS = ceil_div(H::QUERIES * H::WIDTH, STRIP) * STRIP;  // of a row's results
  static_assert(SLOT_POSITIONS % 8 == 0 && AT_ONCE * PAGE_SLOTS <= SLOTS);

  __device__ static Scratch& scratch() { return *reinterpret_cast<Scratch*>(&shared().attention); }

  // By one warp, a lane to a row. None sees beyond its `horizon`.
  __device__ static void number_items(bool is_row, int position, int horizon) {
    const int items = is_row ? (horizon / SPAN + 1 - H::first_span(position)) * TEAMS : 0, first = lanes_running_sum(items) - items;
    if (lane_id() <= STEP_ROWS) shared().first_item[H::NUMBER][lane_id()] = first;
  }

  struct Item {
    int row, team, span;

    __device__ Item(int row, int team, int span) : row(row), team(team), span(span) {}

    __device__ explicit Item(int number) : row(0) {
      const int* const firsts = shared().first_item[H::NUMBER];
      while (firsts[row + 1] <= number) ++row;
      const u32 within = number - firsts[row];
      team = within % TEAMS, span = within / TEAMS + H::first_span(plan().position);
    }

    __device__ const Row& plan() const { return shared().step.row[row]; }
    __device__ int head() const { return team * TEAM / H::GROUP; }
    __device__ int first_fresh() const { return max(plan().first_fresh, span * SPAN); }
    __device__ int first_page() const { return max(span * WARPS, H::oldest_seen(plan().position) / PAGE); }
    __device__ int pages_before(int end) const { return max(0, min((span + 1) * WARPS, ceil_div(end, PAGE)) - first_page()); }
    __device__ int pages() const { return pages_before(plan().position + 1); }
    __device__ int cached_pages() const { return pages_before(plan().first_fresh); }
    __device__ const char* page(const Phase& phase, int number) const { return phase.matrix.data + H::page_offset(number, head()); }
  };

  __device__ static void load_pages(Loader& loader, const Phase& phase) {
    for (int number = attention_rank(); number < attention_items(H::NUMBER); number += gridDim.x) {
      const Item item(number);
      for (int page = item.first_page(), end = page + item.cached_pages(); page < end; ++page) {
        const char* const source = item.page(phase, H::page_in(item.plan().pages, page));
        const u32 bytes = PAGE_SLOTS == 1 ? H::page_bytes(item.plan().first_fresh - page * PAGE) : H::PAGE_BYTES / PAGE_SLOTS;
        for (int i = 0; i < PAGE_SLOTS; ++i) loader.load(source + i * bytes, bytes);
      }
    }
  }

  // One of an item's queries, or a fresh key of its span with its value, on the way to shared memory. A warp takes one.
  // The constructor needs nothing from the phase before.
  class Vector {
    using Converter = HeadVector<H>;
    bool exists, is_query, is_borrowed;
    int head, source;       // the head, and where its row of projections starts
    int target, stride;     // in the scratch: this lane's first pair, and from each to the next
    char* entry = nullptr;  // in the cache, if this item stores it or an earlier layer has
    Converter converter, of_value;

   public:
    __device__ static int count(const Item& item) { return TEAM + max(0, min(item.plan().position + 1, (item.span + 1) * SPAN) - item.first_fresh()); }

    __device__ Vector(const Phase& phase, const Item& item, int number) {
      const Row& plan = item.plan();
      exists = number < count(item), is_query = number < TEAM, is_borrowed = phase.borrows() && !is_query;
      const int position = is_query ? plan.position : item.first_fresh() + number - TEAM, row = item.row + position - plan.position;
      head = ptx::settled(is_query ? item.team * TEAM + number : H::QUERIES + item.head());
      source = ptx::settled(row * H::projected(phase.borrows()));
      target = ptx::settled(is_query ? reinterpret_cast<const char*>(&scratch().queries[number][lane_id()]) - scratch().fresh
                                     : H::entry_offset(u32(position) % SEQUENCE_ROWS) + Converter::in_entry());
      stride = is_query ? 128 : Converter::ENTRY_STRIDE;
      if (!exists) return;
      if (is_borrowed || (!is_query && !phase.has(OF_BLOCK) && position == plan.position && item.team * TEAM % H::GROUP == 0))
        entry = const_cast<char*>(item.page(phase, shared().step.row[row].page[H::NUMBER])) + H::entry_offset(u32(position) % PAGE) + Converter::in_entry();
      if (!is_borrowed) converter.fetch_constants(phase.vector, phase.gain, position, head);
    }

    __device__ void fetch(const Arguments& args) {
      if (exists && !is_borrowed) converter.fetch(args.products + source, head), of_value.fetch(args.products + source, is_query ? head : head + H::KV);
    }

    __device__ bool saw_nan() const { return is_nan(converter.lane_squares() + of_value.lane_squares()); }

    __device__ void prepare(const Arguments& args, const Phase& phase) const {
      if (!exists) return;
      const auto near = [&](int i, int half) -> u32& { return *reinterpret_cast<u32*>(scratch().fresh + target + i * stride + half * H::VALUE_OFFSET); };
      const auto far = [&](int i, int half) { return reinterpret_cast<u32*>(entry + i * Converter::ENTRY_STRIDE + half * H::VALUE_OFFSET); };
      if (is_borrowed) {
#pragma unroll
        for (int i = 0; i < Converter::PER_LANE; ++i)
          if (Converter::has_pair(i)) near(i, 0) = __ldcg(far(i, 0)), near(i, 1) = __ldcg(far(i, 1));
        return;
      }
      const float* const row = args.products + source;
      typename Converter::Pairs pairs, values;
      converter.template convert<false>(row, head, epsilon_of(args, phase), args.clip, pairs), of_value.template convert<true>(row, head, epsilon_of(args, phase), args.clip, values);
#pragma unroll
      for (int i = 0; i < Converter::PER_LANE; ++i) {
        if (!Converter::has_pair(i)) continue;
        if (!is_query) move_nan(values[i], pairs[i]), near(i, 1) = values[i];
        near(i, 0) = pairs[i];
        if (entry) *far(i, 0) = pairs[i], *far(i, 1) = values[i];
      }
    }
  };

  // A position of the page that starts at `first` is in the cached page, or among the fresh ones.
  __device__ static void find_entries(Entries& entries, const Row& plan, int first, Slot slot) {
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j) {
      const int position = min(first + entry_position(j), plan.position);
      const u32 fresh = ptx::shared_address(scratch().fresh) + H::entry_offset(u32(position) % SEQUENCE_ROWS), within = u32(position) % PAGE;
      const u32 cached = (PAGE_SLOTS == 1 ? slot : slot + within / SLOT_POSITIONS).data() + H::entry_offset(within % SLOT_POSITIONS);
      entries[j] = ptx::settled((position < plan.first_fresh ? cached : fresh) + entry_half());
    }
  }

  // The values of this warp's steps of dimensions, as `mix_step` has them.
  struct Sums {
    float values[OWN_STEPS][4] = {};
    Softmax softmax;

    __device__ static int dimension(int step) { return (step * WARPS + warp_id()) * 16; }
    __device__ static bool has(int step) { return H::WIDTH % (16 * WARPS) == 0 || dimension(step) < H::WIDTH; }

    template <class Visit>
    __device__ void for_each(Visit visit) const {
#pragma unroll
      for (int k = 0; k < 4 * OWN_STEPS; ++k)
        if (const int head = lane_id() % 4 * 2 + k % 2; has(k / 4) && (TEAM % 2 ? head : lane_id() % 4 * 2) < TEAM)
          visit(head, dimension(k / 4) + k / 2 % 2 * 8 + lane_id() / 4, values[k / 4][k % 4], k % 2);
    }
  };

  using Tops = float[AT_ONCE / H::STRETCH_PAGES];  // of the stretches in the ring

  // For the pages from `done` on, of which this warp may have one. Its stretch is weighed against the top of all before.
  __device__ static void share_weights(const Entries& entries, int done, bool is_seen, bool hides_first, int ahead, float scale, float top, Tops& tops) {
    const bool is_in_round = AT_ONCE == WARPS || uniform(warp_id()) / AT_ONCE * AT_ONCE == done;
    float scores[PAGE / 2] = {}, (&of_pages)[WARPS] = scratch().tops[lane_id() / 4];
    if (is_in_round) {
      if (is_seen) score_page<H>(entries, scratch().queries, scores);
      mask<H, 0>(scores, ahead);
      if (hides_first && lane_id() % 4 == 0) scores[0] = minus_infinity();
      const float own_top = top_score<0>(scores, scale);
      if (lane_id() % 4 == 0) of_pages[warp_id()] = own_top;
    }
    compute_sync();
#pragma unroll
    for (int i = 0; i < AT_ONCE; i += H::STRETCH_PAGES) {
      const float of_stretch = tops[i / H::STRETCH_PAGES] = max(of_pages[done + i], of_pages[done + i + H::STRETCH_PAGES - 1]);
      top = max(top, done + i <= warp_id() ? of_stretch : top);
    }
    if (is_in_round) {
      const float sum = weigh_page<0>(scores, scale, top);
#pragma unroll
      for (int j = 0; j < PAGE / 16; ++j) {
        const uint2 weights = packed_weights(scores + 8 * j);
        scratch().steps[warp_id()][j][lane_id()] = make_uint4(weights.x, weights.y, entries[j], __float_as_uint(sum));
      }
    }
    compute_sync();
  }

  // All loads of some pages come before their chain. Pages that the row cannot see weigh nothing.
  __device__ static void mix_values(Sums& sums, const Tops& tops, int done, int end) {
    constexpr int TOGETHER = AT_ONCE == WARPS && PAGE == 64 ? WARPS / 2 : AT_ONCE, STEPS = TOGETHER * PAGE / 16;
#pragma unroll
    for (int first = 0; first < AT_ONCE; first += TOGETHER) {
      if (first > 0 && first >= end) break;
      uint4 steps[STEPS];
#pragma unroll
      for (int j = 0; j < STEPS; ++j) steps[j] = scratch().steps[done + first + j / (PAGE / 16)][j % (PAGE / 16)][lane_id()];
      float2 shares[TOGETHER];
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) {
        if (i % H::STRETCH_PAGES == 0) shares[i] = of_own_heads(sums.softmax.raise(tops[(first + i) / H::STRETCH_PAGES]));
        sums.softmax.total += __uint_as_float(steps[i * PAGE / 16].w);
      }
#pragma unroll
      for (int j = 0; j < STEPS; ++j)
#pragma unroll
        for (int d = 0; d < OWN_STEPS; ++d) {
          if (j % (H::STRETCH / 16) == 0) shrink(sums.values[d], shares[j / (PAGE / 16)]);
          mix_step<H>(sums.values[d], steps[j].z, Sums::has(d) ? Sums::dimension(d) : 0, make_uint2(steps[j].x, steps[j].y));
        }
    }
  }

  // Of a row's several spans, whichever finishes last folds them all.
  __device__ static void finish(const Arguments& args, const Phase& phase, const Item& item, const Sums& sums) {
    constexpr int QUADS = H::WIDTH / 4, RECORDS = TEAM * PART_WIDTH;
    const int position = item.plan().position, spans = H::spans_of(position);
    float* const records = args.span_parts + u64(shared().first_item[H::NUMBER][item.row] + item.team) * RECORDS;
    float* const own = records + (item.span - H::first_span(position)) * (TEAMS * RECORDS);
    u16* const attended = phase.rows + item.row * COLUMNS + item.team * TEAM * H::WIDTH;
    const auto gate = [&](int column) { return args.products + item.row * H::projected(false) + H::gate_of(item.team * TEAM * H::WIDTH + column); };
    const Softmax softmax = sums.softmax.of_quad();
    if (spans == 1) {
      const float2 totals = of_own_heads(softmax.total), tops = H::HAS_SINKS ? of_own_heads(softmax.top) : float2{};
      return sums.for_each([&](int head, int dimension, float value, bool is_odd) {
        const int column = head * H::WIDTH + dimension;
        Softmax whole = {is_odd ? tops.y : tops.x, is_odd ? totals.y : totals.x};
        if (const Softmax span = whole; H::HAS_SINKS) value = Fold(whole = before_spans<H>(phase.gain, item.team * TEAM + head), span)(0, value);
        const u32 result = attended_pair(value, 0, whole.total);
        attended[column] = H::GATES_HEADS ? gated_pair(result, make_float2(__ldcg(gate(column)), 0)) : result;
      });
    }
    sums.for_each([&](int head, int dimension, float value, bool) { own[head * PART_WIDTH + dimension] = value; });
    if (threadIdx.x < 4 * TEAM && threadIdx.x % 4 == 0) *reinterpret_cast<Softmax*>(own + threadIdx.x / 4 * PART_WIDTH + H::WIDTH) = softmax;

    compute_sync();
    u32* ticket = args.span_tickets + item.row * TEAMS + item.team;
    if (!compute_any(threadIdx.x == 0 && ptx::add_acquire_release(ticket, 1) == spans - 1)) return;
    if (threadIdx.x == 0) *ticket = 0;
    for (int i = threadIdx.x; i < TEAM * QUADS; i += COMPUTE_THREADS) {
      const uint2 results = fold_spans<H, TEAMS * RECORDS>(records + i / QUADS * PART_WIDTH, spans, i % QUADS * 4, before_spans<H>(phase.gain, item.team * TEAM + i / QUADS));
      reinterpret_cast<uint2*>(attended)[i] = H::GATES_HEADS ? gated_quad(results, gate(4 * i)) : results;
    }
  }

  __device__ static void await_pages(Slot first, int slots, Deadline deadline) {
    deadline.wait([&] {
      bool are_filled = true;
#pragma unroll
      for (int i = 0; i < AT_ONCE * PAGE_SLOTS; ++i)
        if (i < slots) are_filled &= (first + i).is_filled();
      return are_filled;
    });
    __syncwarp();
  }

  __device__ static bool run(const Arguments& args, const Phase& phase, Slot& slot, Handover& handover) {
    const int warp = uniform(warp_id());
    for (int number = attention_rank(); number < attention_items(H::NUMBER); number += gridDim.x) {
      const Item item(number);
      const int begin = item.first_page() - item.span * WARPS, end = begin + item.pages(), end_cached = begin + item.cached_pages();  // within the span
      const int own = min(max(warp, begin), end - 1) - begin;  // a warp whose page is not seen points at the nearest that is
      Entries entries;
      find_entries(entries, item.plan(), (item.first_page() + own) * PAGE, slot.after<WARPS * PAGE_SLOTS>(own * PAGE_SLOTS));

      const int vectors = Vector::count(item);
#pragma unroll 1
      for (int done = 0; done < vectors; done += WARPS) {
        Vector vector(phase, item, done + warp);
        if (done == 0 && number > attention_rank()) compute_sync();  // the item before has done with the scratch
        else if (done == 0 && !handover.before_reading()) return false;
        vector.fetch(args);
        if (AT_ONCE == WARPS && done == 0) await_pages(slot, (end_cached - begin) * PAGE_SLOTS, handover.deadline);  // while that is under way
        if (handover.must_read_again(vector.saw_nan())) vector.fetch(args);
        vector.prepare(args, phase);
      }
      Sums sums;
#pragma unroll 1
      for (int done = AT_ONCE == WARPS ? 0 : begin / AT_ONCE * AT_ONCE; done < (AT_ONCE == WARPS ? 1 : end); done += AT_ONCE) {
        const int slots = max(0, min(end_cached, done + AT_ONCE) - max(begin, done)) * PAGE_SLOTS;
        if (AT_ONCE < WARPS) await_pages(slot, slots, handover.deadline);
        compute_sync();
        Tops tops;
        const bool hides_first = phase.has(SKIPS_FIRST) && item.span == 0 && warp_id() == 0;
        share_weights(entries, done, own + begin == warp, hides_first, item.plan().position - (item.span * WARPS + warp_id()) * PAGE, phase.scale, sums.softmax.top, tops);
        mix_values(sums, tops, done, end);
#pragma unroll
        for (int i = 0; i < AT_ONCE * PAGE_SLOTS; ++i)
          if (i < slots) (slot + i).release();
        slot = slot + slots;
      }
      if (!handover.before_writing()) return false;
      finish(args, phase, item, sums);
    }
    return true;
  }
};
