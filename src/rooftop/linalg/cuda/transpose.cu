// Copies row-major matrices to column-major ones, reading and writing whole lines.
#include "matrices.cuh"

struct Arguments {
  Matrices source, target;
  int rows, columns;
};

extern "C" __global__ void __launch_bounds__(256) transpose(const __grid_constant__ Arguments args) {
  auto& tile = shared_as<float[64][65]>();
  const int across = ceil_div(args.columns, 64), down = ceil_div(args.rows, 64);
  const int left = blockIdx.x % across * 64, top = blockIdx.x / across % down * 64, matrix = blockIdx.x / across / down;
  const int rows = args.rows - top, columns = args.columns - left;
  const int fast = threadIdx.x % 64, slow = threadIdx.x / 64;

  const float* const source = args.source.at(matrix, top + slow, left + fast);
  float entries[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) entries[i] = slow + 4 * i < rows && fast < columns ? source[4 * i * args.source.row_stride] : 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) tile[slow + 4 * i][fast] = entries[i];
  __syncthreads();

  float* const target = args.target.at(matrix, top + fast, left + slow);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (fast < rows && slow + 4 * i < columns) target[4 * i * args.target.column_stride] = tile[fast][slow + 4 * i];
  }
}
