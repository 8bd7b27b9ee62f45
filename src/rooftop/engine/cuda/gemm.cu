// Prefill's product of many rows with a matrix, in the order of linear.cuh: strip s belongs to segment
// s % WARPS, a segment is one chain from zero, and the segments are added in order.
//
// The weights are the first operand and go through registers, where packed ones are unpacked. A warpgroup
// takes 64 of the matrix's rows and TOKENS input rows. A lane holds two neighbouring outputs, as in decoding.
#include <hopper.cuh>
#include "arithmetic.cuh"
#include "matrix.cuh"
#include "swizzle.cuh"

struct Arguments {
  Matrix matrix;
  const char* input;   // swizzled
  void* output;        // swizzled for GATE_UP, else float32 [rows][width]
  const float* scale;  // of each row's norm
  const float* bias;   // or null
  int kind, rows, capacity, width;
};

constexpr int TILES = 8 * WARPGROUPS, CONSUMERS = 128 * WARPGROUPS, SUMS = TOKENS / 2;
constexpr int UNIT_BYTES = MAY_BE_PACKED ? PACKED_UNIT_BYTES : 2 * UNIT_WEIGHTS;
constexpr int UNIT_STRIDE = UNIT_BYTES / 128 * 128 + 16;  // two tiles' even rows together fill the banks
constexpr int HALF_BYTES = TOKENS * 128;
constexpr int STAGES = SHARED_BYTES / (2 * HALF_BYTES + TILES * UNIT_STRIDE + 16);
static_assert(UNIT_STRIDE >= UNIT_BYTES && STAGES >= 2);

struct Shared {
  char inputs[STAGES][2][HALF_BYTES];
  alignas(16) char units[STAGES][TILES][UNIT_STRIDE];
  u64 filled[STAGES], drained[STAGES];
};

__device__ inline Shared& shared() { return *reinterpret_cast<Shared*>(ptx::dynamic_shared()); }

struct Stage {
  int index = 0;
  u32 lap = 0;

  __device__ u32 filled() const { return ptx::shared_address(&shared().filled[index]); }
  __device__ u32 drained() const { return ptx::shared_address(&shared().drained[index]); }
  __device__ void advance() { if (++index == STAGES) index = 0, lap ^= 1; }
};

// Blocks that run together share their weights.
template <class Visit>
__device__ inline void for_each_tile(const Arguments& args, Visit visit) {
  const int across = ceil_div(args.rows, TOKENS), count = across * ceil_div(args.matrix.tiles, TILES);
  for (int number = blockIdx.x; number < count; number += gridDim.x) visit(number / across * TILES, number % across * TOKENS);
}

// One thread of each of four warps. Tiles past the matrix's end repeat its last.
__device__ inline void load(const Arguments& args, int share) {
  const Matrix& matrix = args.matrix;
  const u64 keeps = ptx::evict_normal_policy(), policy = args.rows > TOKENS ? keeps : ptx::evict_first_policy();
  Stage stage;
  for_each_tile(args, [&](int first_tile, int first_row) {
    for (int segment = 0; segment < WARPS; ++segment)
      for (int strip = segment; strip < matrix.strips; strip += WARPS, stage.advance()) {
        ptx::mbarrier_wait_or_trap(stage.drained(), stage.lap ^ 1);
#pragma unroll
        for (int i = 0; i < TILES / 4; ++i) {
          const int tile = 4 * i + share;
          ptx::bulk_load(ptx::shared_address(shared().units[stage.index][tile]), matrix.unit(min(first_tile + tile, matrix.tiles - 1), strip),
                         UNIT_BYTES, stage.filled(), policy);
        }
        if (share < 2)
          ptx::bulk_load(ptx::shared_address(shared().inputs[stage.index][share]),
                         args.input + swizzled_offset(first_row, strip * STRIP + share * 64, args.capacity), HALF_BYTES, stage.filled(), keeps);
      }
  });
}

// The operand's rows r and r + 8 are the rows 2r and 2r + 1 of this warp's two tiles.
__device__ inline void take_weights(Stage stage, Operand& weights) {
  const auto& units = shared().units[stage.index];
  if constexpr (MAY_BE_PACKED) {
    const char* const unit = units[2 * warp_id() + lane_id() / 16];
    unpack_operand(unit, lane_id() / 4 % 4 * 2, unit, lane_id() / 4 % 4 * 2 + 1, weights);
#pragma unroll
    for (uint4& w : weights) w = make_uint4(ptx::settled(w.x), ptx::settled(w.y), ptx::settled(w.z), ptx::settled(w.w));  // not between the products
  } else {
    const int row = lane_id() % 4 * 2 + lane_id() / 8 % 2;
    const u32 first = ptx::shared_address(units[2 * warp_id() + lane_id() / 4 % 2]) + lane_id() / 16 * 128 + row * 16;
#pragma unroll
    for (int i = 0; i < STRIP / 16; ++i) weights[i] = ptx::load_matrices(first + i * 256);
  }
}

// Two warpgroups take turns, so that one gets its weights ready while the other multiplies.
__device__ inline void await_turn() {
  if (WARPGROUPS == 1 || !TURNS) return;
  if (warp_id() < 4) ptx::barrier<1, CONSUMERS>();
  else ptx::barrier<2, CONSUMERS>();
}

__device__ inline void pass_turn() {
  if (WARPGROUPS == 1 || !TURNS) return;
  if (warp_id() < 4) ptx::barrier_arrive<2, CONSUMERS>();
  else ptx::barrier_arrive<1, CONSUMERS>();
}

__device__ inline void multiply(int strips, Stage& stage, float (&total)[SUMS]) {
  float sums[SUMS] = {};
  for (int segment = 0; segment < min(WARPS, strips); ++segment) {
    for (int strip = segment; strip < strips; strip += WARPS, stage.advance()) {
      ptx::mbarrier_wait_or_trap(stage.filled(), stage.lap);
      Operand weights;
      take_weights(stage, weights);
      const u64 input = ptx::describe_operand(ptx::shared_address(shared().inputs[stage.index]), 0);
      await_turn();
      ptx::pin(sums), ptx::begin_products();
#pragma unroll
      for (int i = 0; i < STRIP / 16; ++i)
        ptx::warpgroup_mma(sums, weights[i], input + (i / 4 * HALF_BYTES + i % 4 * 32) / 16, i > 0 || strip > segment);
      ptx::end_products();
      pass_turn();
      ptx::wait_products<0>(), ptx::pin(sums);
      ptx::mbarrier_arrive(stage.drained(), 1);
    }
#pragma unroll
    for (int i = 0; i < SUMS; ++i) total[i] += sums[i];
  }
}

// All loads come before the first store, which would otherwise hold up each of them.
__device__ inline void finish(const Arguments& args, int column, int first_row, const float (&total)[SUMS]) {
  const int row = first_row + lane_id() % 4 * 2, rows_left = args.rows - row;
  // Calls visit(i, distance from `row`) for each of this lane's rows that exists.
  const auto for_each_row = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < SUMS / 2; ++i)
      if (i / 2 * 8 + i % 2 < rows_left) visit(i, i / 2 * 8 + i % 2);
  };
  const auto sums = [&](int i) { return make_float2(total[i / 2 * 4 + i % 2], total[i / 2 * 4 + i % 2 + 2]); };
  float* const output = static_cast<float*>(args.output) + u64(row) * args.width + column;
  const auto pair = [&](int distance) { return reinterpret_cast<float2*>(output + distance * args.width); };
  float2 bias = make_float2(0, 0);
  if (args.bias) bias = __ldg(reinterpret_cast<const float2*>(args.bias + column));

  if (args.kind == ATTENTION_OUT || args.kind == DOWN) {
    float2 residual[SUMS / 2] = {};
    for_each_row([&](int i, int distance) { residual[i] = __ldcg(pair(distance)); });
    for_each_row([&](int i, int distance) { *pair(distance) = added(residual[i], sums(i), bias); });
    return;
  }
  float2 y[SUMS / 2];
#pragma unroll
  for (int i = 0; i < SUMS / 2; i += 2) {
    const float2 scales = __ldg(reinterpret_cast<const float2*>(args.scale + row + i * 4));
    y[i] = scaled(sums(i), scales.x, bias), y[i + 1] = scaled(sums(i + 1), scales.y, bias);
  }
  if (args.kind == QKV) {
    for_each_row([&](int i, int distance) { *pair(distance) = y[i]; });
  } else if (args.kind == GATE_UP) {  // the buffer holds whole tiles
    char* const gates[] = {static_cast<char*>(args.output) + swizzled_offset(row, column / 2, args.capacity),
                           static_cast<char*>(args.output) + swizzled_offset(row + 1, column / 2, args.capacity)};
#pragma unroll
    for (int i = 0; i < SUMS / 2; ++i) *reinterpret_cast<u16*>(gates[i % 2] + i / 2 * 8 * 128) = gated(y[i]);
  } else {  // logits, whose rows need not be aligned or whole tiles
    if (column < args.width) for_each_row([&](int i, int distance) { output[distance * args.width] = y[i].x; });
    if (column + 1 < args.width) for_each_row([&](int i, int distance) { output[distance * args.width + 1] = y[i].y; });
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 128, 1) gemm(const __grid_constant__ Arguments args) {
  if (threadIdx.x == 0) {
    for (int index = 0; index < STAGES; ++index) ptx::mbarrier_init(Stage{index}.filled(), TILES + 2), ptx::mbarrier_init(Stage{index}.drained(), CONSUMERS);
    ptx::fence_before_bulk();
  }
  __syncthreads();
  const int warp = __shfl_sync(ALL_LANES, warp_id(), 0);  // tells the compiler that no warp diverges here
  if (warp < CONSUMERS / 32) {
    if (WARPGROUPS == 2) ptx::take_registers<232>();
    if (warp >= 4) pass_turn();
    Stage stage;
    for_each_tile(args, [&](int first_tile, int first_row) {
      float total[SUMS] = {};
      multiply(args.matrix.strips, stage, total);
      const int column = (first_tile + 2 * warp) * TILE + lane_id() / 4 * 2;
      if (column < args.matrix.tiles * TILE) finish(args, column, first_row, total);
    });
  } else {
    if (WARPGROUPS == 2) ptx::give_up_registers<40>();
    if (lane_id() == 0) load(args, warp % 4);
  }
}
