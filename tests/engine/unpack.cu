// Writes a matrix out in bf16 twice: as the persistent kernel unpacks it, and as a pass does. A warp takes a unit.
#include "weights/matrix.cuh"

struct Arguments {
  Matrix matrix;
  u32* by_strips;
  u32* by_halves;
};

template <class F, int ROWS, int FIRST, int WORDS>
__device__ void write(const Matrix& matrix, u32* out) {
  const int tile = blockIdx.x / matrix.strips, strip = blockIdx.x % matrix.strips;
  const int row = lane_id() / 4 * ROWS % TILE, member = lane_id() % 4;
  u32 words[ROWS][WORDS];
  Coded<F, ROWS, FIRST, WORDS>(matrix.unit(tile, strip), row, member).unpack(words, LevelsInLanes(), nullptr);
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
#pragma unroll
    for (int i = 0; i < WORDS; ++i) out[((tile * TILE + row + r) * matrix.strips + strip) * (STRIP / 2) + (FIRST + i) * 4 + member] = words[r][i];
}

extern "C" __global__ void unpack(const __grid_constant__ Arguments args) {
  args.matrix.with_format([&](auto format) {
    using F = decltype(format);
    write<F, 1, 0, 16>(args.matrix, args.by_strips);
    write<F, 2, 0, 8>(args.matrix, args.by_halves), write<F, 2, 8, 8>(args.matrix, args.by_halves);
  });
}
