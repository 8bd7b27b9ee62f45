// Applies reflectors one after another, for columns short enough that LANES lanes hold COLUMNS of them, ROWS entries each.
// Tiles of 64 would be mostly padding here, and this takes one launch and no workspace.
#include "matrices.cuh"

struct Arguments {
  Matrices v, source, target;  // no source means the identity
  Vectors tau;
  int batch, rows, reflectors, columns;
  int forward;
};

extern "C" __global__ void __launch_bounds__(128) direct(const __grid_constant__ Arguments args) {
  const int strips = ceil_div(args.columns, COLUMNS);
  const i64 index = i64(blockIdx.x) * (128 / LANES) + threadIdx.x / LANES;
  const bool exists = index < i64(args.batch) * strips;  // the others keep their warps whole
  const int matrix = exists ? index / strips : 0, first = index % strips * COLUMNS;
  const int lane = threadIdx.x % LANES, rows = exists ? args.rows : 0;

  Real c[COLUMNS][ROWS];
#pragma unroll
  for (int e = 0; e < COLUMNS * ROWS; ++e) {
    const int column = first + e / ROWS, row = lane + LANES * (e % ROWS);
    const bool inside = row < rows && column < args.columns;
    c[e / ROWS][e % ROWS] = !inside ? 0 : args.source.data ? *args.source.at(matrix, row, column) : row == column;
  }

  // The identity meets the last reflector first, and none changes a column before its own.
  const int steps = args.source.data ? args.reflectors : min(args.reflectors, lanes_max(first + COLUMNS));
#pragma unroll 2
  for (int step = 0; step < steps; ++step) {
    const int j = args.forward ? step : steps - 1 - step;
    const Real* const stored = args.v.at(matrix, 0, j) + lane;
    const Real tau = __ldg(args.tau.at(matrix, j, 0));
    Real v[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const int row = lane + LANES * r;
      v[r] = row > j && row < rows ? __ldg(stored + LANES * r) : row == j;
    }
#pragma unroll
    for (auto& column : c) {
      Real product = 0;
#pragma unroll
      for (int r = 0; r < ROWS; ++r) product = fma(v[r], column[r], product);
      const Real weight = tau * lanes_sum<LANES>(product);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) column[r] = fma(-weight, v[r], column[r]);
    }
  }

#pragma unroll
  for (int e = 0; e < COLUMNS * ROWS; ++e) {
    const int column = first + e / ROWS, row = lane + LANES * (e % ROWS);
    if (row < rows && column < args.columns) args.target.at(matrix, 0, column)[row] = c[e / ROWS][e % ROWS];
  }
}
