// The kernels that run between prefill's products.
#include "ballot.cuh"
#include "prefill_attention.cuh"

// A block to a row, and a thread to a tile.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) normalise(const __grid_constant__ Arguments args) {
  float* const energy = reinterpret_cast<float*>(ptx::dynamic_shared());
  const int row = blockIdx.x;
  float4* const residual = reinterpret_cast<float4*>(args.residual + u64(row) * HIDDEN_WIDTH);
  if (args.table.data) {
    for (int pair = threadIdx.x; pair < HIDDEN_WIDTH / 2; pair += ROW_THREADS)
      reinterpret_cast<float2*>(residual)[pair] = weight_pair(args.table, args.rows[row].token, 2 * pair, HIDDEN);
    __syncthreads();
  }
  for (int tile = threadIdx.x; tile < ENERGY_WIDTH; tile += ROW_THREADS) {
    u32 normed[4];
    float halves[2] = {};
    if (tile < HIDDEN_WIDTH / TILE) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 x = residual[2 * tile + i], gain = __ldg(reinterpret_cast<const float4*>(args.gain) + 2 * tile + i);
        const float2 first = make_float2(x.x, x.y), second = make_float2(x.z, x.w);
        normed[2 * i] = times_gain(first, make_float2(gain.x, gain.y)), normed[2 * i + 1] = times_gain(second, make_float2(gain.z, gain.w));
        halves[i] = squares(first) + squares(second);
      }
      *reinterpret_cast<uint4*>(args.normed + swizzled_offset(row, tile * TILE, args.capacity)) = make_uint4(normed[0], normed[1], normed[2], normed[3]);
    }
    energy[tile] = halves[0] + halves[1];
  }
  __syncthreads();
  if (warp_id() > 0) return;
  const float scale = rms_scale(lane_energy<ENERGY_WIDTH>([&](int i) { return reinterpret_cast<const float4*>(energy)[i]; }), HIDDEN, args.epsilon);
  if (lane_id() == 0) args.scale[row] = scale;
}

// A warp to each query, key and value of each row. Keys and values go to their pages.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) place_heads(const __grid_constant__ Arguments args) {
  constexpr int HEADS = QKV_WIDTH / HEAD_WIDTH, QUERY_HEADS = GROUP * KV_HEADS;
  const int number = blockIdx.x * (ROW_THREADS / 32) + warp_id(), row = number / HEADS, head = number % HEADS;
  if (row >= args.row_count) return;
  const Row plan = args.rows[row];
  const bool is_query = head < QUERY_HEADS, is_value = head >= QUERY_HEADS + KV_HEADS;
  char* const target = is_query ? reinterpret_cast<char*>(args.queries + (u64(row) * QUERY_WIDTH + head * HEAD_WIDTH) / 2 + lane_id())
                                : args.cache + page_offset(plan.page, head % KV_HEADS) + entry_offset(plan.position % PAGE) + HeadVector::in_entry(is_value);
  HeadVector vector;
  vector.fetch_constants(args.rotary, args.gain, plan.position, is_query);
  vector.convert(args.qkv + u64(number) * HEAD_WIDTH + lane_id() * 2, is_value, args.epsilon,
                 [&](int i, u32 pair) { *reinterpret_cast<u32*>(target + i * (is_query ? 128 : HeadVector::ENTRY_STRIDE)) = pair; });
}

extern "C" __global__ void __launch_bounds__(ATTENTION_THREADS, 1) attend(const __grid_constant__ Arguments args) { attend_tile(args); }

// A block to a row of logits.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) sum_softmax(const __grid_constant__ Arguments args) {
  u64 (&of_warps)[2][32] = *reinterpret_cast<u64(*)[2][32]>(ptx::dynamic_shared());
  const float* const logits = args.logits + u64(blockIdx.x) * VOCABULARY;
  const auto gather = [&](int turn, u64 of_warp) {
    if (lane_id() == 0) of_warps[turn][warp_id()] = of_warp;
    __syncthreads();
    return lane_id() < ROW_THREADS / 32 ? of_warps[turn][lane_id()] : 0;
  };
  u64 best = 0, mass = 0;
#pragma unroll 16
  for (int token = threadIdx.x; token < VOCABULARY; token += ROW_THREADS) best = max(best, ballot_of(__ldg(logits + token), token));
  const float top = value_of(lanes_max(gather(0, lanes_max(best))));
#pragma unroll 16
  for (int token = threadIdx.x; token < VOCABULARY; token += ROW_THREADS) mass += mass_of(__ldg(logits + token) - top);
  mass = lanes_sum(gather(1, lanes_sum(mass)));
  if (threadIdx.x == 0) args.softmax[blockIdx.x] = make_float2(is_finite(top) ? top : __uint_as_float(~0u), log_of_mass(mass));
}
