// Solves R x = c for a triangle of any size, and sums the squares of R and of its inverse, which bound the condition number.
// Both sums take R's first entry as their unit, so that they stay in range at any scale.
//
// A block takes a strip of 64 columns, of c or of the identity, and substitutes upwards in tiles of 64 rows.
// A warp has 16 of the columns. A sum may take its terms in any order, so what a lane has solved is its own part of
// a later product's operand, and no other lane ever reads it. R has its rows 1 apart.
#include "products.cuh"
#include "stage.cuh"

struct Arguments {
  Matrices r, c, x;
  Matrices squares;  // R's and the inverse's, of each warp that has columns of the identity
  Vectors solved;    // each strip's tiles but the top two
  int size, solutions;
};

// [t][e] is row 8t + 2 (lane % 4) + e % 2, and column lane / 4 + 8 (e / 2) of the warp's.
using Tile = Reals<4>[8];

__device__ inline int row_of(int t, int e) { return 8 * t + lane_id() % 4 * 2 + e % 2; }
__device__ inline int column_of(int e) { return 16 * warp_id() + lane_id() / 4 + e / 2 * 8; }

// Calls visit(t, e, its place) for those of a lane's entries that the matrix has.
template <class Visit>
__device__ inline void for_each_entry(const Matrices& of, int matrix, int top, int left, int rows, int columns, Visit visit) {
  const int row = ptx::settled(top + row_of(0, 0)), column = ptx::settled(left + column_of(0));  // anew, so that no register keeps an address
  Real* const first = of.at(matrix, row, column);
#pragma unroll
  for (int at = 0; at < 32; ++at)
    if (const int down = at / 4 * 8 + at % 2, across = at % 4 / 2 * 8; row + down < rows && column + across < columns)
      visit(at / 4, at % 4, first + down * of.row_stride + across * of.column_stride);
}

__device__ inline void set_diagonal(Tile& x, int columns, Real value) {
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const int column = ptx::settled(column_of(e));
#pragma unroll
    for (int t = 0; t < 8; ++t) x[t].at[e] = row_of(t, e) == column && column < columns ? value : 0;
  }
}

// Every quad of lanes takes its two columns up from the last row, eight rows at a time. The diagonal holds reciprocals.
// The registers rotate, so that those in hand are always the last.
__device__ inline void solve_diagonal(Stage<64>& r, Tile& x) {
#pragma unroll 1
  for (int top = 56; top >= 0; top -= 8) {
    Real solved[8][2];
    const auto eliminate = [&](int j, int t, int e) { return fma(-reals_at<2>(&r.at[top + j][top + row_of(t - 7, 0)]).at[e % 2], solved[j][e / 2], x[t].at[e]); };
#pragma unroll
    for (int j = 7; j >= 0; --j) {
#pragma unroll
      for (int c = 0; c < 2; ++c) solved[j][c] = __shfl_sync(ALL_LANES, x[7].at[2 * c + j % 2], lane_id() / 4 * 4 + j / 2) * r.at[top + j][top + j];
#pragma unroll
      for (int e = 0; e < 4; ++e) x[7].at[e] = row_of(0, e) < j ? eliminate(j, 7, e) : x[7].at[e];
    }
    Reals<4> done;
#pragma unroll
    for (int e = 0; e < 4; ++e) done.at[e] = x[7].at[e] * r.at[top + row_of(0, e)][top + row_of(0, e)];
#pragma unroll
    for (int t = 6; t >= 0; --t) {
      if (8 * (7 - t) <= top)
#pragma unroll
        for (int at = 31; at >= 0; --at) x[t].at[at % 4] = eliminate(at / 4, t, at % 4);
      x[t + 1] = x[t];
    }
    x[0] = done;
  }
}

// Of a tile's entries down to the diagonal, which lies so far below its top.
__device__ inline Real squares_of(const Stage<64>& r, int depth, Real scale) {
  Real sum = 0;
#pragma unroll 8
  for (int row = threadIdx.x % 64, column = threadIdx.x / 64; column < 64; column += 2) {
    const Real entry = row <= column + depth ? r.at[column][row] * scale : 0;
    sum = fma(entry, entry, sum);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(128, 2) invert(const __grid_constant__ Arguments args) {
  auto& stages = shared_as<Stage<64>[2]>();
  const int n = args.size, tiles = ceil_div(n, 64), strips = tiles + ceil_div(args.solutions, 64);
  const int matrix = blockIdx.x / strips, strip = strips - 1 - blockIdx.x % strips, last = min(strip, tiles - 1);  // the longest go first
  const bool is_identity = strip < tiles;
  const int left = 64 * (is_identity ? strip : strip - tiles), columns = (is_identity ? n : args.solutions) - left;
  const bool has_columns = 16 * uniform(warp_id()) < columns;
  const Real unit = *args.r.at(matrix, 0, 0);

  const i64 tiles_before = i64(last - 1) * (last - 2) / 2 + i64(strip - last) * (last - 1);
  Real* const own = args.solved.at(matrix, 0, 0) + tiles_before * (64 * 64) + 4 * threadIdx.x;
  const auto kept = [&](int tile, int t) -> Reals<4>& { return reals_at<4>(own + i64(tile - 2) * (64 * 64) + t * (4 * 128)); };

  // A row of R's tiles is taken from left to right, but its diagonal last. Each call starts the next tile's copy.
  int turn = 0;
  const auto fetch = [&](int i, int j) { stages[turn].fetch(args.r.at(matrix, 64 * i, 64 * j), args.r.column_stride, n - 64 * i, n - 64 * j); };
  Real of_r = 0, of_inverse = 0;
  const auto take = [&](int i, int j) -> Stage<64>& {
    Stage<64>& stage = stages[turn];
    ptx::wait_copies(), __syncthreads();
    turn ^= 1;
    if (j > 0) fetch(j == i ? i - 1 : i, j == i || j == last ? i : j + 1);
    if (is_identity && j == last) of_r += squares_of(stage, 64 * (j - i), 1 / unit);
    return stage;
  };
  fetch(last, last);

  Tile x = {};
#pragma unroll 1
  for (int i = last; i >= 0; --i) {
    Product products[8] = {};
#pragma unroll 1
    for (int j = i + 1; j <= last; ++j) {
      const Stage<64>& r = take(i, j);
      if (!has_columns) continue;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        Operand<4> a;
#pragma unroll
        for (int e = 0; e < 4; ++e) a.set(e % 2 * 2 + e / 2, x[k].at[e]);
        if (j < last) x[k] = kept(j + 1, k);
#pragma unroll
        for (int t = 0; t < 8; ++t) {
          Operand<2> b;
          b.set(0, r.at[row_of(k, 0)][8 * t + lane_id() / 4]), b.set(1, r.at[row_of(k, 1)][8 * t + lane_id() / 4]);
          products[t].add(a, b);
        }
      }
#pragma unroll
      for (Product& product : products) product.bank();
    }

#pragma unroll
    for (int at = 0; at < 32; ++at) x[at / 4].at[at % 4] = -products[at / 4].entry<true>(at % 4);
    if (!is_identity) for_each_entry(args.c, matrix, 64 * i, left, n, args.solutions, [&](int t, int e, const Real* given) { x[t].at[e] += *given; });
    else if (i == last) set_diagonal(x, columns, unit);
    Stage<64>& r = take(i, i);
    __syncthreads();
    if (const int j = threadIdx.x; j < min(64, n - 64 * i)) r.at[j][j] = 1 / r.at[j][j];
    __syncthreads();
    if (!has_columns) continue;
    solve_diagonal(r, x);
#pragma unroll
    for (int t = 0; t < 8; ++t)
      if (i > 1) kept(i, t) = x[t];
#pragma unroll
    for (int at = 0; at < 32; ++at) of_inverse = fma(x[at / 4].at[at % 4], x[at / 4].at[at % 4], of_inverse);
    if (!is_identity) for_each_entry(args.x, matrix, 64 * i, left, n, args.solutions, [&](int t, int e, Real* solution) { *solution = x[t].at[e]; });
  }

  of_r = lanes_sum(of_r), of_inverse = lanes_sum(of_inverse);
  if (is_identity && lane_id() < 2) *args.squares.at(matrix, 4 * strip + warp_id(), lane_id()) = lane_id() ? of_inverse : of_r;
}
