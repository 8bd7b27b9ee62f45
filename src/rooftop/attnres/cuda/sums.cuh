// Several sums over a block at once, in a fixed order, for one barrier.
#pragma once
#include "row.cuh"

// Lane i < N gets the warp's sum of values[i]. At each step a lane keeps half of its values and hands the other half to
// its partner, so N sums take about N shuffles where one butterfly each would take 5 N.
template <int N, int DISTANCE = 1>
__device__ inline float scattered_sums(const float (&values)[N]) {
  if constexpr (DISTANCE == 32) {
    static_assert(N == 1);
    return values[0];
  } else {
    const bool is_upper = lane_id() & DISTANCE;
    float kept[(N + 1) / 2];
    EACH(i, (N + 1) / 2) {
      const float lower = values[2 * i], upper = values[2 * i + 1 < N ? 2 * i + 1 : 2 * i];
      kept[i] = (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, DISTANCE);
    }
    return scattered_sums<(N + 1) / 2, 2 * DISTANCE>(kept);
  }
}

__device__ inline float from_lane(int lane, float value) { return __shfl_sync(ALL_LANES, value, lane); }

// Two tables take turns: a warp can be one call ahead of the slowest reader, but not two.
using Table = float[WARPS][32];
using Tables = Table[2];

template <int N>
__device__ inline float sum_of_warps(const Table& table) {
  const int mine = min(lane_id(), N - 1);
  float sum = table[0][mine];
  EACH(w, WARPS - 1) sum += table[w + 1][mine];
  return sum;
}

struct BlockSums {
  Tables& tables;
  int turn = 0;

  // Lane i of every warp gets the block's sum of values[i]. Lanes from N on get the last.
  template <int N>
  __device__ float operator()(const float (&values)[N]) {
    Table& table = tables[turn ^= 1];
    table[warp_id()][lane_id()] = scattered_sums(values);
    __syncthreads();
    return sum_of_warps<N>(table);
  }
};
