// Reading a matrix, in any of the FORMATS that the kernel is compiled for. matrix.py has the layout.
#pragma once
#include "weights/unpacking.cuh"

constexpr int SLAB = WARPS * STRIP;

template <int FORMAT>
struct Format {
  static constexpr int VALUE = FORMAT;
};

__device__ constexpr u32 unit_bytes_in(int format) {
  return format == PACKED ? PACKED_UNIT_BYTES : format == FP8 ? FP8_UNIT_BYTES : format == NF4 ? NF4_UNIT_BYTES : BF16_UNIT_BYTES;
}

struct Matrix {
  const char* data;
  int tiles;   // of TILE rows
  u16 strips;  // of STRIP columns
  u16 format;

  __device__ bool is(int which) const { return FORMATS == 1 << which || (FORMATS >> which & 1 && format == which); }
  __device__ bool is_quantised() const { return is(FP8) || is(NF4); }
  __device__ int columns() const { return strips * STRIP; }
  __device__ u32 slab_strips(int slab) const { return min(WARPS, strips - slab * WARPS); }

  __device__ u32 unit_bytes() const { return unit_bytes_in(is(PACKED) ? PACKED : is(FP8) ? FP8 : is(NF4) ? NF4 : BF16); }

  // Calls act(Format<...>()) for its own.
  template <int CANDIDATE = NF4, class Act>
  __device__ void with_format(Act act) const {
    if constexpr (FORMATS >> CANDIDATE & 1)
      if (CANDIDATE == BF16 || format == CANDIDATE) return act(Format<CANDIDATE>());
    if constexpr (CANDIDATE > BF16) with_format<CANDIDATE - 1>(act);
  }

  __device__ const char* unit(int tile, u32 strip) const {
    const u32 slab = strip / WARPS;
    return data + u64(slab * WARPS * tiles + tile * slab_strips(slab) + strip % WARPS) * unit_bytes();
  }
};

// A strip of 16 rows as the first operand of a product, in steps of 16 columns.
using Operand = uint4[STRIP / 16];

// In any format but bf16. This lane's upper and lower rows of the operand are `rows` of `units`.
template <int FORMAT, class Levels>
__device__ inline void unpack(const char* const (&units)[2], const int (&rows)[2], const Levels& levels, const volatile bool* is_late, Operand& operand) {
  const u32 member = lane_id() % 4;
  RowWords words[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if constexpr (FORMAT == NF4) unpack_nf4(units[r], rows[r], member, words[r], levels);
    if constexpr (FORMAT == FP8) unpack_fp8(units[r], rows[r], member, words[r]);
    if constexpr (FORMAT == PACKED) unpack_lossless(units[r], rows[r], member, words[r], is_late);
  }
#pragma unroll
  for (int i = 0; i < STRIP / 16; ++i) operand[i] = make_uint4(words[0][2 * i], words[1][2 * i], words[0][2 * i + 1], words[1][2 * i + 1]);
  if constexpr (FORMAT == PACKED) __syncwarp();  // exceptions part the lanes
}

// Two neighbouring weights of a table's row, straight from memory. A packed matrix may hold anything in its padding.
__device__ inline float2 weight_pair(const Matrix& matrix, u32 row, u32 column, u32 width) {
  const char* const unit = matrix.unit(row / TILE, column / STRIP);
  const u32 word = column % STRIP / 8, member = column % 8 / 2;
  u32 pair = 0;
  if (matrix.is(PACKED)) {
    RowWords words;
    unpack_lossless(unit, row % TILE, member, words, nullptr);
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
