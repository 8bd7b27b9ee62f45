// Attention over paged KV, with the query and key norms and RoPE in front of it.
//
// An item of work is one row, one span, and up to eight query heads of one KV head. Each warp weighs a page,
// and then takes some dimensions through all of them.
//
// Cached pages come through the ring, before the query exists. Positions of this very step are not in
// them yet: each item works those out again from the projections, and the last span's item stores its own.
#pragma once
#include "common/pages.cuh"
#include "decode/ring.cuh"
#include "decode/sync.cuh"

// Counted from the last block, since the products leave those with the least to load.
__device__ inline int attention_rank() { return gridDim.x - 1 - blockIdx.x; }
__device__ inline int attention_items(int variant) { return shared().first_item[variant][STEP_ROWS]; }

template <class H>
struct Attention {
  using Scratch = AttentionScratch<H>;
  static constexpr int TEAM = Scratch::TEAM, TEAMS = H::QUERIES / TEAM, PART_WIDTH = H::PART_WIDTH;
  static constexpr int PAGE_SLOTS = ceil_div(H::PAGE_BYTES, SLOT_BYTES), SLOT_POSITIONS = PAGE / PAGE_SLOTS;
  static constexpr int AT_ONCE = SLOTS >= WARPS * PAGE_SLOTS ? WARPS : SLOTS >= WARPS / 2 * PAGE_SLOTS ? WARPS / 2 : H::STRETCH_PAGES;  // pages in the ring
  static constexpr int OWN_STEPS = ceil_div(H::WIDTH, 16 * WARPS);  // of 16 dimensions, in each warp
  static_assert(SLOT_POSITIONS % 8 == 0 && AT_ONCE * PAGE_SLOTS <= SLOTS);

  __device__ static Scratch& scratch() { return *reinterpret_cast<Scratch*>(&shared().attention); }

  // By one warp, a lane to a row.
  __device__ static void number_items(bool is_row, int position) {
    const int items = is_row ? H::spans_of(position) * TEAMS : 0, first = lanes_running_sum(items) - items;
    if (lane_id() <= STEP_ROWS) shared().first_item[H::NUMBER][lane_id()] = first;
  }

  struct Item {
    int row, team, span;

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

  // One of an item's queries, or of its span's fresh keys and values, on its way to shared memory. A warp takes one.
  // The constructor needs nothing from the phase before.
  class Vector {
    using Converter = HeadVector<H>;
    bool exists, is_borrowed;
    int head, source;       // the head, and where its row of projections starts
    int target, stride;     // in the scratch: this lane's first pair, and from each to the next
    char* entry = nullptr;  // in the cache, if this item stores it or an earlier layer has
    Converter converter;

   public:
    __device__ static int count(const Item& item) {
      return TEAM + 2 * max(0, min(item.plan().position + 1, (item.span + 1) * SPAN) - item.first_fresh());
    }

    __device__ Vector(const Phase& phase, const Item& item, int number) {
      const Row& plan = item.plan();
      const bool is_query = number < TEAM;
      exists = number < count(item), is_borrowed = phase.borrows() && !is_query;
      const int position = is_query ? plan.position : item.first_fresh() + (number - TEAM) / 2, row = item.row + position - plan.position;
      head = ptx::settled(is_query ? item.team * TEAM + number : H::QUERIES + (number - TEAM) % 2 * H::KV + item.head());
      source = ptx::settled(row * H::projected(phase.borrows()));
      target = ptx::settled(is_query ? reinterpret_cast<const char*>(&scratch().queries[number][lane_id()]) - scratch().fresh
                                     : H::entry_offset(u32(position) % SEQUENCE_ROWS) + Converter::in_entry(head));
      stride = is_query ? 128 : Converter::ENTRY_STRIDE;
      if (!exists) return;
      if (is_borrowed || (!is_query && position == plan.position && item.team * TEAM % H::GROUP == 0))
        entry = const_cast<char*>(item.page(phase, shared().step.row[row].page[H::NUMBER])) + H::entry_offset(u32(position) % PAGE) + Converter::in_entry(head);
      if (!is_borrowed) converter.fetch_constants(phase.vector, phase.gain, position, head);
    }

    __device__ void prepare(const Arguments& args) const {
      if (!exists) return;
      const auto near = [&](int i) -> u32& { return *reinterpret_cast<u32*>(scratch().fresh + target + i * stride); };
      const auto far = [&](int i) { return reinterpret_cast<u32*>(entry + i * Converter::ENTRY_STRIDE); };
      if (is_borrowed) {
#pragma unroll
        for (int i = 0; i < Converter::PER_LANE; ++i)
          if (Converter::has_pair(i)) near(i) = __ldcg(far(i));
      } else {
        converter.convert(args.products + source, head, args.epsilon, args.clip, [&](int i, u32 pair) {
          near(i) = pair;
          if (entry) *far(i) = pair;
        });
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

  // Lane l has head l / 4, and two dimensions in every eight of this warp's steps.
  struct Sums {
    float values[OWN_STEPS][2][4] = {};
    Softmax softmax;

    __device__ static int dimension(int step) { return (step * WARPS + warp_id()) * 16; }
    __device__ static bool has(int step) { return H::WIDTH % (16 * WARPS) == 0 || dimension(step) < H::WIDTH; }
  };

  // For the pages from `done` on, of which this warp may have one. Its stretch is weighed against the top of all before.
  __device__ static void share_weights(const Entries& entries, int done, bool is_in_round, bool is_seen, int ahead, float scale, float top) {
    const int quad = lane_id() / 4;
    float scores[PAGE / 2] = {};
    if (is_in_round) {
      if (is_seen) score_page<H>(entries, scratch().queries[min(quad, TEAM - 1)], scores);
      mask<H, 0>(scores, ahead);
      const float own_top = top_score<0>(scores, scale);
      if (lane_id() % 4 == 0) scratch().tops[quad][warp_id()] = own_top;
    }
    compute_sync();
    if (is_in_round) {
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        if (const float other = scratch().tops[quad][done + i]; (done + i) / H::STRETCH_PAGES * H::STRETCH_PAGES <= warp_id()) top = max(top, other);
      const float sum = weigh_page<0>(scores, scale, top);
#pragma unroll
      for (int j = 0; j < PAGE / 16; ++j) {
        const uint2 weights = packed_weights(scores + 8 * j);
        scratch().steps[warp_id()][j][lane_id()] = make_uint4(weights.x, weights.y, entries[j] + H::VALUE_OFFSET, __float_as_uint(sum));
      }
    }
    compute_sync();
  }

  // Has few branches, so that the loads run ahead of the chain. Pages that the row cannot see weigh nothing.
  __device__ static void mix_values(Sums& sums, int done, int end) {
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (i == WARPS / 2 && end <= i) break;
      if (i % H::STRETCH_PAGES == 0) {
        const float* const tops = scratch().tops[lane_id() / 4] + done + i;
        const float share = sums.softmax.raise(max(tops[0], tops[H::STRETCH_PAGES - 1]));
#pragma unroll
        for (int k = 0; k < 4 * OWN_STEPS; ++k) sums.values[k / 4][k / 2 % 2][k % 2] *= share;
      }
#pragma unroll
      for (int j = 0; j < PAGE / 16; ++j) {
        const uint4 step = scratch().steps[done + i][j][lane_id()], weights = make_uint4(step.x, 0, step.y, 0);
        if (j == 0) sums.softmax.total += __uint_as_float(step.w);
#pragma unroll
        for (int d = 0; d < OWN_STEPS; ++d) {
          const uint4 v = ptx::load_matrices_transposed(step.z + (Sums::has(d) ? Sums::dimension(d) * 16 : 0));
          ptx::mma(sums.values[d][0], weights, v.x, v.z);
          ptx::mma(sums.values[d][1], weights, v.y, v.w);
        }
      }
    }
  }

  // Of a row's several spans, whichever finishes last folds them all.
  __device__ static void finish(const Arguments& args, const Phase& phase, const Item& item, const Sums& sums) {
    constexpr int QUADS = H::WIDTH / 4, RECORDS = TEAM * PART_WIDTH, COLUMNS = ceil_div(H::QUERIES * H::WIDTH, STRIP) * STRIP;
    const int position = item.plan().position, spans = H::spans_of(position), quad = lane_id() / 4;
    float* const records = args.span_parts + u64(shared().first_item[H::NUMBER][item.row] + item.team) * RECORDS;
    float* const record = records + (item.span - H::first_span(position)) * (TEAMS * RECORDS) + quad * PART_WIDTH;
    u16* const attended = phase.rows + item.row * COLUMNS + item.team * TEAM * H::WIDTH;
    const Softmax softmax = sums.softmax.of_quad();
#pragma unroll
    for (int k = 0; k < 2 * OWN_STEPS; ++k) {
      const auto& pair = sums.values[k / 2][k % 2];
      const int dimension = Sums::dimension(k / 2) + k % 2 * 8 + lane_id() % 4 * 2;
      if (quad >= TEAM || !Sums::has(k / 2)) continue;
      if (spans == 1) *reinterpret_cast<u32*>(attended + quad * H::WIDTH + dimension) = attended_pair(pair[0], pair[1], softmax);
      else *reinterpret_cast<float2*>(record + dimension) = make_float2(pair[0], pair[1]);
    }
    if (spans == 1) return;
    if (threadIdx.x < 4 * TEAM && threadIdx.x % 4 == 0) *reinterpret_cast<Softmax*>(record + H::WIDTH) = softmax;

    compute_sync();
    u32* ticket = args.span_tickets + item.row * TEAMS + item.team;
    if (!compute_any(threadIdx.x == 0 && ptx::add_acquire_release(ticket, 1) == spans - 1)) return;
    if (threadIdx.x == 0) *ticket = 0;
    for (int i = threadIdx.x; i < TEAM * QUADS; i += COMPUTE_THREADS)
      reinterpret_cast<uint2*>(attended)[i] = fold_spans<H>(records + i / QUADS * PART_WIDTH, TEAMS * RECORDS, spans, i % QUADS * 4);
  }

  __device__ static bool run(const Arguments& args, const Phase& phase, Slot& slot, Deadline deadline) {
    for (int number = attention_rank(); number < attention_items(H::NUMBER); number += gridDim.x) {
      const Item item(number);
      const int begin = item.first_page() - item.span * WARPS, end = begin + item.pages();  // within the span
      const int own = min(max(warp_id(), begin), end - 1) - begin;  // a warp whose page is not seen points at the nearest that is
      const bool is_seen = own + begin == warp_id(), is_cached = is_seen && own < item.cached_pages();
      const Slot mine = slot.after<WARPS * PAGE_SLOTS>(own * PAGE_SLOTS);
      Entries entries;
      find_entries(entries, item.plan(), (item.first_page() + own) * PAGE, mine);
      slot = slot.after<WARPS * PAGE_SLOTS>(item.cached_pages() * PAGE_SLOTS);

      const int vectors = Vector::count(item);
#pragma unroll 1
      for (int done = 0; done < vectors; done += WARPS) {
        const Vector vector(phase, item, done + warp_id());
        if (number == attention_rank() && done == 0 && !await_inputs()) return false;
        vector.prepare(args);
      }
      compute_sync();
      Sums sums;
#pragma unroll 1
      for (int done = AT_ONCE == WARPS ? 0 : begin / AT_ONCE * AT_ONCE; done < (AT_ONCE == WARPS ? 1 : end); done += AT_ONCE) {
        const bool is_in_round = AT_ONCE == WARPS || warp_id() / AT_ONCE * AT_ONCE == done;
        if (is_in_round && is_cached) deadline.wait([&] { return mine.is_filled() && (PAGE_SLOTS == 1 || (mine + 1).is_filled()); });
        __syncwarp();
        share_weights(entries, done, is_in_round, is_seen, item.plan().position - (item.span * WARPS + warp_id()) * PAGE, phase.scale, sums.softmax.top);
        mix_values(sums, done, end);
        compute_sync();
        for (int i = 0; i < PAGE_SLOTS && is_in_round && is_cached; ++i) (mine + i).release(WARPS);
      }
      finish(args, phase, item, sums);
    }
    return true;
  }
};

// Calls act(Attention<...>()) for the phase's variant.
template <class Act>
__device__ inline auto with_attention(const Phase& phase, Act act) {
  return phase.variant() ? act(Attention<Heads<VARIANTS - 1>>()) : act(Attention<Heads<0>>());
}
