// Attention over paged KV, with the query and key norms and RoPE in front of it.
//
// An item of work is one row, one span, and up to eight query heads of one KV head. Each warp takes a page.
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
  static constexpr int AT_ONCE = SLOTS / PAGE_SLOTS < WARPS ? SLOTS / PAGE_SLOTS : WARPS;  // pages that the ring can hold
  static_assert(SLOT_POSITIONS % 8 == 0 && AT_ONCE >= 1);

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
      const int position = min(first + j * 16 + lane_id() / 16 * 8 + lane_id() % 8, plan.position);
      const u32 fresh = ptx::shared_address(scratch().fresh) + H::entry_offset(u32(position) % SEQUENCE_ROWS), within = u32(position) % PAGE;
      const u32 cached = (PAGE_SLOTS == 1 ? slot : slot + within / SLOT_POSITIONS).data() + H::entry_offset(within % SLOT_POSITIONS);
      entries[j] = ptx::settled((position < plan.first_fresh ? cached : fresh) + lane_id() / 8 % 2 * 128);
    }
  }

  // Leaves this warp's records.
  __device__ static void attend_page(const Entries& entries, int ahead, float scale) {
    const int quad = lane_id() / 4, member = lane_id() % 4;
    const u32* query = scratch().queries[min(quad, TEAM - 1)] + member;
    u32 weights[PAGE / 8];
    const Softmax softmax = weigh_page<H>(entries, [&](int i) { return query[4 * i]; }, ahead, scale, weights);
    auto& parts = scratch().parts[warp_id()];
    mix_page<H>(entries, weights, [&](int i, int d, float value) {
      if (member * 2 + i < TEAM) parts[member * 2 + i][d * 8 + quad] = value;
    });
    if (member == 0 && quad < TEAM) *reinterpret_cast<Softmax*>(parts[quad] + H::WIDTH) = softmax;
  }

  __device__ static void store_attended(const Phase& phase, const Item& item, int head, int dimension, const Part& part) {
    constexpr int COLUMNS = ceil_div(H::QUERIES * H::WIDTH, STRIP) * STRIP;
    *reinterpret_cast<uint2*>(phase.rows + item.row * COLUMNS + (item.team * TEAM + head) * H::WIDTH + dimension) = part.attended();
  }

  // Folds the item's pages. Of a row's several spans, whichever finishes last folds them all.
  __device__ static void merge(const Arguments& args, const Phase& phase, const Item& item) {
    constexpr int QUADS = H::WIDTH / 4, RECORDS = TEAM * PART_WIDTH;
    const int position = item.plan().position, spans = H::spans_of(position), pages = item.pages();
    float* records = args.span_parts + u64(shared().first_item[H::NUMBER][item.row] + item.team) * RECORDS;

    for (int i = threadIdx.x; i < TEAM * QUADS; i += COMPUTE_THREADS) {
      const int head = i / QUADS, dimension = i % QUADS * 4;
      const Part part = fold_parts<H>(scratch().parts[0][head], RECORDS, pages, dimension);
      if (spans == 1) {
        store_attended(phase, item, head, dimension, part);
      } else {
        float* record = records + (item.span - H::first_span(position)) * (TEAMS * RECORDS) + head * PART_WIDTH;
        *reinterpret_cast<float4*>(record + dimension) = part.values;
        if (dimension == 0) *reinterpret_cast<Softmax*>(record + H::WIDTH) = part.softmax;
      }
    }
    if (spans == 1) return;

    compute_sync();
    u32* ticket = args.span_tickets + item.row * TEAMS + item.team;
    if (!compute_any(threadIdx.x == 0 && ptx::add_acquire_release(ticket, 1) == spans - 1)) return;
    if (threadIdx.x == 0) *ticket = 0;
    for (int i = threadIdx.x; i < TEAM * QUADS; i += COMPUTE_THREADS) {
      const int head = i / QUADS, dimension = i % QUADS * 4;
      store_attended(phase, item, head, dimension, fold_parts<H>(records + head * PART_WIDTH, TEAMS * RECORDS, spans, dimension));
    }
  }

  __device__ static bool run(const Arguments& args, const Phase& phase, Slot& slot, Deadline deadline) {
    for (int number = attention_rank(); number < attention_items(H::NUMBER); number += gridDim.x) {
      const Item item(number);
      const int first = (item.first_page() + warp_id()) * PAGE, pages = item.pages();
      const bool is_cached = warp_id() < item.cached_pages();
      const Slot mine = slot.after<WARPS * PAGE_SLOTS>(warp_id() * PAGE_SLOTS);
      Entries entries;
      find_entries(entries, item.plan(), first, mine);
      slot = slot.after<WARPS * PAGE_SLOTS>(item.cached_pages() * PAGE_SLOTS);

      const int vectors = Vector::count(item);
#pragma unroll 1
      for (int done = 0; done < vectors; done += WARPS) {
        const Vector vector(phase, item, done + warp_id());
        if (number == attention_rank() && done == 0 && !await_inputs()) return false;
        vector.prepare(args);
      }
      compute_sync();
#pragma unroll 1
      for (int done = 0; done < (AT_ONCE == WARPS ? 1 : pages); done += AT_ONCE) {
        if (warp_id() >= done && warp_id() < min(pages, done + AT_ONCE)) {
          if (is_cached) deadline.wait([&] { return mine.is_filled() && (PAGE_SLOTS == 1 || (mine + 1).is_filled()); });
          __syncwarp();
          attend_page(entries, item.plan().position - first, phase.scale);
          for (int i = 0; i < PAGE_SLOTS && is_cached; ++i) (mine + i).release(WARPS);
        }
        compute_sync();
      }
      merge(args, phase, item);
    }
    return true;
  }
};

// Calls act(Attention<...>()) for the phase's variant.
template <class Act>
__device__ inline auto with_attention(const Phase& phase, Act act) {
  return phase.variant() ? act(Attention<Heads<VARIANTS - 1>>()) : act(Attention<Heads<0>>());
}
