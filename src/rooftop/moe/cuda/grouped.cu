// Grouped GEMMs on Hopper. A block stays on its multiprocessor and takes tile after tile: one warpgroup
// loads, and runs ahead into the next tile while the other two multiply and store 64 rows each.
//
// TRANSPOSED: out[g] = a' b, summed over the group's rows. Otherwise out = a b[g], for each of the group's rows.
// B_ALONG_K: b is contiguous along the sum.
// GATHERED: the operand whose rows are read through `sources`.
// SHARED: the operand that a cluster of two blocks loads once for both.
// PARTS: 2 if half of a tile is the gate and half is up. ACTIVATION makes `out`; KEEPS_PRE also stores the sums.
// PRE_PARTS: if any, this is the activation's backward, which reads so many. INTERLEAVED makes their gradients alternate.
#include "epilogues.cuh"

constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

__device__ inline void start_from_bias(const Arguments& args, const Tile& tile, float (&sums)[128]) {
#pragma unroll
  for (int i = 0; i < 128; ++i) {
    const int column = tile.left + i % PART_SUMS / 4 * 8 + lane_id() % 4 * 2 + i % 2;
    const i64 at = tile.group * args.bias_strides[0] + i / PART_SUMS * args.bias_strides[1] + column * args.bias_strides[2];
    if (i % 4 >= 2) sums[i] = sums[i - 2];
    else if (!BIASED || column >= args.width) sums[i] = 0;
    else sums[i] = BF16 ? unpack_bf16(__ldg(args.bias + at)).x : ptx::unpack_fp16(__ldg(args.bias + at));
  }
}

// Each stage is released a step late, so that the tensor cores always have the next products queued.
__device__ inline void multiply(int half, int steps, Stage& stage, float (&sums)[128]) {
  constexpr int A_STEP = TRANSPOSED ? 16 * 128 : 32, B_STEP = B_ALONG_K ? 32 : 16 * 128;
  const bool is_first = stage.count == 0;
  ptx::pin(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++stage.count) {
    stage.wait_until_filled();
    if constexpr (GATHERED != NEITHER) ptx::fence_shared_for_async();
    const u64 a = ptx::describe_operand(stage.box(half), BOX_BYTES), b = ptx::describe_operand(stage.box(2), BOX_BYTES);
    ptx::begin_products();
#pragma unroll
    for (int k = 0; k < BOX / 16; ++k)
      ptx::warpgroup_mma<BF16, !TRANSPOSED, B_ALONG_K>(sums, a + k * A_STEP / 16, b + k * B_STEP / 16, BIASED || k > 0 || step > 0);
    ptx::end_products();
    ptx::wait_products<1>();
    if (step > 0) Stage{stage.count - 1}.release();
    else if (PRE_PARTS && !is_first) release_stored<0>(stage);
  }
  ptx::wait_products<0>();
  ptx::pin(sums);
  if (steps > 0) Stage{stage.count - 1}.release();
}

__device__ inline void consume(const Arguments& args, int warp) {
  Schedule schedule;
  Stage stage;
  Writer writer(warp);
  float sums[128] = {};
  for (Tile tile; schedule.next(args, tile);) {
    if (BIASED || (TRANSPOSED && tile.steps == 0)) start_from_bias(args, tile, sums);
    const float2 scales = PRE_PARTS ? scales_of(args, tile, warp) : make_float2(0, 0);
    // Even with no rows. Blocks whose tiles all take the same time stay in step, and so share what the L2 holds.
    multiply(warp / 4, tile.steps, stage, sums);
    if constexpr (PRE_PARTS > 0) store_gradients(args, tile, warp, stage, sums, scales);
    else store_activation(args, tile, warp, writer, sums);
  }
  if (lane_id() == 0) ptx::wait_box_stores<0>();
}

extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(384, 1) grouped(const __grid_constant__ Arguments args) {
  if (threadIdx.x == 0) init_stages();
  ptx::cluster_barrier();
  const int warp = __shfl_sync(ALL_LANES, warp_id(), 0);  // tells the compiler that no warp diverges here
  if (warp < 4) {
    ptx::give_up_registers<PRODUCER_REGISTERS>();
    produce(args);
  } else {
    ptx::take_registers<CONSUMER_REGISTERS>();
    consume(args, warp - 4);
  }
  if constexpr (BLOCKS > 1) ptx::cluster_barrier();  // the other block may still signal to this one
}
