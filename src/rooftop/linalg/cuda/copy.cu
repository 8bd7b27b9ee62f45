// Copies to column-major matrices, reading and writing whole lines.
#include "matrices.cuh"

struct Arguments {
  Matrices source, target;
  int batch, rows, columns;
  int source_rows;  // the target's later ones become zero
  int only_upper;   // pack also writes zeros below the diagonal
};

// From row-major matrices.
extern "C" __global__ void __launch_bounds__(256) transpose(const __grid_constant__ Arguments args) {
  auto& tile = shared_as<Real[64][65]>();
  const int across = ceil_div(args.columns, 64), down = ceil_div(args.rows, 64);
  const int left = blockIdx.x % across * 64, top = blockIdx.x / across % down * 64, matrix = blockIdx.x / across / down;
  const int rows = args.rows - top, columns = args.columns - left;
  const int fast = threadIdx.x % 64, slow = threadIdx.x / 64;

  const Real* const source = args.source.at(matrix, top + slow, left + fast);
  Real entries[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) entries[i] = top + slow + 4 * i < args.source_rows && fast < columns ? source[4 * i * args.source.row_stride] : 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) tile[slow + 4 * i][fast] = entries[i];
  __syncthreads();

  Real* const target = args.target.at(matrix, top + fast, left + slow);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (fast < rows && slow + 4 * i < columns) target[4 * i * args.target.column_stride] = tile[fast][slow + 4 * i];
  }
}

// From any matrices, or from the identity if there are none, to dense ones.
// A block takes 2048 entries, of however many matrices.
extern "C" __global__ void __launch_bounds__(256) pack(const __grid_constant__ Arguments args) {
  const u32 rows = args.rows, columns = args.columns;
  const u64 start = u64(blockIdx.x) * 2048, earlier_columns = start / rows;
  const u32 first_row = start % rows, first_column = earlier_columns % columns, first_matrix = earlier_columns / columns;

  Real entries[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 down = first_row + 256 * i + threadIdx.x, across = first_column + down / rows;
    const u32 row = down % rows, column = across % columns, matrix = first_matrix + across / columns;
    const bool is_kept = matrix < args.batch && row < args.source_rows && !(args.only_upper && row > column);
    entries[i] = !is_kept ? 0 : args.source.data ? *args.source.at(matrix, row, column) : row == column;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u64 index = start + 256 * i + threadIdx.x;
    if (index < u64(args.batch) * rows * columns) args.target.data[index] = entries[i];
  }
}
