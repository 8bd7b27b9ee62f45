// Reading a matrix, in any of the FORMATS that the kernel is compiled for. matrix.py has the layout.
#pragma once
#include "unpacking.cuh"

constexpr int SLAB = WARPS * STRIP;

struct Matrix {
  const char* data;
  int tiles;   // of TILE rows
  u16 strips;  // of STRIP columns
  u16 format;

  __device__ bool is(int which) const { return FORMATS == 1 << which || (FORMATS >> which & 1 && format == which); }
  __device__ bool is_quantised() const { return is(FP8) || is(NF4); }
  __device__ int columns() const { return strips * STRIP; }
  __device__ u32 slab_strips(int slab) const { return min(WARPS, strips - slab * WARPS); }

  __device__ u32 unit_bytes() const {
    return is(PACKED) ? PACKED_UNIT_BYTES : is(FP8) ? FP8_UNIT_BYTES : is(NF4) ? NF4_UNIT_BYTES : BF16_UNIT_BYTES;
  }

  __device__ const char* unit(int tile, u32 strip) const {
    const u32 slab = strip / WARPS;
    return data + u64(slab * WARPS * tiles + tile * slab_strips(slab) + strip % WARPS) * unit_bytes();
  }
};

// A strip of 16 rows as the first operand of a product, in steps of 16 columns.
using Operand = uint4[STRIP / 16];

// Makes operands of any format but bf16, a warp at a time.
class Unpacker {
  const float level = FORMATS >> NF4 & 1 ? nf4_level_of_lane() : 0;

 public:
  // This lane's rows of the operand are `upper` and `lower` in their units.
  __device__ void operator()(const Matrix& matrix, const char* upper_unit, int upper, const char* lower_unit, int lower, Operand& operand, bool is_whole) const {
    const u32 member = lane_id() % 4;
    RowWords a, b;
    if (matrix.is(FP8)) unpack_fp8(upper_unit, upper, member, a), unpack_fp8(lower_unit, lower, member, b);
    else if (matrix.is(NF4)) unpack_nf4(upper_unit, upper, member, a, level), unpack_nf4(lower_unit, lower, member, b, level);
    else if (FORMATS >> PACKED & 1) unpack_lossless(upper_unit, upper, member, a, is_whole), unpack_lossless(lower_unit, lower, member, b, is_whole);
    else __builtin_unreachable();
#pragma unroll
    for (int i = 0; i < STRIP / 16; ++i) operand[i] = make_uint4(a[2 * i], b[2 * i], a[2 * i + 1], b[2 * i + 1]);
    __syncwarp();
  }
};

// Two neighbouring weights of a table's row, straight from memory. A packed matrix may hold anything in its padding.
__device__ inline float2 weight_pair(const Matrix& matrix, u32 row, u32 column, u32 width) {
  const char* const unit = matrix.unit(row / TILE, column / STRIP);
  const u32 word = column % STRIP / 8, member = column % 8 / 2;
  u32 pair = 0;
  if (matrix.is(PACKED)) {
    RowWords words;
    unpack_lossless(unit, row % TILE, member, words, true);
#pragma unroll
    for (u32 i = 0; i < STRIP / 8; ++i) pair |= i == word ? words[i] : 0;
  } else {
    pair = reinterpret_cast<const u32*>(unit)[word * 32 + row % TILE * 4 + member];
  }
  return unpack_bf16(column + 1 < width ? pair : column < width ? u16(pair) : 0);
}

__device__ inline float2 embedded(const Matrix& table, int token, int column, int width, float scale) {
  const float2 pair = weight_pair(table, token, column, width);
  return make_float2(pair.x * scale, pair.y * scale);
}
