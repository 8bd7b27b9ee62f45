// Applies up to 64 reflectors V to a matrix C at once, in three launches:
//
//   project    G = V'V and P = V'C, in parts over ranges of rows
//   weigh      W = T'P or TP, where T is the inverse of diag(1 / tau) + G's strict upper triangle
//   subtract   C -= VW
//
// T is never formed: substitution gives the same weights as one reflector after another would.
// V and C have their rows 1 apart. VECTOR is 4 if all their columns are whole 16-byte runs, else 1.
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

  __device__ float* tile(int matrix, int strip, int part) const {
    return tiles.data + ((i64(matrix) * (1 + strips) + strip) * parts + part) * (64 * 64);
  }
};

template <int ROWS>
struct Stages {
  Stage<ROWS> v, c;
};

constexpr int PROJECT_STAGES = 4, PROJECT_ROWS = 32;

// A block takes one range of rows of one strip, and each warp 32 columns by 32 reflectors.
extern "C" __global__ void __launch_bounds__(128, 3) project(const __grid_constant__ Arguments args) {
  auto& stages = shared_as<Stages<PROJECT_ROWS>[PROJECT_STAGES]>();
  const int strip = blockIdx.x % (1 + args.strips), part = blockIdx.x / (1 + args.strips) % args.parts;
  const int matrix = blockIdx.x / (1 + args.strips) / args.parts;
  const int top = part * args.part_rows, rows = min(args.part_rows, args.rows - top);
  const float* const v = args.v.at(matrix, top, 0);
  const float* const c = strip ? args.c.at(matrix, top, 64 * (strip - 1)) : v;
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
  float sums[2][4][4] = {};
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
        const float* const c_row = &stage.c.at[first_column + 16 * i + lane % 16][k + lane / 16 * 4];
        const float* const v_row = &stage.v.at[first_reflector + 16 * i + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 4];
        const uint4 x = ptx::load_matrices(ptx::shared_address(c_row)), y = ptx::load_matrices(ptx::shared_address(v_row));
        const u32 c_words[] = {x.x, x.y, x.z, x.w}, v_words[] = {y.x, y.y, y.z, y.w};
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          a[i].set(w, __uint_as_float(c_words[w]));
          b[2 * i + w / 2].set(w % 2, __uint_as_float(v_words[w]));
        }
      }
#pragma unroll
      for (int t = 0; t < 8; ++t) products[t / 4][t % 4].add(a[t / 4], b[t % 4]);
    }
#pragma unroll
    for (int e = 0; e < 32; ++e) {
      float& high = products[e / 16][e / 4 % 4].high[e % 4];
      sums[e / 16][e / 4 % 4][e % 4] += high, high = 0;
    }
  }

  float* const tile = args.tile(matrix, strip, part) + (first_column + lane / 4) * 64 + first_reflector + lane % 4 * 2;
#pragma unroll
  for (int t = 0; t < 8; ++t) {
    const Product& product = products[t / 4][t % 4];
    const auto& sum = sums[t / 4][t % 4];
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      floats_at<2>(tile + (t / 4 * 16 + e * 4) * 64 + t % 4 * 8) = {product.plus_low(e, sum[e]), product.plus_low(e + 1, sum[e + 1])};
    }
  }
}

// A block takes one strip. Eight lanes share a pair of its columns, and each has two runs of four reflectors.
// FORWARD applies the first reflector first, which multiplies by Q'.
template <bool FORWARD>
__device__ inline void weigh(const Arguments& args) {
  auto& couplings = shared_as<float[64][64]>();  // [i][j]: what j's weight loses for each unit of i's
  const int strip = 1 + blockIdx.x % args.strips, matrix = blockIdx.x / args.strips;
  const int lane = threadIdx.x % 8, pair = threadIdx.x / 8 * 2;
  float* const own = args.tile(matrix, strip, 0) + pair * 64 + 4 * lane;
  float* const gram = args.tile(matrix, 0, 0) + pair * 64 + 4 * lane;

  float tau[8], g[2][8] = {}, w[2][8] = {};
  const auto reflector = [&](int e) { return e / 4 * 32 + 4 * lane + e % 4; };
#pragma unroll
  for (int e = 0; e < 8; ++e) tau[e] = reflector(e) < args.reflectors ? *args.tau.at(matrix, reflector(e), 0) : 0;
#pragma unroll 4
  for (int part = 0; part < args.parts; ++part) {
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const Floats<4> x = floats_at<4>(gram + part * 64 * 64 + run * 32), y = floats_at<4>(own + part * 64 * 64 + run * 32);
#pragma unroll
      for (int i = 0; i < 4; ++i) g[run / 2][run % 2 * 4 + i] += x.at[i], w[run / 2][run % 2 * 4 + i] += y.at[i];
    }
  }
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    Floats<4> coupling;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = pair + run / 2, e = run % 2 * 4 + i;
      coupling.at[i] = (FORWARD ? row < reflector(e) : row > reflector(e)) ? tau[e] * g[run / 2][e] : 0;
      w[run / 2][e] *= tau[e];
    }
    floats_at<4>(&couplings[pair][4 * lane] + run * 32) = coupling;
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
        float settled[2];
#pragma unroll
        for (int c = 0; c < 2; ++c) settled[c] = __shfl_sync(ALL_LANES, w[c][4 * half + e], lane_id() / 8 * 8 + owner);
#pragma unroll
        for (int later = h; later < 2; ++later) {
          const int run = in_order(later, 2);
          const Floats<4> coupling = floats_at<4>(&couplings[32 * half + 4 * owner + e][32 * run + 4 * lane]);
#pragma unroll
          for (int k = 0; k < 8; ++k) {
            float& weight = w[k / 4][4 * run + k % 4];
            weight = fmaf(-coupling.at[k % 4], settled[k / 4], weight);
          }
        }
      }
    }
  }
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    const float* const four = &w[run / 2][run % 2 * 4];
    floats_at<4>(own + run * 32) = {four[0], four[1], four[2], four[3]};
  }
}

extern "C" __global__ void __launch_bounds__(256) weigh_forward(const __grid_constant__ Arguments args) { weigh<true>(args); }
extern "C" __global__ void __launch_bounds__(256) weigh_backward(const __grid_constant__ Arguments args) { weigh<false>(args); }

// A block takes one range of rows of one strip, 64 rows at a time, and each warp keeps 16 columns of W.
extern "C" __global__ void __launch_bounds__(128, 3) subtract(const __grid_constant__ Arguments args) {
  auto& stages = shared_as<Stages<64>[2]>();
  const int block = gridDim.x - 1 - blockIdx.x;  // what project read last is still in L2
  const int strip = block % args.strips, matrix = block / args.strips / args.ranges;
  const int top = block / args.strips % args.ranges * args.range_rows, rows = min(args.range_rows, args.rows - top);
  const float* const v = args.v.at(matrix, top, 0);
  float* const c = args.c.at(matrix, top, 64 * strip);
  const int lane = lane_id(), first_column = 16 * warp_id(), columns = args.columns - 64 * strip;

  const auto fetch = [&](int row) {
    if (row >= rows) return;
    stages[row / 64 % 2].c.fetch(c + row, args.c.column_stride, rows - row, columns);
    stages[row / 64 % 2].v.fetch(v + row, args.v.column_stride, rows - row, args.reflectors);
  };
  fetch(0);

  // A sum may take its terms in any order, so a lane's two are neighbours here.
  Operand<4> w[8];
  float* const weights = args.tile(matrix, 1 + strip, 0) + (first_column + lane / 4) * 64 + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const Floats<2> two = floats_at<2>(weights + i % 2 * 8 * 64 + i / 2 * 8);
    w[i / 2].set(i % 2, two.at[0]), w[i / 2].set(i % 2 + 2, two.at[1]);
  }

#pragma unroll 1
  for (int row = 0; row < rows; row += 64) {
    auto& stage = stages[row / 64 % 2];
    ptx::wait_copies();
    stage.v.make_unit_lower(top + row);
    __syncthreads();
    fetch(row + 64);
    if (first_column >= columns) continue;

    // Product t has rows t, t + 4, ... of the half, so one load serves all four.
#pragma unroll 1
    for (int half = 0; half < 64; half += 32) {
      Product products[4] = {};
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (k == 2 && args.reflectors <= 16) break;
        Operand<2> b[4];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Floats<4> four = floats_at<4>(&stage.v.at[8 * k + lane % 4 * 2 + i][half + lane / 4 * 4]);
#pragma unroll
          for (int t = 0; t < 4; ++t) b[t].set(i, four.at[t]);
        }
#pragma unroll
        for (int t = 0; t < 4; ++t) products[t].add(w[k], b[t]);
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        Floats<4>& four = floats_at<4>(&stage.c.at[first_column + e / 2 * 8 + lane / 4][half + lane % 4 * 8 + e % 2 * 4]);
        Floats<4> less = four;
#pragma unroll
        for (int t = 0; t < 4; ++t) less.at[t] -= products[t].plus_low(e, products[t].high[e]);
        four = less;
      }
    }
    __syncwarp();
    stage.c.store_warps_columns(c + row, args.c.column_stride, rows - row, columns);
  }
}
