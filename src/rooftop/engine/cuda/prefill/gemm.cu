// A pass's product of many rows with a matrix, in the order of multiply.cuh: strip s belongs to segment
// s % WARPS, a segment is one chain from zero, and the segments are added in order.
//
// A block takes 128 of the matrix's rows and up to `tokens` input rows. The weights are the first operand and go
// through registers, where they are unpacked. A lane holds two neighbouring outputs, as in decoding.
// On Hopper two blocks load the input once for both, which spares the L2.
//
// Where few rows and a narrow matrix would leave blocks idle, they share the segments out, and the next kernel adds them.
#include <hopper.cuh>
#include "common/fetch.cuh"
#include "prefill/gemm_outputs.cuh"

using F = Format<0>;
constexpr int UNIT_BYTES = F::UNIT_BYTES, UNIT_STRIDE = ceil_div(UNIT_BYTES, 32) * 32;  // a copy to half a sector is a third slower
constexpr int SUMS = MOST_TOKENS / 2;                                                   // of a lane
constexpr int BLOCKS = PORTABLE ? 1 : 2;                                                // of a cluster
constexpr int TILES = 16, HALF = STRIP / 2, CONSUMERS = 256;

__device__ inline u32 cluster_rank() { return blockIdx.x % BLOCKS; }

// Shared memory holds the stages' inputs, and then each one's units with its two barriers. The addresses only ever
// move by an addition, since a multiplying warp has no other to hide its arithmetic behind.
struct Stage {
  static constexpr int BARRIERS = TILES * UNIT_STRIDE, STRIDE = BARRIERS + 32;
  u32 first_input, first_units;  // addresses
  u32 input, units, lap = 0;

  __device__ explicit Stage(const Arguments& args)
      : first_input(uniform(ptx::shared_address(ptx::dynamic_shared()))), first_units(first_input + args.stages * args.tokens * 256), input(first_input), units(first_units) {}

  __device__ u32 half(const Arguments& args, int which) const { return input + which * args.tokens * 128; }
  __device__ u32 filled() const { return units + BARRIERS; }
  __device__ u32 drained() const { return filled() + 8; }
  __device__ void await() const { ptx::mbarrier_wait_or_trap(filled(), lap), __syncwarp(); }

  __device__ void advance(const Arguments& args) {
    input += args.tokens * 256, units += STRIDE;
    if (input == first_units) input = first_input, units = first_units, lap ^= 1;
  }

  // The blocks of a cluster write to each other, so each must hear from both.
  __device__ void release() const {
    ptx::mbarrier_arrive(drained(), 1);
    if constexpr (!PORTABLE) ptx::mbarrier_arrive_in(cluster_rank() ^ 1, drained(), ptx::elect_one());
  }
};

// What a block does at a time.
struct Piece {
  Group rows;
  int first_tile;  // within their expert
  int first_segment, end_segment;
};

// Clusters that run together share their weights, or read neighbouring ones. They take turns at the last rows, which may be fewer.
// Only the first of the blocks that share a sum can add its segments up, since the order is fixed.
template <class Visit>
__device__ inline void for_each_piece(const Arguments& args, Visit visit) {
  const u32 down = ceil_div(args.expert_tiles, BLOCKS * TILES), across = args.groups ? uniform(__ldcg(args.group_count)) : args.across;
  for (u32 number = blockIdx.x / BLOCKS; number < across * args.shares * down; number += gridDim.x / BLOCKS) {
    const u32 minor = args.groups ? down : across, outer = number / minor, inner = (number + outer) % minor, share = outer & (args.shares - 1);
    Group rows = {0, int(inner) * args.tokens, args.rows};
    if (const Group* group = args.groups + outer; args.groups) rows = {uniform(group->expert), uniform(group->first_row), group->end_row};
    rows.end_row = uniform(min(rows.end_row, rows.first_row + args.tokens));
    const int tile = ((args.groups ? inner : outer >> __popc(args.shares - 1)) * BLOCKS + cluster_rank()) * TILES;
    const int first = share * args.together, end = min(first + args.together, args.matrix.segments()), step = share ? 1 : end;
#pragma unroll 1
    for (int segment = first; segment < end; segment += step) visit(Piece{rows, tile, segment, segment + step});
  }
}

// Calls begin(piece), and then copy(piece, strip, stage) whenever a stage is free.
template <class Begin, class Copy>
__device__ inline void fill_stages(const Arguments& args, Begin begin, Copy copy) {
  Stage stage(args);
  for_each_piece(args, [&](const Piece& piece) {
    begin(piece);
#pragma unroll 1
    for (int segment = piece.first_segment; segment < piece.end_segment; ++segment)
#pragma unroll 1
      for (int strip = segment; strip < args.matrix.strips; strip += WARPS, stage.advance(args)) {
        ptx::mbarrier_wait_or_trap(stage.drained(), stage.lap ^ 1);
        __syncwarp();
        if (is_fetching_lane()) copy(piece, strip, stage);
      }
  });
  if constexpr (PORTABLE) ptx::wait_copies();
  // A signal to a block that has left fails the launch, and a cluster's barrier can overtake one.
  for (int i = 0; !PORTABLE && i < args.stages; ++i, stage.advance(args)) ptx::mbarrier_wait_or_trap(stage.drained(), stage.lap ^ 1);
}

// The rows' scales go to the L1 early, since at the piece's end they would queue behind the next one's weights.
__device__ inline void load_input(const Arguments& args, int half) {
  ptx::follow_previous();
  const auto fetch_scales = [&](const Piece& piece) {
    if (half == 0 && args.scales && 8 * lane_id() < piece.rows.count()) ptx::prefetch_to_l1(args.scales + piece.rows.first_row + 8 * lane_id());
  };
  fill_stages(args, fetch_scales, [&](const Piece& piece, int strip, Stage stage) {
    const u32 bytes = ceil_div(piece.rows.count(), 8) * 1024;
    const char* const source = args.input + swizzled_offset(piece.rows.first_row, strip * STRIP + half * HALF, args.capacity);
    const Fetch fetch(stage.filled(), bytes);
    if constexpr (PORTABLE) fetch.copy<MOST_TOKENS * 128>(stage.half(args, half), source, bytes, false);
    else if (half == cluster_rank()) ptx::bulk_copy_for_pair(stage.half(args, half), source, bytes, stage.filled());
  });
}

// The weights need not wait for the kernel before, unless that chooses the experts. Tiles past an expert's end repeat its last.
__device__ inline void load_weights(const Arguments& args, int half) {
  if (args.groups) ptx::follow_previous();
  fill_stages(args, [](const Piece&) {}, [&](const Piece& piece, int strip, Stage stage) {
    const Fetch fetch(stage.filled(), TILES / 2 * UNIT_BYTES);
    const int first = piece.first_tile + half * TILES / 2;
    const u32 target = stage.units + half * (TILES / 2 * UNIT_STRIDE);
    const auto copy = [&](int i, const char* source) { fetch.copy<UNIT_BYTES>(target + i * UNIT_STRIDE, source, UNIT_BYTES, args.is_read_once); };
    const auto unit = [&](int tile) { return args.matrix.unit(piece.rows.expert * args.expert_tiles + tile, strip); };
    if (first + TILES / 2 <= args.expert_tiles) {
      const char* source = unit(first);
#pragma unroll
      for (int i = 0; i < TILES / 2; ++i, source += args.matrix.slab_strips(strip / WARPS) * UNIT_BYTES) copy(i, source);
    } else {
#pragma unroll 1
      for (int i = 0; i < TILES / 2; ++i) copy(i, unit(min(first + i, args.expert_tiles - 1)));
    }
  });
}

using Operand = uint4[HALF / 16];

// This warp's 16 rows of half a strip, on their way from a stage to an operand.
// The operand's rows r and r + 8 are the rows 2r and 2r + 1 of the warp's two tiles.
template <int WHICH, class = F, bool = F::CODE == BF16>
struct Weights;

template <int WHICH, class Format>
struct Weights<WHICH, Format, false> : Coded<Format, 2, WHICH * HALF / 8, HALF / 8> {
  __device__ explicit Weights(const Stage& stage) : Weights::Coded(ptx::shared_pointer(stage.units + threadIdx.x / 16 * UNIT_STRIDE), lane_id() / 4 % 4 * 2, lane_id() % 4) {}

  __device__ void make(const Arguments& args, const LevelsInLanes& levels, Operand& operand) const {
    u32 words[2][HALF / 8];
    this->unpack(words, levels, [&] { return args.matrix.spills(); });
    interleave<Format>(words, operand);
#pragma unroll
    for (uint4& w : operand) w = make_uint4(ptx::settled(w.x), ptx::settled(w.y), ptx::settled(w.z), ptx::settled(w.w));  // not between the products
  }
};

// In bf16 the second tile has each two rows the other way round, since even rows alone fill only half of the banks.
template <int WHICH, class Format>
struct Weights<WHICH, Format, true> {
  Operand loaded;

  __device__ explicit Weights(const Stage& stage) {
    const int tile = lane_id() / 4 % 2, row = lane_id() % 4 * 2 + (lane_id() / 8 + tile) % 2;
    const u32 first = stage.units + (2 * warp_id() + tile) * UNIT_STRIDE + lane_id() / 16 * 128 + row * 16;
#pragma unroll
    for (int i = 0; i < HALF / 16; ++i) loaded[i] = ptx::load_matrices(first + WHICH * HALF * 16 + i * 256);
  }

  __device__ void make(const Arguments&, const LevelsInLanes&, Operand& operand) const {
#pragma unroll
    for (int i = 0; i < HALF / 16; ++i) operand[i] = loaded[i];
  }
};

// Between the order of the outputs and that of the operand's rows, either way.
template <int COUNT>
__device__ inline void turn_pairs(float (&total)[COUNT]) {
#pragma unroll
  for (int i = 0; F::CODE == BF16 && i < COUNT / 2; ++i) set_pair(total, i, lane_id() < 16 ? pair_of(total, i) : make_float2(pair_of(total, i).y, pair_of(total, i).x));
}

// Calls meanwhile() while Hopper's tensor cores are at work.
template <int COUNT, class Meanwhile>
__device__ inline void multiply_half(u32 input, const Operand& weights, bool adds, float (&sums)[COUNT], Meanwhile meanwhile) {
  if constexpr (PORTABLE) {
#pragma unroll
    for (float& sum : sums) sum = adds ? sum : 0;
#pragma unroll
    for (int i = 0; i < HALF / 16; ++i)
#pragma unroll
      for (int j = 0; j < COUNT / 8; ++j) {
        const uint4 x = ptx::load_matrices(input + swizzled_offset(j * 16 + lane_id() / 16 * 8 + lane_id() % 8, i * 16 + lane_id() / 8 % 2 * 8, 0));
        ptx::mma(part_of<4>(sums, 8 * j), weights[i], x.x, x.y), ptx::mma(part_of<4>(sums, 8 * j + 4), weights[i], x.z, x.w);
      }
    meanwhile();
  } else {
    const u64 operand = ptx::describe_operand(input, 0);
    ptx::pin(sums), ptx::begin_products();
#pragma unroll
    for (int i = 0; i < HALF / 16; ++i) ptx::warpgroup_mma(sums, weights[i], operand + 2 * i, i > 0 || adds);
    ptx::end_products(), meanwhile(), ptx::wait_products<0>(), ptx::pin(sums);
  }
}

// Adds a piece's segments to the total, by the narrowest products that cover its rows.
//
// Whatever a warp asks of shared memory waits behind the products that are queued. So it asks for the next weights
// just before it queues its own, and unpacks them while those run.
template <int COUNT = 16>
__device__ inline void multiply(const Arguments& args, const Piece& piece, Stage& stage, float (&total)[SUMS]) {
  if constexpr (COUNT < SUMS)
    if (piece.rows.count() > 2 * COUNT) return multiply<COUNT + 16>(args, piece, stage, total);
  const LevelsInLanes levels;
  float sums[COUNT] = {};
  Operand left, right;
  const int last = piece.end_segment - 1 + (args.matrix.strips - piece.end_segment) / WARPS * WARPS;
  stage.await(), Weights<0>(stage).make(args, levels, left);
#pragma unroll 1
  for (int segment = piece.first_segment; segment < piece.end_segment; ++segment) {
#pragma unroll 1
    for (int strip = segment; strip < args.matrix.strips; strip += WARPS) {
      const Stage current = stage;
      stage.advance(args);
      const Stage next = strip == last ? current : stage;  // at the end any weights will do
      const Weights<1> for_right(current);
      multiply_half(current.half(args, 0), left, strip > segment, sums, [&] { for_right.make(args, levels, right); });
      next.await();
      const Weights<0> for_left(next);
      multiply_half(current.half(args, 1), right, true, sums, [&] { for_left.make(args, levels, left); });
      current.release();
    }
    if (segment == piece.first_segment) turn_pairs(part_of<COUNT>(total, 0));  // no sooner, since it waits for the residual
#pragma unroll
    for (int i = 0; i < COUNT; ++i) total[i] += sums[i];
  }
  turn_pairs(part_of<COUNT>(total, 0));
}

__device__ inline void consume(const Arguments& args) {
  ptx::follow_previous();
  Stage stage(args);
  for_each_piece(args, [&](const Piece& piece) {
    const auto column = [&] { return piece.first_tile * TILE + ptx::settled(threadIdx.x) / 4 * 2; };  // anew, to spare a register
    float total[SUMS] = {};
    if (args.epilogue == ADD && piece.first_segment == 0 && column() < args.expert_tiles * TILE) start_from_residual(args, column(), piece.rows, total);
    multiply(args, piece, stage, total);
    if (column() >= args.expert_tiles * TILE) return;
    if (args.shares == 1) finish(args, column(), piece.rows, total);
    else store_term(args, piece.end_segment - args.together, column(), piece.rows, total);
  });
}

// A warp takes 8 rows and 16 columns, and holds them as a product would.
extern "C" __global__ void __launch_bounds__(128) add_terms(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const int across = ceil_div(args.expert_tiles, 8), terms = args.matrix.segments() - args.together + 1;
  const Group rows = {0, int(blockIdx.x) / across * 8, args.rows};
  const int column = (blockIdx.x % across * 8 + 2 * warp_id()) * TILE + lane_id() / 4 * 2;
  if (column >= args.expert_tiles * TILE) return;
  float2 parts[2][WARPS] = {};
#pragma unroll
  for (int term = 0; term < WARPS; ++term)
    if (term < terms) for_each_row<4>(rows, term_of(args, term, column), [&](int i, const float* at) { parts[i][term] = __ldcg(reinterpret_cast<const float2*>(at)); });
  float total[4] = {};
#pragma unroll
  for (int i = 0; i < 2 * WARPS; ++i) total[i % 2] += parts[i % 2][i / 2].x, total[i % 2 + 2] += parts[i % 2][i / 2].y;
  finish(args, column, rows, total);
}

// Other cards may not even be told of a cluster of one.
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#undef __cluster_dims__
#define __cluster_dims__(...)
#endif

extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(CONSUMERS + 128, 1) gemm(const __grid_constant__ Arguments args) {
  const Stage first(args);
  if (threadIdx.x < args.stages) {
    ptx::mbarrier_init(first.filled() + threadIdx.x * Stage::STRIDE, 4 * FETCHING_LANES);
    ptx::mbarrier_init(first.drained() + threadIdx.x * Stage::STRIDE, CONSUMERS + (BLOCKS - 1) * CONSUMERS / 32);
  }
  if constexpr (PORTABLE) __syncthreads();
  else __syncwarp(), ptx::publish_mbarriers(), ptx::cluster_arrive_relaxed(), ptx::cluster_wait();
  const int warp = uniform(warp_id());
  if (warp < CONSUMERS / 32) {
    if constexpr (!PORTABLE) ptx::take_registers<240>();
    consume(args);
  } else {
    if constexpr (!PORTABLE) ptx::give_up_registers<24>();
    warp & 2 ? load_weights(args, warp % 2) : load_input(args, warp % 2);
  }
}
