// How the input and the weights of gemm.cu pass through shared memory. gemm_stages.py lays it out.
//
// Small pieces have one ring, whose stage is a strip of both, since every barrier costs them time.
// Large ones have room for hardly two of those. So the weights have a ring of their own, and the input goes by half strips.
#pragma once
#include "common/fetch.cuh"
#include "prefill/gemm_outputs.cuh"

using F = Format<0>;
constexpr int UNIT_BYTES = F::UNIT_BYTES;
constexpr int BLOCKS = PORTABLE ? 1 : 2;          // of a cluster
constexpr int INPUT_HALVES = RINGS == 1 ? 2 : 1;  // of a stage
constexpr int TILES = 16, HALF = STRIP / 2, CONSUMERS = 256;

__device__ inline u32 cluster_rank() { return blockIdx.x % BLOCKS; }

// The addresses only ever move by an addition, since a multiplying warp has no other to hide its arithmetic behind.
template <int RING>
struct Stage {
  u32 start = uniform(ptx::shared_address(ptx::dynamic_shared()));
  u32 input, units, filled, lap = 0;

  __device__ explicit Stage(const Arguments& args) { rewind(args); }
  __device__ void rewind(const Arguments& args) { input = start, units = start + args.units, filled = start + args.barriers[RING]; }
  __device__ u32 drained() const { return filled + 8; }
  __device__ void await() const { ptx::mbarrier_wait_or_trap(filled, lap), __syncwarp(); }
  __device__ void await_readers() const { ptx::mbarrier_wait_or_trap(drained(), lap ^ 1), __syncwarp(); }

  __device__ void advance(const Arguments& args) {
    input += INPUT_HALVES * 128 * args.tokens, units += TILES * UNIT_STRIDE, filled += 16;
    if (filled == start + args.barriers[RING + 1]) rewind(args), lap ^= 1;
  }
};

using InputStage = Stage<0>;
using WeightStage = Stage<RINGS - 1>;

// One warp loads the input, and two the weights.
__device__ inline void init_stages(const Arguments& args) {
  const int at = args.barriers[0] + 16 * threadIdx.x;
  if (at >= args.barriers[RINGS]) return;
  const bool has_input = at < args.barriers[1], has_weights = at >= args.barriers[RINGS - 1];
  const u32 filled = ptx::shared_address(ptx::dynamic_shared()) + at;
  ptx::mbarrier_init(filled, (has_input + 2 * has_weights) * FETCHING_LANES);
  ptx::mbarrier_init(filled + 8, has_weights * CONSUMERS + has_input * (BLOCKS - has_weights) * CONSUMERS / 32);
}

// A multiplying warp's way through the stages. It calls these in their order for each strip. The weights are half a
// strip ahead of the input, and after a piece's last strip they stay until `end_piece`: any will do there.
struct Reader {
  WeightStage weights;
  InputStage input;
  u32 owed = 0;  // with one ring, the barrier of the stage that the weights have left

  __device__ explicit Reader(const Arguments& args) : weights(args), input(args) {}

  __device__ u32 first_half() {
    if constexpr (RINGS == 2) input.await();
    return RINGS == 2 ? input.input : weights.input;
  }

  __device__ void leave_weights(bool is_last) const {
    if (RINGS == 2 && !is_last) ptx::mbarrier_arrive(weights.drained(), 1);
  }

  __device__ u32 second_half(const Arguments& args, bool is_last) {
    const u32 beside_first = weights.input + 128 * args.tokens;
    if constexpr (RINGS == 2) release_input(args);
    else owed = weights.drained();
    if (!is_last) weights.advance(args);
    if constexpr (RINGS == 1) return weights.await(), beside_first;
    if (!(ptx::mbarrier_try_wait(input.filled, input.lap) & ptx::mbarrier_try_wait(weights.filled, weights.lap)))  // both in one trip
      ptx::mbarrier_wait_or_trap(input.filled, input.lap), ptx::mbarrier_wait_or_trap(weights.filled, weights.lap);
    __syncwarp();
    return input.input;
  }

  // The blocks of a cluster write input to each other, so each must hear from both.
  __device__ void release_input(const Arguments& args) {
    if constexpr (RINGS == 2) return ptx::mbarrier_arrive_in(lane_id() % BLOCKS, input.drained(), lane_id() < BLOCKS), input.advance(args);
    ptx::mbarrier_arrive(owed, 1);
    if constexpr (!PORTABLE) ptx::mbarrier_arrive_in(cluster_rank() ^ 1, owed, ptx::elect_one());
  }

  __device__ void end_piece(const Arguments& args) {
    leave_weights(false), weights.advance(args);
  }
};
