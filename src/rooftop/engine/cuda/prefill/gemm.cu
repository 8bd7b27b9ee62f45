// A pass's product of many rows with a matrix, in the order of multiply.cuh: strip s belongs to segment
// s % WARPS, a segment is one chain from zero, and the segments are added in order.
//
// A block takes 128 of the matrix's rows and up to `tokens` input rows. The weights are the first operand and go
// through registers, where they are unpacked. A lane holds two neighbouring outputs, as in decoding.
// On Hopper two blocks load the input once for both, which spares the L2.
#include "prefill/gemm_pieces.cuh"

constexpr int SUMS = MOST_TOKENS / 2;  // of a lane

// The rows' scales go to the L1 early, since at the piece's end they would queue behind the next one's weights.
__device__ inline void load_input(const Arguments& args) {
  InputStage stage(args);
  for_each_piece(args, [&](const Piece& piece) {
    ptx::follow_previous();
    if (args.scales && 8 * lane_id() < piece.rows.count()) ptx::prefetch_to_l1(args.scales + piece.rows.first_row + 8 * lane_id());
    const u32 bytes = ceil_div(piece.rows.count(), 8) * 1024;
    for_each_strip(args, piece, [&](int strip) {
#pragma unroll 1
      for (int first = 0; first < 2; first += INPUT_HALVES, stage.advance(args)) {
        stage.await_readers();
        if (!is_fetching_lane()) continue;
        const Fetch fetch(stage.filled, INPUT_HALVES * bytes);
#pragma unroll
        for (int i = 0; i < INPUT_HALVES; ++i) {
          const char* const source = args.input + swizzled_offset(piece.rows.first_row, strip * STRIP + (first + i) * HALF, args.capacity);
          const u32 target = stage.input + i * 128 * args.tokens;
          if constexpr (PORTABLE) fetch.copy<MOST_TOKENS * 128>(target, source, bytes, false);
          else if (first + i == cluster_rank()) ptx::bulk_copy_for_pair(target, source, bytes, stage.filled);
        }
      }
    });
  });
  // A signal to a block that has left fails the launch, and a cluster's barrier can overtake one.
  for (int at = args.barriers[0]; !PORTABLE && at < args.barriers[1]; at += 16, stage.advance(args)) stage.await_readers();
}

// The weights need not wait for the kernel before. Tiles past an expert's end repeat its last.
__device__ inline void load_weights(const Arguments& args, int half) {
  WeightStage stage(args);
  const auto load = [&](const Piece& piece, int strip) {
    const Fetch fetch(stage.filled, TILES / 2 * UNIT_BYTES);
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
  };
  for_each_piece(args, [&](const Piece& piece) {
    for_each_strip(args, piece, [&](int strip) {
      stage.await_readers();
      if (is_fetching_lane()) load(piece, strip);
      stage.advance(args);
    });
  });
}

using Operand = uint4[HALF / 16];

// This warp's 16 rows of half a strip, on their way from a stage to an operand.
// The operand's rows r and r + 8 are the rows 2r and 2r + 1 of the warp's two tiles.
template <int WHICH, class = F, bool = F::CODE == BF16>
struct Weights;

template <int WHICH, class Format>
struct Weights<WHICH, Format, false> : Coded<Format, 2, WHICH * HALF / 8, HALF / 8> {
  __device__ explicit Weights(u32 units) : Weights::Coded(ptx::shared_pointer(units + threadIdx.x / 16 * UNIT_STRIDE), lane_id() / 4 % 4 * 2, lane_id() % 4) {}

  __device__ void make(const Arguments& args, const LevelsInLanes& levels, Operand& operand) const {
    u32 words[2][HALF / 8];
    this->unpack(words, levels, [&] { return args.matrix.spills(); });
    interleave<Format>(words, operand);
#pragma unroll
    for (uint4& w : operand) w = make_uint4(ptx::settled(w.x), ptx::settled(w.y), ptx::settled(w.z), ptx::settled(w.w));  // not between the products
  }
};

template <int WHICH, class Format>
struct Weights<WHICH, Format, true> {
  Operand loaded;

  __device__ explicit Weights(u32 units) {
    const int tile = lane_id() / 4 % 2, row = lane_id() % 4 * 2 + lane_id() / 8 % 2;
    const u32 first = units + (2 * warp_id() + tile) * UNIT_STRIDE + lane_id() / 16 * 128 + place_of_row(row) * 16;
#pragma unroll
    for (int i = 0; i < HALF / 16; ++i) loaded[i] = ptx::load_matrices(first + WHICH * HALF * 16 + i * 256);
  }

  __device__ void make(const Arguments&, const LevelsInLanes&, Operand& operand) const {
#pragma unroll
    for (int i = 0; i < HALF / 16; ++i) operand[i] = loaded[i];
  }
};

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
//
// What the registers cannot hold of the total, beside a segment's sums, is parked in shared memory.
template <int SIZE = 0>
__device__ __forceinline__ void multiply(const Arguments& args, const Piece& piece, Reader& reader, float (&total)[SUMS]) {
  constexpr int COUNT = TOKENS[SIZE] / 2;
  if constexpr (COUNT < SUMS)
    if (piece.rows.count() > 2 * COUNT) return multiply<SIZE + 1>(args, piece, reader, total);
  constexpr int KEPT = 2 * COUNT <= SUM_REGISTERS ? COUNT : SUM_REGISTERS - COUNT;
  const auto parked = [&](int i) -> float4& { return reinterpret_cast<float4*>(ptx::dynamic_shared() + args.parked)[(i - KEPT) / 4 * CONSUMERS + threadIdx.x]; };
#pragma unroll
  for (int i = KEPT; i < COUNT; i += 4) parked(i) = make_float4(total[i], total[i + 1], total[i + 2], total[i + 3]);

  const LevelsInLanes levels;
  float sums[COUNT] = {};
  const auto with_parked = [&](int i) {
    const float4 before = parked(i);
    return make_float4(before.x + sums[i], before.y + sums[i + 1], before.z + sums[i + 2], before.w + sums[i + 3]);
  };
  Operand left, right;
  const int last = piece.end_segment - 1 + (args.matrix.strips - piece.end_segment) / WARPS * WARPS;
  reader.weights.await(), Weights<0>(reader.weights.units).make(args, levels, left);
#pragma unroll 1
  for (int segment = piece.first_segment;;) {
#pragma unroll 1
    for (int strip = segment; strip < args.matrix.strips; strip += WARPS) {
      const u32 first_half = reader.first_half();
      const Weights<1> for_right(reader.weights.units);
      multiply_half(first_half, left, strip > segment, sums, [&] { for_right.make(args, levels, right), reader.leave_weights(strip == last); });
      const u32 second_half = reader.second_half(args, strip == last);
      const Weights<0> for_left(reader.weights.units);
      multiply_half(second_half, right, true, sums, [&] { for_left.make(args, levels, left); });
      reader.release_input(args);
    }
#pragma unroll
    for (int i = 0; i < KEPT; ++i) total[i] += sums[i];
    if (++segment == piece.end_segment) break;
#pragma unroll
    for (int i = KEPT; i < COUNT; i += 4) {
      if (i % 16 == 0) __syncwarp();  // more loads at once would spill
      parked(i) = with_parked(i);
    }
  }
  reader.end_piece(args);
#pragma unroll
  for (int i = KEPT; i < SUMS; i += 4) {
    const float4 whole = i < COUNT ? with_parked(i) : float4{};
    total[i] = whole.x, total[i + 1] = whole.y, total[i + 2] = whole.z, total[i + 3] = whole.w;
  }
}

__device__ __forceinline__ void consume(const Arguments& args) {
  Reader reader(args);
  for_each_piece(args, [&](const Piece& piece) __attribute__((always_inline)) {
    const auto column = [&] { return (piece.first_tile + int(ptx::settled(threadIdx.x) / 16u)) * TILE + int(ptx::settled(threadIdx.x) / 4u % 4 * 2); };  // anew, to spare a register
    const auto exists = [&] { return column() < args.expert_tiles * TILE; };
    const bool takes = args.leg && piece.first_segment > 0;
    float total[SUMS] = {};
    ptx::await_previous();
    if (takes) ptx::barrier<TAKEN_BARRIER, RELAY_THREADS>();
    if (exists() && (takes || (args.epilogue == ADD && piece.first_segment == 0))) {
      load_sums(takes ? baton_of(args, Leg::block_before(args), piece) : Column{args.operand + column(), u32(args.width)}, piece.rows, total);
      if (!takes && args.bias) add_bias(args, column(), total);
    }
    multiply(args, piece, reader, total);
    const bool gives = args.leg && piece.end_segment < args.together;
    if (exists() && args.shares == 1 && !gives) finish(args, column(), piece.rows, total);
    else if (exists()) store_sums(gives ? baton_of(args, blockIdx.x, piece) : term_of(args, piece.end_segment - args.together, column()), piece.rows, total);
    if (gives) __syncwarp(), ptx::barrier_arrive<GIVEN_BARRIER, RELAY_THREADS>();
  });
}

// A warp takes 8 rows and 16 columns, and holds them as a product would.
extern "C" __global__ void __launch_bounds__(128) add_terms(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const int across = ceil_div(args.expert_tiles, 8), terms = args.matrix.segments() - args.together + 1;
  const Group rows = {0, int(blockIdx.x) / across * 8, args.rows};
  const int column = (blockIdx.x % across * 8 + 2 * warp_id()) * TILE + lane_id() / 4 * 2;
  if (column >= args.expert_tiles * TILE) return;
  float total[4] = {};
  for_each_row<4>(rows, term_of(args, 0, column), [&](int i, const float* at) {
    set_pair(total, i, sum_of_terms<WARPS>(reinterpret_cast<const float2*>(at), terms, args.rows * args.expert_tiles * TILE / 2));
  });
  finish(args, column, rows, total);
}

// Other cards may not even be told of a cluster of one.
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#undef __cluster_dims__
#define __cluster_dims__(...)
#endif

extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(CONSUMERS + 128, 1) gemm(const __grid_constant__ Arguments args) {
  init_stages(args);
  if constexpr (PORTABLE) __syncthreads();
  else __syncwarp(), ptx::publish_mbarriers(), ptx::cluster_arrive_relaxed(), ptx::cluster_wait();
  const int warp = uniform(warp_id());
  if (warp < CONSUMERS / 32) {
    if constexpr (!PORTABLE) ptx::take_registers<240>();
    consume(args);
  } else {
    if constexpr (!PORTABLE) ptx::give_up_registers<24>();
    if (warp & 2) load_weights(args, warp % 2);
    else if (warp & 1) load_input(args);
    else if (args.leg) signal_batons(args);
    if constexpr (PORTABLE) ptx::wait_copies();
  }
}
