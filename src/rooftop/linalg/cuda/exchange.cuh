// The one exchange that a column of a panel costs: sums over all rows, and the pivot row, for every thread.
//
// A few lanes add up each column's parts within a block. In a team they swap these sums with the other blocks, and add again.
#pragma once
#include "teams.cuh"

// A thread's columns have neighbouring slots.
__device__ inline int slot_of(int column) { return column % 8 * GROUPS + column / 8; }

struct alignas(16) Exchange {
  static constexpr int PITCH = ROW_LANES | PACK, QUAD_PITCH = GROUPS * PITCH | 4;  // free of bank conflicts

  Real parts[8 * QUAD_PITCH], pivot_row[COLUMNS];
  Real sums[COLUMNS], pivots[COLUMNS];  // the results

  __device__ void set_pivot(int group, Real entry) { pivot_row[quad_id() * GROUPS + group] = entry; }

  template <int FIRST_GROUP, class Team>
  __device__ void add_up(Team& team, const Real (&own)[GROUPS]) {
#pragma unroll
    for (int g = FIRST_GROUP; g < GROUPS; ++g) parts[quad_id() * QUAD_PITCH + g * PITCH + row_lane()] = own[g];
    __syncthreads();
    const Total total = team.template add_up<FIRST_GROUP>(block_sum(), pivot_row);
    if (adder_id() == 0) sums[slot_id()] = total.sum, pivots[slot_id()] = total.pivot;
    __syncthreads();
  }

  // That of the thread's slot.
  __device__ Real block_sum() {
    constexpr int WIDTH = GROUPS < 2 * PACK ? GROUPS : 2 * PACK;
    Real* const own = parts + slot_id() / GROUPS * QUAD_PITCH + slot_id() % GROUPS * PITCH + adder_id() * WIDTH;
    Real sum = sum_of(reals_at<WIDTH>(own));
    if constexpr (WIDTH < GROUPS) sum += sum_of(reals_at<WIDTH>(own + WIDTH * ADDERS));
    return lanes_sum<ADDERS>(sum);
  }
};
