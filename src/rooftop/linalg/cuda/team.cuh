// The one exchange that a column of a panel costs: sums over all rows, and the pivot row, for every thread.
//
// A team is the blocks that share a panel. They post to a mailbox in L2, each value in one word with the
// exchange's number, so that there is no flag to wait for and no fence. A block cannot get two exchanges
// ahead of another, so two sets of slots are enough.
#pragma once
#include "tile.cuh"

constexpr int ADDERS = THREADS / COLUMNS;  // of each column, and each adds GROUPS parts
constexpr int PARTS_PITCH = ROW_LANES | 4;  // free of bank conflicts
constexpr u64 TIMEOUT_NS = 20'000'000'000;
static_assert(ADDERS >= 1 && ADDERS <= 32);

struct alignas(8) Total {
  float sum, pivot;
};

struct alignas(16) Exchange {
  float parts[COLUMNS][PARTS_PITCH];
  float pivot_row[COLUMNS];
  Total totals[COLUMNS];
};

struct Team {
  u64* mailbox;  // [2][size + 1][COLUMNS]: each member's sums, then the pivot row
  int size, member;
  u32 number;
  bool gave_up;

  template <int FIRST_GROUP>
  __device__ void add_up(Exchange& exchange, const float (&sums)[GROUPS]) {
#pragma unroll
    for (int g = FIRST_GROUP; g < GROUPS; ++g) exchange.parts[column_in(g)][row_lane()] = sums[g];
    __syncthreads();

    const int column = threadIdx.x / ADDERS, adder = threadIdx.x % ADDERS;
    constexpr int WIDTH = GROUPS < 4 ? GROUPS : 4;
    Total total = {0, exchange.pivot_row[column]};
#pragma unroll
    for (int i = 0; i < GROUPS; i += WIDTH) {
      const Floats<WIDTH> parts = floats_at<WIDTH>(&exchange.parts[column][adder * GROUPS + i]);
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
    u64* const slots = mailbox + number % 2 * (size + 1) * COLUMNS + column;
    const u64 stamp = u64(number) << 32;
    if (adder == 0) ptx::store_relaxed(slots + member * COLUMNS, stamp | __float_as_uint(own.sum));
    if (adder == 0 && member == 0) ptx::store_relaxed(slots + size * COLUMNS, stamp | __float_as_uint(own.pivot));

    for (u64 deadline = 0, tries = 1; !gave_up; ++tries) {
      const u64 pivot = ptx::load_relaxed(slots + size * COLUMNS);
      float sum = 0;
      u64 stale = 0;
      for (int first = adder; first < size; first += 4 * ADDERS) {
        u64 words[4];  // in flight together
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int other = first + i * ADDERS;
          words[i] = other < size ? ptx::load_relaxed(slots + other * COLUMNS) : stamp;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sum += __uint_as_float(u32(words[i])), stale |= words[i] ^ stamp;
      }
      if (!((stale | pivot ^ stamp) >> 32)) return {sum, __uint_as_float(u32(pivot))};
      if (tries % 256 == 0) {
        if (!deadline) deadline = ptx::nanoseconds() + TIMEOUT_NS;
        gave_up = ptx::nanoseconds() > deadline;
      }
    }
    const float not_a_number = __uint_as_float(0x7fc00000);  // no host waits to be told, so the result says it
    return {not_a_number, not_a_number};
  }
};
