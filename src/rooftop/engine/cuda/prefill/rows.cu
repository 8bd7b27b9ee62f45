// What a pass does to whole rows between its products. A block takes a row, unless it says otherwise.
#include "common/pairing.cuh"
#include "common/router.cuh"
#include "prefill/tiles.cuh"

constexpr int THREADS = JOINING_THREADS, MOST_THREADS = 1024;

struct Arguments {
  Matrix table;
  const PassRow* rows;
  const int* sources;     // if set: the row of the residual from which `normalise` makes each
  const float* gain;
  float* residual;        // [rows][hidden_width]
  char* normed;           // swizzled: residual times gain
  float* scales;          // of each row's norm
  float* products;        // [rows][width]
  float* aside;           // likewise
  float* layer_embeddings;  // [rows][layers][layer_embedding_size, padded]
  float2* softmax;        // of each row of logits: the largest, and the log of the mass
  char* taps;             // swizzled: a learned drafter's input
  u32* paged_outputs;
  Paging paging;
  int first_column;       // of a tap

  int* counts;            // rows that chose each expert
  int* choices;           // [rows][chosen][2]: the expert, and the row's rank in it and later its place
  float* weights;         // [rows][chosen]
  char* grouped;          // swizzled: the normed rows by expert
  float* grouped_scales;
  Group* groups;
  int* group_count;

  float epsilon, scale;
  int row_count, capacity, hidden, hidden_width, width, layers, layer_embedding_size;
  int threads, term_count;  // of a norm
  int has_two;              // branches, in a join
  int experts, chosen, sums_chosen, shares_expert, shares_aside, grouped_capacity, group_rows;
};

__device__ inline float2* residual_of(const Arguments& args) { return reinterpret_cast<float2*>(args.residual + u64(blockIdx.x) * args.hidden_width); }

// Such a row chooses no experts.
__device__ inline bool is_unused(const Arguments& args, int row) { return args.rows[row].position == NO_POSITION; }

extern "C" __global__ void __launch_bounds__(THREADS) embed(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  for (int pair = threadIdx.x; pair < args.hidden_width / 2; pair += THREADS)
    residual_of(args)[pair] = embedded(args.table, args.rows[blockIdx.x].token, 2 * pair, args.hidden, args.scale);
}

// A block has a thread for each four columns, or as many as it may.
// `complete(column, residual)` returns their values, which it may first have to finish.
template <class Complete>
__device__ inline void normalise_row(const Arguments& args, Complete complete) {
  if (args.hidden_width <= 4 * THREADS) ptx::invite_next();  // too short to hide a launch; a longer norm would queue behind its copies
  ptx::follow_previous();
  float* const sum_squares = reinterpret_cast<float*>(ptx::dynamic_shared());
  const int row = blockIdx.x, sum_squares_width = ceil_div(args.hidden_width / TILE, 128) * 128;
  float* const residual = args.residual + u64(args.sources ? args.sources[row] : row) * args.hidden_width;
  if (row == 0 && args.counts)  // a router may follow
    for (int expert = threadIdx.x; expert < EXPERT_PLACES; expert += args.threads) args.counts[expert] = 0;
  for (int column = 4 * threadIdx.x; column < sum_squares_width * TILE; column += 4 * args.threads) {
    float half = 0;
    if (column < args.hidden_width) {
      const float4 gain = __ldg(reinterpret_cast<const float4*>(args.gain + column)), x = complete(column, *reinterpret_cast<float4*>(residual + column));
      const float2 first = make_float2(x.x, x.y), second = make_float2(x.z, x.w);
      *reinterpret_cast<uint2*>(args.normed + swizzled_offset(row, column, args.capacity)) =
          make_uint2(times_gain(first, make_float2(gain.x, gain.y)), times_gain(second, make_float2(gain.z, gain.w)));
      half = squares(first) + squares(second);
    }
    const float whole = lanes_sum<2>(half);
    if (lane_id() % 2 == 0) sum_squares[column / TILE] = whole;
  }
  __syncthreads();
  if (warp_id() > 0) return;
  const float scale = rms_scale(lane_sum_squares(sum_squares_width, [&](int i) { return reinterpret_cast<const float4*>(sum_squares)[i]; }), args.hidden, args.epsilon);
  if (lane_id() == 0) args.scales[row] = scale;
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) normalise(const __grid_constant__ Arguments args) {
  normalise_row(args, [](int, const float4& residual) { return residual; });
}

// First adds the terms of the blocks that shared a product's sum, which begin with the residual.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) add_and_normalise(const __grid_constant__ Arguments args) {
  normalise_row(args, [&](int column, float4& residual) {
    if (column >= args.width) return residual;
    float4 terms[WARPS] = {}, x = {};
#pragma unroll
    for (int i = 0; i < WARPS; ++i)
      if (i < args.term_count) terms[i] = *reinterpret_cast<const float4*>(args.products + (i * args.row_count + blockIdx.x) * args.width + column);
#pragma unroll
    for (const float4& term : terms) x = make_float4(x.x + term.x, x.y + term.y, x.z + term.z, x.w + term.w);
    return residual = x;
  });
}

// Adds the experts' weighted products, which have taken the places of their inputs, to four columns of this block's row.
__device__ inline float4 combined(const Arguments& args, int column, float4 start) {
  float2 low = make_float2(start.x, start.y), high = make_float2(start.z, start.w);
#pragma unroll 1
  for (int first = blockIdx.x * args.chosen, end = first + args.chosen; first < end; first += WARPS) {
    uint2 terms[WARPS];
    float weights[WARPS];
#pragma unroll
    for (int i = 0; i < WARPS; ++i) {
      const int at = min(first + i, end - 1);
      terms[i] = *reinterpret_cast<const uint2*>(args.grouped + swizzled_offset(args.choices[2 * at + 1], column, args.grouped_capacity)), weights[i] = args.weights[at];
    }
#pragma unroll
    for (int i = 0; i < WARPS; ++i)
      if (first + i < end) low = weighted_sum(low, weights[i], unpack_bf16(terms[i].x)), high = weighted_sum(high, weights[i], unpack_bf16(terms[i].y));
  }
  if (args.shares_aside) {
    const float* const logit = args.products + blockIdx.x * (ceil_div(args.experts + 1, TILE) * TILE) + args.experts;
    const float* const product = args.aside + u64(blockIdx.x) * args.width + column;
    low = with_shared_expert(low, logit, product), high = with_shared_expert(high, logit, product + 2);
  }
  return make_float4(low.x, low.y, high.x, high.y);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) combine_and_normalise(const __grid_constant__ Arguments args) {
  normalise_row(args, [&](int column, float4& residual) {
    if (column >= args.width || is_unused(args, blockIdx.x)) return residual;
    return residual = combined(args, column, residual);
  });
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) combine_aside(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  if (is_unused(args, blockIdx.x)) return;
  for (int column = 4 * threadIdx.x; column < args.width; column += 4 * args.threads)
    *reinterpret_cast<float4*>(args.aside + u64(blockIdx.x) * args.width + column) = combined(args, column, {});
}

extern "C" __global__ void __launch_bounds__(THREADS) join(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  float *const branch = args.products + u64(blockIdx.x) * args.width, *const of_warps = reinterpret_cast<float*>(ptx::dynamic_shared());
  const auto sync = [] { __syncthreads(); };
  if (args.has_two) add_branches(branch, args.aside + u64(blockIdx.x) * args.width, args.gain, args.hidden, args.epsilon, of_warps + WARPS, sync);
  const Join joined(branch, args.gain, args.hidden, args.epsilon, of_warps, sync);
  for (int pair = threadIdx.x; pair < args.hidden_width / 2; pair += THREADS) residual_of(args)[pair] = joined(residual_of(args)[pair], 2 * pair);
}

extern "C" __global__ void __launch_bounds__(THREADS) embed_for_layers(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  for (int layer = warp_id(); layer < args.layers; layer += WARPS)
    embed_for_layer(args.layer_embeddings + u64(blockIdx.x * args.layers + layer) * (ceil_div(args.layer_embedding_size, STRIP) * STRIP), args.products + u64(blockIdx.x) * args.width,
                    args.gain, args.table, args.scale, args.rows[blockIdx.x].token, layer, args.layer_embedding_size, args.epsilon);
}

extern "C" __global__ void __launch_bounds__(THREADS) clear_residual(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  for (int pair = threadIdx.x; pair < args.hidden_width / 2; pair += THREADS) residual_of(args)[pair] = {};
}

__device__ inline auto into_taps(const Arguments& args, int first_column) {
  return [=, &args](int column, u32 pair) { *reinterpret_cast<u32*>(args.taps + swizzled_offset(blockIdx.x, first_column + column, args.capacity)) = pair; };
}

extern "C" __global__ void __launch_bounds__(THREADS) tap(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  for (int pair = threadIdx.x; pair < args.hidden / 2; pair += THREADS) into_taps(args, args.first_column)(2 * pair, ptx::pack_bf16(residual_of(args)[pair].x, residual_of(args)[pair].y));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) pair(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const int row = blockIdx.x;
  const PassRow own = args.rows[row];
  if (own.position == NO_POSITION) return;
  const auto is_of_sequence = [&](int other) { return u32(other) < args.row_count && args.rows[other].pages == own.pages && !is_unused(args, other); };
  const auto residual = [&](int of_row) { return args.residual + u64(of_row) * args.hidden_width; };
  const auto pairing = pairing_of(args.gain, args.hidden, args.epsilon, reinterpret_cast<float*>(ptx::dynamic_shared()), [] { __syncthreads(); });
  pairing.embedding(args.table, own.token, args.scale, into_taps(args, 0));
  const bool is_first = !is_of_sequence(row - 1);
  if (is_first) pairing.recall(args.paged_outputs, own.position ? args.paging.page(own.pages, own.position - 1) : -1, into_taps(args, args.hidden));
  else pairing.output(residual(row - 1), into_taps(args, args.hidden));
  if (!is_first && own.position % args.paging.tokens) return;
  int last = row;
  for (int ahead = 1 + lane_id(); ahead < args.paging.tokens - own.position % args.paging.tokens; ahead += 32) last = is_of_sequence(row + ahead) ? row + ahead : last;
  pairing.leave(args.paged_outputs, args.paging.page(own.pages, own.position), residual(lanes_max(last)));
}

// A warp to a row. The order of an expert's rows is left to chance, since no result depends on it.
extern "C" __global__ void __launch_bounds__(THREADS) route(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const int row = blockIdx.x * WARPS + warp_id();
  if (row >= args.row_count || is_unused(args, row)) return;
  Choice<EXPERT_PLACES / 32>(args.products + u64(row) * args.width, args.experts, args.chosen, args.sums_chosen, args.shares_expert).for_each([&](int k, int expert, float weight) {
    const int at = row * args.chosen + k;
    args.choices[2 * at] = expert, args.choices[2 * at + 1] = atomicAdd(args.counts + expert, 1), args.weights[at] = args.gain ? weight * __ldg(args.gain + expert) : weight;
  });
}

// Copies the normed row to each of its experts. Block 0 also lists the groups.
extern "C" __global__ void __launch_bounds__(THREADS) gather(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  int* const starts = reinterpret_cast<int*>(ptx::dynamic_shared());
  int* const places = starts + EXPERT_PLACES;
  const int row = blockIdx.x, chosen = is_unused(args, row) ? 0 : args.chosen;
  if (warp_id() == 0) {
    int rows_before = 0, groups_before = 0;
    for (int expert = lane_id(); expert < ceil_div(args.experts, 32) * 32; expert += 32) {
      const int count = expert < args.experts ? __ldcg(args.counts + expert) : 0, room = ceil_div(count, 8) * 8, groups = ceil_div(count, args.group_rows);
      const int end = rows_before + lanes_running_sum(room), start = end - room, end_group = groups_before + lanes_running_sum(groups);
      starts[expert] = start;
      for (int i = 0; row == 0 && i < groups; ++i) args.groups[end_group - groups + i] = {expert, start + i * args.group_rows, start + count};
      rows_before = __shfl_sync(ALL_LANES, end, 31), groups_before = __shfl_sync(ALL_LANES, end_group, 31);
    }
    if (row == 0 && lane_id() == 0) *args.group_count = groups_before;
    __syncwarp();
    for (int k = lane_id(); k < chosen; k += 32) {
      int* const choice = args.choices + 2 * (row * args.chosen + k);
      places[k] = choice[1] += starts[choice[0]];
      args.grouped_scales[places[k]] = args.scales[row];
    }
  }
  __syncthreads();
  for (int column = threadIdx.x * TILE; column < args.hidden_width; column += THREADS * TILE) {
    const uint4 tile = *reinterpret_cast<const uint4*>(args.normed + swizzled_offset(row, column, args.capacity));
    for (int k = 0; k < chosen; ++k) *reinterpret_cast<uint4*>(args.grouped + swizzled_offset(places[k], column, args.grouped_capacity)) = tile;
  }
}

// The products are logits, and the scale is an inverse temperature.
extern "C" __global__ void __launch_bounds__(THREADS) sum_softmax(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  u64 (&of_warps)[2][WARPS] = *reinterpret_cast<u64(*)[2][WARPS]>(ptx::dynamic_shared());
  const float* const logits = args.products + u64(blockIdx.x) * args.width;
  const auto collect = [&](int turn, u64 of_warp) {
    if (lane_id() == 0) of_warps[turn][warp_id()] = of_warp;
    __syncthreads();
    return lane_id() < WARPS ? of_warps[turn][lane_id()] : 0;
  };
  u64 best = 0, mass = 0;
#pragma unroll 16
  for (int token = threadIdx.x; token < args.width; token += THREADS) best = max(best, argmax_key(__ldcg(logits + token), token));
  const float top = value_of(lanes_max(collect(0, lanes_max(best))));
#pragma unroll 16
  for (int token = threadIdx.x; token < args.width; token += THREADS) mass += mass_of((__ldcg(logits + token) - top) * args.scale);
  mass = lanes_sum(collect(1, lanes_sum(mass)));
  if (threadIdx.x == 0) args.softmax[blockIdx.x] = make_float2(is_finite(top) ? top : __uint_as_float(~0u), log_of_mass(mass));
}
