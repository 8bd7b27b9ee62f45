// Attention over paged KV, with the query and key norms and RoPE in front of it.
//
// An item of work is one row, one KV head and one span. Each warp takes a page.
//
// Cached pages come through the ring, before the query exists. Positions of this very step are not in
// them yet: each item works those out again from the projections, and the last span's item stores its own.
#pragma once
#include "handover.cuh"
#include "heads.cuh"
#include "ring.cuh"

static_assert(PAGE_BYTES <= SLOT_BYTES);

__device__ inline int spans_of(int position) { return position / SPAN + 1; }

struct Item {
  int row, head, span;

  __device__ explicit Item(int number) : row(0) {
    const Step& step = shared().step;
    while (row + 1 < step.rows && step.row[row + 1].first_item <= number) ++row;
    const u32 within = number - step.row[row].first_item;
    head = within % KV_HEADS, span = within / KV_HEADS;
  }

  __device__ const Row& plan() const { return shared().step.row[row]; }
  __device__ int first_fresh() const { return max(plan().first_fresh, span * SPAN); }
  __device__ int cached_pages() const { return max(0, min(WARPS, ceil_div(plan().first_fresh, PAGE) - span * WARPS)); }
  __device__ const char* page(const Phase& phase, int number) const { return phase.matrix.data + page_offset(number, head); }
};

// Counted from the last block, since the products leave those with the least to load.
__device__ inline int attention_rank() { return gridDim.x - 1 - blockIdx.x; }

__device__ inline void load_pages(Loader& loader, const Phase& phase) {
  for (int number = attention_rank(); number < shared().step.attention_items; number += gridDim.x) {
    const Item item(number);
    for (int page = item.span * WARPS, end = page + item.cached_pages(); page < end; ++page)
      loader.load(item.page(phase, __ldg(item.plan().pages + page)), page_bytes(item.plan().first_fresh - page * PAGE));
  }
}

// One of an item's queries, or of its span's fresh keys and values, on its way to shared memory. A warp takes one.
// The constructor needs nothing from the phase before.
class Vector {
  bool exists, is_value;
  int source;             // in the projections
  int target, stride;     // in the attention scratch: this lane's first pair, and from each to the next
  char* entry = nullptr;  // in the cache, if this item stores it
  HeadVector vector;

 public:
  __device__ static int count(const Item& item) {
    return GROUP + 2 * max(0, min(item.plan().position + 1, (item.span + 1) * SPAN) - item.first_fresh());
  }

  __device__ Vector(const Arguments& args, const Phase& phase, const Item& item, int number) {
    const Row& plan = item.plan();
    const bool is_query = number < GROUP;
    exists = number < count(item), is_value = !is_query && (number - GROUP) % 2;
    const int position = is_query ? plan.position : item.first_fresh() + (number - GROUP) / 2;
    const int head = is_query ? item.head * GROUP + number : (GROUP + is_value) * KV_HEADS + item.head;
    const int in_entry = HeadVector::in_entry(is_value);
    const AttentionScratch& scratch = shared().attention;
    source = ptx::settled((item.row + position - plan.position) * QKV_WIDTH + head * HEAD_WIDTH + lane_id() * 2);
    target = ptx::settled(is_query ? reinterpret_cast<const char*>(&scratch.queries[number][lane_id()]) - scratch.fresh
                                   : entry_offset(u32(position) % ROWS) + in_entry);
    stride = is_query ? 128 : HeadVector::ENTRY_STRIDE;
    if (!is_query && position == plan.position)
      entry = const_cast<char*>(item.page(phase, plan.page)) + entry_offset(u32(position) % PAGE) + in_entry;
    if (exists) vector.fetch_constants(args.rotary, phase.gain, position, is_query);
  }

  __device__ void prepare(const Arguments& args) const {
    if (!exists) return;
    vector.convert(args.qkv + source, is_value, args.epsilon, [&](int i, u32 pair) {
      *reinterpret_cast<u32*>(shared().attention.fresh + target + i * stride) = pair;
      if (entry) *reinterpret_cast<u32*>(entry + i * HeadVector::ENTRY_STRIDE) = pair;
    });
  }
};

// Where this lane finds its keys for each 16 positions of the page that starts at `first`: in the cached
// page, or among the fresh ones. Future positions point at the row's own, so that stale memory is never
// read: a zero weight would not cancel a NaN.
struct Entries {
  u32 at[PAGE / 16];

  __device__ Entries(const Row& plan, int first, u32 cached) {
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j) {
      const int position = min(first + j * 16 + lane_id() / 16 * 8 + lane_id() % 8, plan.position);
      const u32 fresh = ptx::shared_address(shared().attention.fresh) + entry_offset(u32(position) % ROWS);
      at[j] = ptx::settled((position < plan.first_fresh ? cached + entry_offset(position - first) : fresh) + lane_id() / 8 % 2 * 128);
    }
  }
};

// One warp's part for the `visible` positions of its page: its weighted values, then its top score and its sum of weights.
__device__ inline void attend_page(const Arguments& args, const Entries& entries, int visible) {
  AttentionScratch& scratch = shared().attention;
  const int quad = lane_id() / 4, member = lane_id() % 4;

#pragma unroll 1
  for (int heads = 0; heads < GROUP; heads += 8) {
    const u32* query = scratch.queries[min(heads + quad, GROUP - 1)] + member;
    float scores[PAGE / 8][4] = {};
#pragma unroll
    for (int d = 0; d < HEAD_WIDTH / 16; ++d) {
      const uint4 q = make_uint4(query[d * 8], 0, query[d * 8 + 4], 0);
#pragma unroll
      for (int j = 0; j < PAGE / 16; ++j) {
        const uint4 keys = ptx::load_matrices(entries.at[j] + d * 256);
        ptx::mma(scores[2 * j], q, keys.x, keys.y);
        ptx::mma(scores[2 * j + 1], q, keys.z, keys.w);
      }
    }

    u32 weights[PAGE / 8];
    const Softmax softmax = weigh(scores, 0, visible, args.score_scale, weights);

    float values[HEAD_WIDTH / 16][4] = {};
#pragma unroll
    for (int j = 0; j < PAGE / 16; ++j)
#pragma unroll
      for (int d = 0; d < HEAD_WIDTH / 16; ++d)
        ptx::mma(values[d], ptx::load_matrices_transposed(entries.at[j] + VALUE_OFFSET + d * 256), weights[2 * j], weights[2 * j + 1]);

    auto& parts = scratch.parts[warp_id()];
    if (member == 0 && heads + quad < GROUP) *reinterpret_cast<Softmax*>(parts[heads + quad] + HEAD_WIDTH) = softmax;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (const int head = heads + member * 2 + i; head < GROUP)
#pragma unroll
        for (int d = 0; d < HEAD_WIDTH / 8; ++d) parts[head][d * 8 + quad] = values[d / 2][d % 2 * 2 + i];
  }
}

// Four dimensions of one head's softmax over some positions.
struct Part {
  float4 values;
  Softmax softmax;

  __device__ void fold(const Part& next) {
    const Fold mix(softmax, next.softmax);
    values = make_float4(mix(values.x, next.values.x), mix(values.y, next.values.y), mix(values.z, next.values.z), mix(values.w, next.values.w));
  }
};

// Folds `count` records that lie `stride` floats apart, with WARPS loads in flight.
__device__ inline Part fold_parts(const float* record, int stride, int count, int dimension) {
  Part folded = {make_float4(0, 0, 0, 0), Softmax::empty()};
  for (; count > 0; count -= WARPS, record += WARPS * stride) {
    Part parts[WARPS];
#pragma unroll
    for (int i = 0; i < WARPS; ++i) {
      const float* from = record + min(i, count - 1) * stride;
      parts[i] = {*reinterpret_cast<const float4*>(from + dimension), *reinterpret_cast<const Softmax*>(from + HEAD_WIDTH)};
      if (i >= count) parts[i].softmax.top = minus_infinity();  // weighs exactly nothing
    }
#pragma unroll
    for (int i = 0; i < WARPS; ++i) folded.fold(parts[i]);
  }
  return folded;
}

__device__ inline void store_attended(const Arguments& args, const Item& item, int head, int dimension, const Part& part) {
  const float4 v = part.values;
  *reinterpret_cast<uint2*>(args.attended + item.row * ATTENDED_WIDTH + (item.head * GROUP + head) * HEAD_WIDTH + dimension) =
      make_uint2(attended_pair(v.x, v.y, part.softmax), attended_pair(v.z, v.w, part.softmax));
}

// Folds the item's pages. Of a row's several spans, whichever finishes last folds them all.
__device__ inline void merge(const Arguments& args, const Item& item) {
  constexpr int QUADS = HEAD_WIDTH / 4, RECORDS = GROUP * PART_WIDTH;
  const Row& plan = item.plan();
  const int spans = spans_of(plan.position), pages = min(WARPS, plan.position / PAGE + 1 - item.span * WARPS);
  float* first_span = args.span_parts + u64(plan.first_item + item.head) * RECORDS;

  for (int i = threadIdx.x; i < GROUP * QUADS; i += COMPUTE_THREADS) {
    const int head = i / QUADS, dimension = i % QUADS * 4;
    const Part part = fold_parts(shared().attention.parts[0][head], RECORDS, pages, dimension);
    if (spans == 1) {
      store_attended(args, item, head, dimension, part);
    } else {
      float* record = first_span + item.span * (KV_HEADS * RECORDS) + head * PART_WIDTH;
      *reinterpret_cast<float4*>(record + dimension) = part.values;
      if (dimension == 0) *reinterpret_cast<Softmax*>(record + HEAD_WIDTH) = part.softmax;
    }
  }
  if (spans == 1) return;

  compute_sync();
  u32* ticket = args.span_tickets + item.row * KV_HEADS + item.head;
  if (!compute_any(threadIdx.x == 0 && ptx::add_acquire_release(ticket, 1) == spans - 1)) return;
  if (threadIdx.x == 0) *ticket = 0;
  for (int i = threadIdx.x; i < GROUP * QUADS; i += COMPUTE_THREADS) {
    const int head = i / QUADS, dimension = i % QUADS * 4;
    store_attended(args, item, head, dimension, fold_parts(first_span + head * PART_WIDTH, KV_HEADS * RECORDS, spans, dimension));
  }
}

__device__ inline bool attention(const Arguments& args, const Phase& phase, Slot& slot, Deadline deadline) {
  for (int number = attention_rank(); number < shared().step.attention_items; number += gridDim.x) {
    const Item item(number);
    const int first = item.span * SPAN + warp_id() * PAGE, visible = item.plan().position + 1 - first;
    const bool is_cached = warp_id() < item.cached_pages();
    const Slot mine = slot + warp_id();
    const Entries entries(item.plan(), first, mine.data());
    slot = slot + item.cached_pages();

    const int vectors = Vector::count(item);
#pragma unroll 1
    for (int done = 0; done < vectors; done += WARPS) {
      const Vector vector(args, phase, item, done + warp_id());
      if (number == attention_rank() && done == 0 && !await_inputs()) return false;
      vector.prepare(args);
    }
    if (is_cached) deadline.wait([&] { return mine.is_filled(); });
    compute_sync();
    if (visible > 0) attend_page(args, entries, visible);
    compute_sync();
    if (is_cached) mine.release(WARPS);
    merge(args, item);
  }
  return true;
}
