// Applies up to 64 reflectors V to a matrix C at once, in three launches:
//
//   project    G = V'V and P = V'C, in parts over ranges of rows
//   weigh      W = T'P or TP, where T is the inverse of diag(1 / tau) + G's strict upper triangle
//   subtract   C -= VW
//
// T is never formed: substitution gives the same weights as one reflector after another would.
// V and C have their rows 1 apart. VECTOR is PACK if all their columns are whole 16-byte runs, else 1.
#include "products.cuh"
#include "stage.cuh"

struct Arguments {
  Matrices v, c;
  Vectors tau;
  Vectors tiles;  // [matrix][strip][part][column][reflector]. Strip 0 is G; W replaces each other strip's part 0.
  int rows, reflectors, columns;
  int strips;               // of 64 columns of C
  int parts, part_rows;     // project's ranges of rows
  int ranges, range_rows;  // subtract's

  __device__ Real* tile(int matrix, int strip, int part) const {
    return tiles.data + ((i64(matrix) * (1 + strips) + strip) * parts + part) * (64 * 64);
  }
};

template <int ROWS>
struct Stages {
  Stage<ROWS> v, c;
};

constexpr int PROJECT_STAGES = 4, PROJECT_ROWS = 8 * PACK, SUBTRACT_ROWS = 16 * PACK;

// A lane's part of 16 columns and 8 rows, as a product's first operand. Doubles take the rows in the order that avoids bank conflicts.
__device__ inline Reals<4> fragment(Stage<PROJECT_ROWS>& stage, int column, int k) {
  const int lane = lane_id();
  if constexpr (DOUBLE) {
    const Real* const own = &stage.at[column + lane / 4][k / 2 + lane % 2 + lane / 2 % 2 * 8];
    return {own[0], own[8 * stage.PITCH], own[2], own[8 * stage.PITCH + 2]};
  } else {
    const uint4 words = ptx::load_matrices(ptx::shared_address(&stage.at[column + lane % 16][k + lane / 16 * 4]));
    return {__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z), __uint_as_float(words.w)};
  }
}

// A block takes one range of rows of one strip, and each warp 32 columns by 32 reflectors.
extern "C" __global__ void __launch_bounds__(128, 3) project(const __grid_constant__ Arguments args) {
  auto& stages = shared_as<Stages<PROJECT_ROWS>[PROJECT_STAGES]>();
  const int strip = blockIdx.x % (1 + args.strips), part = blockIdx.x / (1 + args.strips) % args.parts;
  const int matrix = blockIdx.x / (1 + args.strips) / args.parts;
  const int top = part * args.part_rows, rows = min(args.part_rows, args.rows - top);
  const Real* const v = args.v.at(matrix, top, 0);
  const Real* const c = strip ? args.c.at(matrix, top, 64 * (strip - 1)) : v;
  const i64 c_stride = strip ? args.c.column_stride : args.v.column_stride;
  const int columns = strip ? args.columns - 64 * (strip - 1) : args.reflectors;

  const auto fetch = [&](int step) {
    if (const int row = step * PROJECT_ROWS; row < rows) {
      stages[step % PROJECT_STAGES].v.fetch(v + row, args.v.column_stride, rows - row, args.reflectors);
      stages[step % PROJECT_STAGES].c.fetch(c + row, c_stride, rows - row, columns);
    }
    ptx::end_copy_group();
  };
#pragma unroll 1
  for (int step = 0; step < PROJECT_STAGES - 1; ++step) fetch(step);

  const int lane = lane_id(), first_column = warp_id() / 2 * 32, first_reflector = warp_id() % 2 * 32;
  Product products[2][4] = {};
#pragma unroll 1
  for (int step = 0; step * PROJECT_ROWS < rows; ++step) {
    auto& stage = stages[step % PROJECT_STAGES];
    ptx::wait_copy_groups<PROJECT_STAGES - 2>();
    stage.v.make_unit_lower(top + step * PROJECT_ROWS);
    if (strip == 0) stage.c.make_unit_lower(top + step * PROJECT_ROWS);
    __syncthreads();
    fetch(step + PROJECT_STAGES - 1);
    if (first_column >= columns || first_reflector >= args.reflectors) continue;

#pragma unroll
    for (int k = 0; k < PROJECT_ROWS; k += 8) {
      Operand<4> a[2];
      Operand<2> b[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Reals<4> x = fragment(stage.c, first_column + 16 * i, k), y = fragment(stage.v, first_reflector + 16 * i, k);
#pragma unroll
        for (int w = 0; w < 4; ++w) a[i].set(w, x.at[w]), b[2 * i + w % 2].set(w / 2, y.at[w]);
      }
#pragma unroll
      for (int t = 0; t < 8; ++t) products[t / 4][t % 4].add(a[t / 4], b[t % 4]);
    }
#pragma unroll
    for (int t = 0; t < 8; ++t) products[t / 4][t % 4].bank();
  }

  Real* const tile = args.tile(matrix, strip, part) + (first_column + lane / 4) * 64 + first_reflector + lane % 4 * 2;
#pragma unroll
  for (int t = 0; t < 8; ++t) {
    const Product& product = products[t / 4][t % 4];
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      reals_at<2>(tile + (t / 4 * 16 + e * 4) * 64 + t % 4 * 8) = {product.entry<true>(e), product.entry<true>(e + 1)};
    }
  }
}

// A block takes one strip. Eight lanes share a pair of its columns, and each has two runs of four reflectors.
// FORWARD applies the first reflector first, which multiplies by Q'.
template <bool FORWARD>
__device__ inline void weigh(const Arguments& args) {
  auto& couplings = shared_as<Real[64][64]>();  // [i][j]: what j's weight loses for each unit of i's
  const int strip = 1 + blockIdx.x % args.strips, matrix = blockIdx.x / args.strips;
  const int lane = threadIdx.x % 8, pair = threadIdx.x / 8 * 2;
  Real* const own = args.tile(matrix, strip, 0) + pair * 64 + 4 * lane;
  Real* const gram = args.tile(matrix, 0, 0) + pair * 64 + 4 * lane;

  Real tau[8], g[2][8] = {}, w[2][8] = {};
  const auto reflector = [&](int e) { return e / 4 * 32 + 4 * lane + e % 4; };
#pragma unroll
  for (int e = 0; e < 8; ++e) tau[e] = reflector(e) < args.reflectors ? *args.tau.at(matrix, reflector(e), 0) : 0;
#pragma unroll(DOUBLE ? 1 : 4)
  for (int part = 0; part < args.parts; ++part) {
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const Reals<4> x = reals_at<4>(gram + part * 64 * 64 + run * 32), y = reals_at<4>(own + part * 64 * 64 + run * 32);
#pragma unroll
      for (int i = 0; i < 4; ++i) g[run / 2][run % 2 * 4 + i] += x.at[i], w[run / 2][run % 2 * 4 + i] += y.at[i];
    }
  }
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    Reals<4> coupling;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = pair + run / 2, e = run % 2 * 4 + i;
      coupling.at[i] = (FORWARD ? row < reflector(e) : row > reflector(e)) ? tau[e] * g[run / 2][e] : 0;
      w[run / 2][e] *= tau[e];
    }
    reals_at<4>(&couplings[pair][4 * lane] + run * 32) = coupling;
  }
  __syncthreads();

  const auto in_order = [](int i, int count) { return FORWARD ? i : count - 1 - i; };
#pragma unroll
  for (int h = 0; h < 2; ++h) {
#pragma unroll 2
    for (int l = 0; l < 8; ++l) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = in_order(h, 2), owner = in_order(l, 8), e = in_order(i, 4);
        Real settled[2];
#pragma unroll
        for (int c = 0; c < 2; ++c) settled[c] = __shfl_sync(ALL_LANES, w[c][4 * half + e], lane_id() / 8 * 8 + owner);
#pragma unroll
        for (int later = h; later < 2; ++later) {
          const int run = in_order(later, 2);
          const Reals<4> coupling = reals_at<4>(&couplings[32 * half + 4 * owner + e][32 * run + 4 * lane]);
#pragma unroll
          for (int k = 0; k < 8; ++k) {
            Real& weight = w[k / 4][4 * run + k % 4];
            weight = fma(-coupling.at[k % 4], settled[k / 4], weight);
          }
        }
      }
    }
  }
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    const Real* const four = &w[run / 2][run % 2 * 4];
    reals_at<4>(own + run * 32) = {four[0], four[1], four[2], four[3]};
  }
}

#if __CUDA_ARCH__ >= 900
constexpr int WEIGHING_BLOCKS = 3 - DOUBLE;
#else
constexpr int WEIGHING_BLOCKS = 2;  // with three to a multiprocessor it would spill
#endif

extern "C" __global__ void __launch_bounds__(256, WEIGHING_BLOCKS) weigh_forward(const __grid_constant__ Arguments args) { weigh<true>(args); }
extern "C" __global__ void __launch_bounds__(256, WEIGHING_BLOCKS) weigh_backward(const __grid_constant__ Arguments args) { weigh<false>(args); }

// A block takes one range of rows of one strip, SUBTRACT_ROWS at a time, and each warp keeps 16 columns of W.
extern "C" __global__ void __launch_bounds__(128, 3) subtract(const __grid_constant__ Arguments args) {
  auto& stages = shared_as<Stages<SUBTRACT_ROWS>[2]>();
  const int block = gridDim.x - 1 - blockIdx.x;  // what project read last is still in L2
  const int strip = block % args.strips, matrix = block / args.strips / args.ranges;
  const int top = block / args.strips % args.ranges * args.range_rows, rows = min(args.range_rows, args.rows - top);
  const Real* const v = args.v.at(matrix, top, 0);
  Real* const c = args.c.at(matrix, top, 64 * strip);
  const int lane = lane_id(), first_column = 16 * warp_id(), columns = args.columns - 64 * strip;

  const auto fetch = [&](int row) {
    if (row >= rows) return;
    stages[row / SUBTRACT_ROWS % 2].c.fetch(c + row, args.c.column_stride, rows - row, columns);
    stages[row / SUBTRACT_ROWS % 2].v.fetch(v + row, args.v.column_stride, rows - row, args.reflectors);
  };
  fetch(0);

  // A sum may take its terms in any order, so a lane's two are neighbours here.
  Operand<4> w[8];
  Real* const weights = args.tile(matrix, 1 + strip, 0) + (first_column + lane / 4) * 64 + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const Reals<2> two = reals_at<2>(weights + i % 2 * 8 * 64 + i / 2 * 8);
    w[i / 2].set(i % 2, two.at[0]), w[i / 2].set(i % 2 + 2, two.at[1]);
  }

#pragma unroll 1
  for (int row = 0; row < rows; row += SUBTRACT_ROWS) {
    auto& stage = stages[row / SUBTRACT_ROWS % 2];
    ptx::wait_copies();
    stage.v.make_unit_lower(top + row);
    __syncthreads();
    fetch(row + SUBTRACT_ROWS);
    if (first_column >= columns) continue;

    // Product t has rows t, t + PACK, ... of the half, so one load serves them all.
#pragma unroll 1
    for (int half = 0; half < SUBTRACT_ROWS; half += SUBTRACT_ROWS / 2) {
      Product products[PACK] = {};
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (k == 2 && args.reflectors <= 16) break;
        Operand<2> b[PACK];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Reals<PACK> run = reals_at<PACK>(&stage.v.at[8 * k + lane % 4 * 2 + i][half + lane / 4 * PACK]);
#pragma unroll
          for (int t = 0; t < PACK; ++t) b[t].set(i, run.at[t]);
        }
#pragma unroll
        for (int t = 0; t < PACK; ++t) products[t].add(w[k], b[t]);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        Reals<PACK>& run = reals_at<PACK>(&stage.c.at[first_column + e / 2 * 8 + lane / 4][half + (lane % 4 * 2 + e % 2) * PACK]);
        Reals<PACK> less = run;
#pragma unroll
        for (int t = 0; t < PACK; ++t) less.at[t] -= products[t].entry<false>(e);
        run = less;
      }
    }
    __syncwarp();
    stage.c.store_warps_columns(c + row, args.c.column_stride, rows - row, columns);
  }
}
