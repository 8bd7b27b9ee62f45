// The blocks that share a panel, and how they add up their sums.
//
// A block cannot get two exchanges ahead of another, so two sets of slots are enough.
#pragma once
#include <hopper.cuh>

#include "tile.cuh"

constexpr int ADDERS = THREADS / COLUMNS;  // the neighbouring lanes that share a column's slot
static_assert(ADDERS >= 1 && ADDERS <= 32);

__device__ inline int slot_id() { return threadIdx.x / ADDERS; }
__device__ inline int adder_id() { return threadIdx.x % ADDERS; }

struct Total {
  Real sum, pivot;
};

struct Alone {
  static constexpr int size = 1, member = 0;

  template <int>
  __device__ Total add_up(Real sum, Real* pivot_row) { return {sum, pivot_row[slot_id()]}; }
};

// Each block of a cluster sends its sums to the shared memory of all.
struct Cluster {
  static constexpr int size = CLUSTER;
  struct alignas(16) Inbox {
    Real sums[CLUSTER][COLUMNS], pivots[COLUMNS];
    u64 barrier;
  };
  Inbox* const inboxes;
  const int member = blockIdx.x % CLUSTER;
  u32 turn = 0;

  __device__ explicit Cluster(Inbox* inboxes) : inboxes(inboxes) {
    if (threadIdx.x < 2) ptx::mbarrier_init(ptx::shared_address(&inboxes[threadIdx.x].barrier), 1), ptx::publish_mbarriers();
    ptx::cluster_barrier();
  }

  // A warp has GROUPS slots, and each lane sends 16 bytes of them to one block.
  template <int>
  __device__ Total add_up(Real sum, Real* pivot_row) {
    constexpr int MESSAGES = ceil_div(GROUPS, PACK);
    Inbox& inbox = inboxes[turn % 2];
    const u32 barrier = ptx::shared_address(&inbox.barrier);
    const int block = lane_id() / MESSAGES, first = lane_id() % MESSAGES * PACK, slot = warp_id() * GROUPS + first;
    const auto send = [&](Real* target, const Reals<PACK>& entries, bool condition) {
      ptx::send_words(block, ptx::shared_address(target), reinterpret_cast<const uint4&>(entries), barrier, condition && block < CLUSTER);
    };
    Reals<PACK> sums;
#pragma unroll
    for (int i = 0; i < PACK; ++i) sums.at[i] = __shfl_sync(ALL_LANES, sum, (first + i) * ADDERS);
    const Reals<PACK> pivots = reals_at<PACK>(pivot_row + slot);
    send(&inbox.sums[member][slot], sums, true);
    send(&inbox.pivots[slot], pivots, member == 0);
    if (threadIdx.x == 0) ptx::arrive_and_expect_words(barrier, (CLUSTER + 1) * COLUMNS * ITEMSIZE / 4);
    ptx::mbarrier_wait_or_trap(barrier, turn++ / 2 % 2);

    Reals<CLUSTER> terms;
#pragma unroll
    for (int other = 0; other < CLUSTER; ++other) terms.at[other] = inbox.sums[other][slot_id()];
    return {sum_of(terms), inbox.pivots[slot_id()]};
  }
};

// Each 32 bits of a value go in one word with the exchange's number, so that there is no flag to wait for and no fence.
struct Letter {
  u64 words[1 + DOUBLE];

  __device__ static Letter of(Real value, u32 number) {
    const u64 bits = DOUBLE ? __double_as_longlong(value) : __float_as_uint(value);
    Letter letter;
#pragma unroll
    for (int i = 0; i <= DOUBLE; ++i) letter.words[i] = u64(number) << 32 | u32(bits >> 32 * i);
    return letter;
  }

  __device__ Real value() const { return DOUBLE ? Real(__longlong_as_double(words[DOUBLE] << 32 | u32(words[0]))) : Real(__uint_as_float(words[0])); }
  __device__ u32 differs_from(u32 number) const { return u32(words[0] >> 32) ^ number | u32(words[DOUBLE] >> 32) ^ number; }

  __device__ void post(const Letter& letter) {
#pragma unroll
    for (int i = 0; i <= DOUBLE; ++i) ptx::store_relaxed(words + i, letter.words[i]);
  }

  __device__ Letter collect() const {
    Letter letter;
#pragma unroll
    for (int i = 0; i <= DOUBLE; ++i) letter.words[i] = ptx::load_relaxed(words + i);
    return letter;
  }
};

// Any number of blocks, on any card, post their sums to a mailbox in L2.
struct Mailbox {
  static constexpr u64 TIMEOUT_NS = 20'000'000'000;
  Letter* letters;  // [2][size + 1][COLUMNS]: each member's sums, then the pivot row
  int size, member;
  u32 number;
  bool gave_up;

  template <int FIRST_GROUP>
  __device__ Total add_up(Real sum, Real* pivot_row) {
    ++number;
    Total total = {sum, pivot_row[slot_id()]};
    if (slot_id() % GROUPS >= FIRST_GROUP) total = swap(total, slot_id(), adder_id());
    return {lanes_sum<ADDERS>(total.sum), total.pivot};
  }

  // Posts this block's total, and collects this adder's share of the team's.
  __device__ Total swap(Total own, int slot, int adder) {
    Letter* const slots = letters + number % 2 * (size + 1) * COLUMNS + slot;
    if (adder == 0) slots[member * COLUMNS].post(Letter::of(own.sum, number));
    if (adder == 0 && member == 0) slots[size * COLUMNS].post(Letter::of(own.pivot, number));

    for (u64 deadline = 0, tries = 1; !gave_up; ++tries) {
      const Letter pivot = slots[size * COLUMNS].collect();
      Real sum = 0;
      u32 stale = 0;
      for (int first = adder; first < size; first += 4 * ADDERS) {
        Letter others[4];  // in flight together
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int other = first + i * ADDERS;
          others[i] = other < size ? slots[other * COLUMNS].collect() : Letter::of(0, number);
        }
#pragma unroll
        for (const Letter& letter : others) sum += letter.value(), stale |= letter.differs_from(number);
      }
      if (!(stale | pivot.differs_from(number))) return {sum, pivot.value()};
      if (tries % 256 == 0) {
        if (!deadline) deadline = ptx::nanoseconds() + TIMEOUT_NS;
        gave_up = ptx::nanoseconds() > deadline;
      }
    }
    return {not_a_number(), not_a_number()};  // no host waits to be told, so the result says it
  }
};
