// Reading a matrix, in either format. matrix.py has the layout, and packing.py the packed unit.
#pragma once
#include <constants.cuh>
#include <warp.cuh>

constexpr int SLAB = WARPS * STRIP;
constexpr int UNIT_WEIGHTS = TILE * STRIP;

struct Matrix {
  const char* data;
  int tiles;    // of TILE rows
  u16 strips;   // of STRIP columns
  u16 format;

  __device__ int columns() const { return strips * STRIP; }
  __device__ bool is_packed() const { return MAY_BE_PACKED && format == PACKED; }
  __device__ u32 unit_bytes() const { return is_packed() ? PACKED_UNIT_BYTES : 2 * UNIT_WEIGHTS; }
  __device__ u32 slab_strips(int slab) const { return min(WARPS, strips - slab * WARPS); }

  __device__ const char* unit(int tile, u32 strip) const {
    const u32 slab = strip / WARPS;
    return data + u64(slab * WARPS * tiles + tile * slab_strips(slab) + strip % WARPS) * unit_bytes();
  }
};

// What a lane of a tensor-core operand holds of one row of a strip: word i has columns 8i + 2 * member and the next.
using RowWords = u32[STRIP / 8];

// `is_whole` says that the unit has arrived, so that an address in it may be followed.
__device__ inline void unpack_row(const char* unit, u32 row, u32 member, RowWords& words, bool is_whole = true) {
  constexpr u32 CODES = 0x87878787;
  const uint4* const lanes = reinterpret_cast<const uint4*>(unit) + (row ^ (row >> 1 & 1)) * 4 + member;
  const uint4 first = lanes[0], second = lanes[32], four = lanes[64];
  const u32 low[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
  const u32 codes[] = {four.x, four.y, four.z, four.w};
  const char* const header = unit + UNIT_WEIGHTS * 3 / 2;
  const u32 base = reinterpret_cast<const unsigned char*>(header)[row] * 0x01010101u;
  u64 exceptions = *reinterpret_cast<const u64*>(header + TILE);

  u32 high[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    high[2 * i] = (codes[i] & CODES) + base;
    high[2 * i + 1] = ((codes[i] >> 4 | codes[i] << 28) & CODES) + base;
  }
  if (exceptions) {
    const u32 lane = row * 4 + member;
    if (i64(exceptions) >= 0) {
#pragma unroll 1
      for (; exceptions; exceptions >>= 16) {
        const u32 record = u16(exceptions), word = (record >> 2 & 255) - lane * 8, drop = record >> 10 << (3 + record % 4 * 8);
#pragma unroll
        for (u32 i = 0; i < 8; ++i) high[i] -= i == word ? drop : 0;
      }
    } else if (is_whole) {
      const u32* const spilled = reinterpret_cast<const u32*>(exceptions << 1 >> 1) + lane * 8;
#pragma unroll
      for (int i = 0; i < 8; ++i) high[i] = __ldg(spilled + i);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) words[2 * i] = __byte_perm(low[i], high[i], 0x5140), words[2 * i + 1] = __byte_perm(low[i], high[i], 0x7362);
}

// A strip of 16 rows as the first operand of a product, in steps of 16 columns.
using Operand = uint4[STRIP / 16];

// This lane's `upper` and `lower` rows of the operand are those of two packed units.
__device__ inline void unpack_operand(const char* upper_unit, int upper, const char* lower_unit, int lower, Operand& operand, bool is_whole = true) {
  RowWords a, b;
  unpack_row(upper_unit, upper, lane_id() % 4, a, is_whole);
  unpack_row(lower_unit, lower, lane_id() % 4, b, is_whole);
#pragma unroll
  for (int i = 0; i < STRIP / 16; ++i) operand[i] = make_uint4(a[2 * i], b[2 * i], a[2 * i + 1], b[2 * i + 1]);
  __syncwarp();
}

// Two neighbouring weights of a row, straight from memory. A packed matrix may hold anything in its padding.
__device__ inline float2 weight_pair(const Matrix& matrix, u32 row, u32 column, u32 width) {
  const char* const unit = matrix.unit(row / TILE, column / STRIP);
  const u32 word = column % STRIP / 8, member = column % 8 / 2;
  u32 pair = 0;
  if (matrix.is_packed()) {
    RowWords words;
    unpack_row(unit, row % TILE, member, words);
#pragma unroll
    for (u32 i = 0; i < STRIP / 8; ++i) pair |= i == word ? words[i] : 0;
  } else {
    pair = reinterpret_cast<const u32*>(unit)[word * 32 + row % TILE * 4 + member];
  }
  return unpack_bf16(column + 1 < width ? pair : column < width ? u16(pair) : 0);
}
