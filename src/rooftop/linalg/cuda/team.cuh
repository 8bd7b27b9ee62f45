// The one exchange that a column of a panel costs: sums over all rows, and the pivot row, for every thread.
//
// A team is the blocks that share a panel. They post to a mailbox in L2, each 32 bits in one word with the
// exchange's number, so that there is no flag to wait for and no fence. A block cannot get two exchanges
// ahead of another, so two sets of slots are enough.
#pragma once
#include "tile.cuh"

constexpr int ADDERS = THREADS / COLUMNS;  // of each column, and each adds GROUPS parts
constexpr int PARTS_PITCH = ROW_LANES | PACK;  // free of bank conflicts
constexpr u64 TIMEOUT_NS = 20'000'000'000;
static_assert(ADDERS >= 1 && ADDERS <= 32);

struct alignas(2 * ITEMSIZE) Total {
  Real sum, pivot;
};

struct alignas(16) Exchange {
  Real parts[COLUMNS][PARTS_PITCH];
  Real pivot_row[COLUMNS];
  Total totals[COLUMNS];
};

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

struct Team {
  Letter* mailbox;  // [2][size + 1][COLUMNS]: each member's sums, then the pivot row
  int size, member;
  u32 number;
  bool gave_up;

  template <int FIRST_GROUP>
  __device__ void add_up(Exchange& exchange, const Real (&sums)[GROUPS]) {
#pragma unroll
    for (int g = FIRST_GROUP; g < GROUPS; ++g) exchange.parts[column_in(g)][row_lane()] = sums[g];
    __syncthreads();

    const int column = threadIdx.x / ADDERS, adder = threadIdx.x % ADDERS;
    constexpr int WIDTH = GROUPS < PACK ? GROUPS : PACK;
    Total total = {0, exchange.pivot_row[column]};
#pragma unroll
    for (int i = 0; i < GROUPS; i += WIDTH) {
      const Reals<WIDTH> parts = reals_at<WIDTH>(&exchange.parts[column][adder * GROUPS + i]);
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) total.sum += parts.at[k];
    }
    total.sum = lanes_sum<ADDERS>(total.sum);
    if constexpr (TEAMED) {
      ++number;
      if (column >= 8 * FIRST_GROUP) total = swap(total, column, adder);
      total.sum = lanes_sum<ADDERS>(total.sum);
    }
    if (adder == 0) exchange.totals[column] = total;
    __syncthreads();
  }

  // Posts this block's total, and collects this adder's share of the team's.
  __device__ Total swap(Total own, int column, int adder) {
    Letter* const slots = mailbox + number % 2 * (size + 1) * COLUMNS + column;
    if (adder == 0) slots[member * COLUMNS].post(Letter::of(own.sum, number));
    if (adder == 0 && member == 0) slots[size * COLUMNS].post(Letter::of(own.pivot, number));

    for (u64 deadline = 0, tries = 1; !gave_up; ++tries) {
      const Letter pivot = slots[size * COLUMNS].collect();
      Real sum = 0;
      u32 stale = 0;
      for (int first = adder; first < size; first += 4 * ADDERS) {
        Letter letters[4];  // in flight together
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int other = first + i * ADDERS;
          letters[i] = other < size ? slots[other * COLUMNS].collect() : Letter::of(0, number);
        }
#pragma unroll
        for (const Letter& letter : letters) sum += letter.value(), stale |= letter.differs_from(number);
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
