// Routing within a step. Every block works the rows' choices out for itself, and tells its loader.
//
// The experts that some row chose are the active ones. The first product multiplies all rows by each of them, as if
// they were one tall matrix, and the second goes through them in rising order. A row takes only what it chose.
#pragma once
#include "common/router.cuh"
#include "decode/handover.cuh"
#include "decode/ring.cuh"

// An expert of half a slab would leave half of the warps idle in the second product, so those take the next one.
constexpr bool PAIRS_EXPERTS = EXPERT_COLUMNS == SLAB / 2;
static_assert(!(PAIRS_EXPERTS && EXPERT_BIASES));
constexpr int ROUTER_WIDTH = ceil_div(EXPERTS + SHARES_ASIDE, TILE) * TILE;

// The second product uses the choices of the first, unless that was another launch.
__device__ inline bool routes(const Arguments& args, const Phase& phase) {
  return phase.is_sparse() && (!phase.sums_experts() || !repeats(args));
}

__device__ inline void init_routing() {
  ptx::mbarrier_init(ptx::shared_address(&shared().routing.wanted), FETCHING_LANES);
  ptx::mbarrier_init(ptx::shared_address(&shared().routing.listed), 32);
  shared().routing.turn = 0;
}

// The loader's side. By asking for a list it gives up the one before.
__device__ inline bool await_routing(Loader& loader) {
  loader.flush();
  if (!loader.on_time) return false;
  ptx::mbarrier_arrive(ptx::shared_address(&shared().routing.wanted), 1);
  loader.on_time = loader.deadline.wait([&] { return ptx::mbarrier_try_wait(ptx::shared_address(&shared().routing.listed), loader.routing_turn); });
  loader.routing_turn ^= 1;
  return loader.on_time;
}

__device__ inline void route(const Arguments& args, const Phase& phase, const Handover& handover) {
  const Phase& router = (&phase)[phase.sums_experts() ? -2 : -1];
  Routing& routing = shared().routing;
  const int rows = shared().step.rows;
  const int warp = uniform(warp_id());
#pragma unroll 1
  for (int row = warp; row < rows; row += WARPS) {
    const auto choose = [&] { return Choice<EXPERT_WORDS>(args.products + row * ROUTER_WIDTH, EXPERTS, CHOSEN, SUMS_CHOSEN, SHARES_EXPERT); };
    auto choice = choose();
    if (handover.must_read_again(choice.saw_nan)) choice = choose();
    choice.for_each([&](int k, int expert, float weight) { routing.weights[row][k] = router.has(HAS_FACTORS) ? weight * __ldg(router.gain + expert) : weight; });
#pragma unroll
    for (int i = 0; i < EXPERT_WORDS; ++i)
      if (lane_id() == 0) routing.chosen[row][i] = choice.chosen[i];
  }
  if (rows > 1) compute_sync();
  if (warp == 0) {
    const u32 turn = routing.turn;
    handover.deadline.wait([&] { return ptx::mbarrier_try_wait(ptx::shared_address(&routing.wanted), turn); });
    __syncwarp();
    const int lane = ptx::settled(lane_id());
    int count = 0;
#pragma unroll
    for (int i = 0; i < EXPERT_WORDS; ++i) {
      u32 active = 0;
#pragma unroll 1
      for (int row = 0; row < rows; ++row) active |= routing.chosen[row][i];
      if (active >> lane & 1) routing.active[count + __popc(active & ((1u << lane) - 1))] = 32 * i + lane;
      count += __popc(active);
    }
    if (lane_id() == 0) routing.count = count, routing.turn = turn ^ 1;
    ptx::mbarrier_arrive(ptx::shared_address(&routing.listed), 1);
  }
  compute_sync();
}

// From a tile or a column of the first product, which has EACH for every active expert.
template <u32 EACH>
__device__ inline u32 among_all_experts(u32 place) { return shared().routing.active[place / EACH] * EACH + place % EACH; }

// Adds active expert `number`'s product to a row's sum, if the row chose it. `taken` counts those that it did.
__device__ inline void take_if_chosen(int row, int number, float2 y, float2& sum, int& taken) {
  const Routing& routing = shared().routing;
  const u32 expert = routing.active[number];
  if (routing.chosen[row][expert / 32] >> expert % 32 & 1) sum = weighted_sum(sum, routing.weights[row][taken++], y);
}
