// Solves R x = c for a triangle that fits shared memory, and says whether R surely has full rank.
// A thread solves for one column: of c, or of the identity, since the inverse bounds the condition number.
//
// Line j of shared memory holds R's column j, down to the end of its block of STEP rows, and from STEP on the
// solutions' row j. The two do not meet, because the inverse is upper triangular too.
#include "matrices.cuh"

constexpr int STEP = 8;

struct Squares {
  Real of_r, of_inverse;
};

struct Arguments {
  Matrices r, c, x;
  Ranks ranks;
  double rcond;  // with its margin
  int size, solutions, pitch;
};

// Returns the squares of a column's solution, whose rows from `end` on are zero.
__device__ inline Real solve(Real* lines, int pitch, int column, int end, bool is_identity) {
  Real* const own = lines + STEP + column;
  Real squares = 0;
  for (int top = end - STEP; top >= 0; top -= STEP) {
    Real x[STEP];
    const auto eliminate = [&](int j, int rows, Real solved) {
      const Reals<4> r[] = {reals_at<4>(lines + j * pitch + top), reals_at<4>(lines + j * pitch + top + 4)};
#pragma unroll
      for (int i = 0; i < STEP; ++i) x[i] = i < rows ? fma(-r[i / 4].at[i % 4], solved, x[i]) : x[i];
    };
#pragma unroll
    for (int i = 0; i < STEP; ++i) x[i] = is_identity ? top + i == column : own[(top + i) * pitch];
#pragma unroll 4
    for (int j = top + STEP; j < end; ++j) eliminate(j, STEP, own[j * pitch]);
#pragma unroll
    for (int i = STEP - 1; i >= 0; --i) {
      x[i] *= lines[(top + i) * (pitch + 1)];
      eliminate(top + i, i, x[i]);
    }
#pragma unroll
    for (int i = 0; i < STEP; ++i) own[(top + i) * pitch] = x[i], squares = fma(x[i], x[i], squares);
  }
  return squares;
}

extern "C" __global__ void __launch_bounds__(256 * PACK) substitute(const __grid_constant__ Arguments args) {
  const int matrix = blockIdx.x, n = args.size, pitch = args.pitch, padded = ceil_div(n, STEP) * STEP;
  const int columns = n + args.solutions, warps = ceil_div(columns, 32);
  Real* const lines = &shared_as<Real>();
  Squares* const sums = reinterpret_cast<Squares*>(lines + padded * pitch);  // of each warp

  const auto fetch = [&](Real* target, const Matrices& source, int row, int column, bool exists) {
    ptx::copy_async_or_zero<ITEMSIZE>(ptx::shared_address(target), source.at(matrix, exists ? row : 0, exists ? column : 0), exists);
  };
  for (int j = warp_id(); j < padded; j += warps) {
    for (int i = lane_id(); i <= (j | STEP - 1); i += 32) fetch(lines + j * pitch + i, args.r, i, j, i <= j && j < n);
  }
  for (int j = warp_id(); j < args.solutions; j += warps) {
    for (int i = lane_id(); i < padded; i += 32) fetch(lines + i * pitch + STEP + n + j, args.c, i, j, i < n);
  }
  ptx::wait_copies();
  __syncthreads();

  const int column = columns - 1 - int(threadIdx.x);  // so that a last, partial warp has the least work
  const bool is_identity = 0 <= column && column < n;
  Squares squares = {0, 0};
  if (is_identity) {
    for (int i = 0; i <= column; i += 4) {
      const Reals<4> r = reals_at<4>(lines + column * pitch + i);
#pragma unroll
      for (const Real entry : r.at) squares.of_r = fma(entry, entry, squares.of_r);
    }
    lines[column * (pitch + 1)] = 1 / lines[column * (pitch + 1)];
  }
  __syncthreads();

  const int end = is_identity ? (column | STEP - 1) + 1 : column < 0 ? 0 : padded;
  const Real own_squares = solve(lines, pitch, column, end, is_identity);
  squares = {lanes_sum(squares.of_r), lanes_sum(is_identity ? own_squares : 0)};
  if (lane_id() == 0) sums[warp_id()] = squares;
  __syncthreads();

  for (int j = warp_id(); j < args.solutions; j += warps) {
    for (int i = lane_id(); i < n; i += 32) *args.x.at(matrix, i, j) = lines[i * pitch + STEP + n + j];
  }
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < warps; ++warp) squares.of_r += sums[warp].of_r, squares.of_inverse += sums[warp].of_inverse;
    // If one sum underflows the other overflows, which leaves the rank in doubt.
    args.ranks.of(matrix) = args.rcond * sqrt(squares.of_r * squares.of_inverse) <= 1 ? n : IN_DOUBT;
  }
}
