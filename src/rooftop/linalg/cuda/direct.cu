// Applies reflectors one after another, for columns short enough that LANES lanes hold one, ROWS entries each.
// Tiles of 64 would be mostly padding here, and this takes one launch and no workspace.
#include "matrices.cuh"

struct Arguments {
  Matrices v, source, target;  // no source means the identity
  Vectors tau;
  int batch, rows, reflectors, columns;
  int forward;
};

extern "C" __global__ void __launch_bounds__(128) direct(const __grid_constant__ Arguments args) {
  const i64 index = i64(blockIdx.x) * (128 / LANES) + threadIdx.x / LANES;
  const bool exists = index < i64(args.batch) * args.columns;  // the others keep their warps whole
  const int matrix = exists ? index / args.columns : 0, column = index % args.columns;
  const int lane = threadIdx.x % LANES, rows = exists ? args.rows : 0;

  float c[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const int row = lane + LANES * r;
    c[r] = row >= rows ? 0 : args.source.data ? *args.source.at(matrix, row, column) : row == column;
  }

#pragma unroll 4
  for (int step = 0; step < args.reflectors; ++step) {
    const int j = args.forward ? step : args.reflectors - 1 - step;
    const float* const stored = args.v.at(matrix, 0, j) + lane;
    float v[ROWS], product = 0;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const int row = lane + LANES * r;
      v[r] = row > j && row < rows ? __ldg(stored + LANES * r) : row == j;
      product = fmaf(v[r], c[r], product);
    }
    const float weight = __ldg(args.tau.at(matrix, j, 0)) * lanes_sum<LANES>(product);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) c[r] = fmaf(-weight, v[r], c[r]);
  }

#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    if (const int row = lane + LANES * r; row < rows) args.target.at(matrix, 0, column)[row] = c[r];
  }
}
