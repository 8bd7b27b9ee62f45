// A pass's product of many rows with a matrix, in the order of multiply.cuh: strip s belongs to segment
// s % WARPS, a segment is one chain from zero, and the segments are added in order.
//
// The weights are the first operand and go through registers, where they are unpacked. Four warps take 64 of
// the matrix's rows and TOKENS input rows, and a lane holds two neighbouring outputs, as in decoding.
// On Hopper two blocks load the input once for both, which spares the L2.
//
// Where few rows and a narrow matrix would leave blocks idle, each segment is a piece of its own. `add_segments` then adds them.
#include <hopper.cuh>
#include "common/fetch.cuh"
#include "prefill/gemm_outputs.cuh"

using F = Format<0>;
constexpr int UNIT_BYTES = F::UNIT_BYTES, SUMS = TOKENS / 2;  // of a lane
constexpr int BLOCKS = PORTABLE ? 1 : 2;  // of a cluster
constexpr int TILES = 8 * WARPGROUPS, CONSUMERS = 128 * WARPGROUPS;
constexpr int UNIT_STRIDE = F::CODE == BF16 ? UNIT_BYTES + 16 : UNIT_BYTES;  // two tiles' even rows together fill the banks
constexpr int HALF_BYTES = TOKENS * 128;
constexpr int STAGES = SHARED_BYTES / (2 * HALF_BYTES + TILES * UNIT_STRIDE + 16);
static_assert(STAGES >= 2);

struct Shared {
  char inputs[STAGES][2][HALF_BYTES];
  alignas(16) char units[STAGES][TILES][UNIT_STRIDE];
  u64 filled[STAGES], drained[STAGES];
};

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::dynamic_shared()); }
__device__ inline int cluster_rank() { return blockIdx.x % BLOCKS; }

struct Stage {
  int index = 0;
  u32 lap = 0;

  __device__ u32 input(int half) const { return ptx::shared_address(shared().inputs[index][half]); }
  __device__ u32 filled() const { return ptx::shared_address(&shared().filled[index]); }
  __device__ u32 drained() const { return ptx::shared_address(&shared().drained[index]); }
  __device__ void advance() { if (++index == STAGES) index = 0, lap ^= 1; }

  // Each block of a cluster writes to both, so each must hear from both.
  __device__ void release() const {
    ptx::mbarrier_arrive(drained(), 1);
    if constexpr (BLOCKS == 2)
      if (lane_id() == 0) ptx::mbarrier_arrive_in(cluster_rank() ^ 1, drained());
  }
};

// What a block does at a time.
struct Piece {
  Group rows;
  int first_tile;  // within their expert
  int first_segment, end_segment;

  // Tiles past the expert's end repeat its last.
  __device__ const char* unit(const Arguments& args, int tile, int strip) const {
    return args.matrix.unit(rows.expert * args.expert_tiles + min(first_tile + tile, args.expert_tiles - 1), strip);
  }
};

__device__ inline int segments_of(const Arguments& args) { return min(WARPS, int(args.matrix.strips)); }

// Clusters that run together share their weights, or read neighbouring ones.
template <class Visit>
__device__ inline void for_each_piece(const Arguments& args, Visit visit) {
  const int down = ceil_div(args.expert_tiles, BLOCKS * TILES), across = args.groups ? __ldcg(args.group_count) : ceil_div(args.rows, TOKENS);
  const int splits = args.segments ? segments_of(args) : 1;
  for (int number = blockIdx.x / BLOCKS; number < across * splits * down; number += gridDim.x / BLOCKS) {
    const Group rows = args.groups ? args.groups[number / down] : Group{0, number % across * TOKENS, args.rows};
    const int segment = number / across % splits, tile = args.groups ? number % down : number / across / splits;
    visit(Piece{rows, (tile * BLOCKS + cluster_rank()) * TILES, segment, args.segments ? segment + 1 : segments_of(args)});
  }
}

// Each of four warps has a share.
__device__ inline void load(const Arguments& args, int share) {
  const Matrix& matrix = args.matrix;
  const bool is_read_once = args.rows <= TOKENS;
  Stage stage;
  for_each_piece(args, [&](const Piece& piece) {
    for (int segment = piece.first_segment; segment < piece.end_segment; ++segment)
      for (int strip = segment; strip < matrix.strips; strip += WARPS, stage.advance()) {
        ptx::mbarrier_wait_or_trap(stage.drained(), stage.lap ^ 1);
        const Fetch fetch(stage.filled(), TILES / 4 * UNIT_BYTES + (share < 2 ? HALF_BYTES : 0));
        const char* const input = args.input + swizzled_offset(piece.rows.first_row, strip * STRIP + share * 64, args.capacity);
        if constexpr (BLOCKS == 1) {
          if (share < 2) fetch.copy<HALF_BYTES>(stage.input(share), input, HALF_BYTES, false);
        } else if (share == cluster_rank()) {
          ptx::bulk_copy_for_pair(stage.input(share), input, HALF_BYTES, stage.filled());
        }
#pragma unroll
        for (int i = 0; i < TILES / 4; ++i)
          fetch.copy<UNIT_BYTES>(ptx::shared_address(shared().units[stage.index][4 * i + share]), piece.unit(args, 4 * i + share, strip), UNIT_BYTES, is_read_once);
      }
  });
  if constexpr (PORTABLE) ptx::wait_copies();
}

// The operand's rows r and r + 8 are the rows 2r and 2r + 1 of this warp's two tiles.
__device__ inline void take_weights(const Matrix& matrix, const LevelsInLanes& levels, Stage stage, Operand& weights) {
  const auto& units = shared().units[stage.index];
  if constexpr (F::CODE == BF16) {
    const int row = lane_id() % 4 * 2 + lane_id() / 8 % 2;
    const u32 first = ptx::shared_address(units[2 * warp_id() + lane_id() / 4 % 2]) + lane_id() / 16 * 128 + row * 16;
#pragma unroll
    for (int i = 0; i < STRIP / 16; ++i) weights[i] = ptx::load_matrices(first + i * 256);
  } else {
    const char* const unit = units[2 * warp_id() + lane_id() / 16];
    unpack<F, true>({unit, unit}, {lane_id() / 4 % 4 * 2, lane_id() / 4 % 4 * 2 + 1}, levels, [&] { return matrix.spills(); }, weights);
#pragma unroll
    for (uint4& w : weights) w = make_uint4(ptx::settled(w.x), ptx::settled(w.y), ptx::settled(w.z), ptx::settled(w.w));  // not between the products
  }
}

__device__ inline void multiply_strip(Stage stage, const Operand& weights, bool adds, float (&sums)[SUMS]) {
  if constexpr (PORTABLE) {
#pragma unroll
    for (float& sum : sums) sum = adds ? sum : 0;
#pragma unroll
    for (int i = 0; i < STRIP / 16; ++i)
#pragma unroll
      for (int j = 0; j < TOKENS / 16; ++j) {
        const int row = j * 16 + lane_id() / 16 * 8 + lane_id() % 8;
        const uint4 x = ptx::load_matrices(stage.input(0) + swizzled_offset(row, i * 16 + lane_id() / 8 % 2 * 8, TOKENS));
        ptx::mma(reinterpret_cast<float(&)[4]>(sums[8 * j]), weights[i], x.x, x.y);
        ptx::mma(reinterpret_cast<float(&)[4]>(sums[8 * j + 4]), weights[i], x.z, x.w);
      }
  } else {
    const u64 input = ptx::describe_operand(__shfl_sync(ALL_LANES, stage.input(0), 0), 0);  // in a uniform register
    ptx::pin(sums), ptx::begin_products();
#pragma unroll
    for (int i = 0; i < STRIP / 16; ++i) ptx::warpgroup_mma(sums, weights[i], input + (i / 4 * HALF_BYTES + i % 4 * 32) / 16, i > 0 || adds);
    ptx::end_products(), ptx::wait_products<0>(), ptx::pin(sums);
  }
}

__device__ inline void consume(const Arguments& args) {
  const LevelsInLanes levels;
  const int strips = args.matrix.strips;
  Stage stage;
  for_each_piece(args, [&](const Piece& piece) {
    float total[SUMS] = {}, sums[SUMS] = {};
    for (int segment = piece.first_segment; segment < piece.end_segment; ++segment) {
      for (int strip = segment; strip < strips; strip += WARPS, stage.advance()) {
        ptx::mbarrier_wait_or_trap(stage.filled(), stage.lap);
        __syncwarp();
        Operand weights;
        take_weights(args.matrix, levels, stage, weights);
        multiply_strip(stage, weights, strip > segment, sums);
        stage.release();
      }
#pragma unroll
      for (int i = 0; i < SUMS; ++i) total[i] += sums[i];
    }
    const int column = (piece.first_tile + 2 * warp_id()) * TILE + lane_id() / 4 * 2;
    if (column >= args.expert_tiles * TILE) return;
    if (!args.segments) return finish(args, column, piece.rows, total);
    for_each_row<SUMS>(piece.rows, [&](int i, int distance) {
      *segment_pair(args, piece.first_segment, piece.rows.first_row + lane_id() % 4 * 2 + distance, column) = make_float2(total[i / 2 * 4 + i % 2], total[i / 2 * 4 + i % 2 + 2]);
    });
  });
}

// A warp takes 8 rows and 16 columns, and holds them as a product would.
extern "C" __global__ void __launch_bounds__(128) add_segments(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const int across = ceil_div(args.expert_tiles, 8);
  const Group rows = {0, int(blockIdx.x) / across * 8, args.rows};
  const int column = (blockIdx.x % across * 8 + 2 * warp_id()) * TILE + lane_id() / 4 * 2;
  if (column >= args.expert_tiles * TILE) return;
  float2 parts[2][WARPS] = {};
  for_each_row<4>(rows, [&](int i, int distance) {
#pragma unroll
    for (int segment = 0; segment < WARPS; ++segment)
      if (segment < segments_of(args)) parts[i][segment] = __ldcg(segment_pair(args, segment, rows.first_row + lane_id() % 4 * 2 + distance, column));
  });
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
  if (threadIdx.x == 0) {
    for (int index = 0; index < STAGES; ++index) {
      ptx::mbarrier_init(Stage{index}.filled(), 4 * FETCHING_LANES);
      ptx::mbarrier_init(Stage{index}.drained(), CONSUMERS + (BLOCKS - 1) * CONSUMERS / 32);
    }
    if constexpr (BLOCKS == 2) ptx::publish_mbarriers();
  }
  if constexpr (BLOCKS == 2) ptx::cluster_barrier();
  else __syncthreads();
  ptx::follow_previous();
  const int warp = __shfl_sync(ALL_LANES, warp_id(), 0);  // tells the compiler that no warp diverges here
  if (warp < CONSUMERS / 32) {
    if constexpr (!PORTABLE && WARPGROUPS == 2) ptx::take_registers<232>();
    consume(args);
  } else {
    if constexpr (!PORTABLE && WARPGROUPS == 2) ptx::give_up_registers<40>();
    if (lane_id() < FETCHING_LANES) load(args, warp % 4);
  }
  if constexpr (BLOCKS == 2) ptx::cluster_barrier();  // the other block may still signal to this one
}
