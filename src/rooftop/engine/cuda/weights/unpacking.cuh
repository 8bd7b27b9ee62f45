// From the units of packing.py to bf16 in registers.
#pragma once
#include <constants.cuh>
#include <warp.cuh>

constexpr int UNIT_WEIGHTS = TILE * STRIP;

// One of the FORMATS that the kernel is compiled for.
template <int NUMBER>
struct Format {
  static constexpr int CODE = FORMAT_CODES[NUMBER], UNIT_BYTES = FORMAT_UNIT_BYTES[NUMBER];
  static constexpr int GROUP = FORMAT_GROUPS[NUMBER];  // columns that share a scale
  static constexpr bool IS_QUANTISED = GROUP > 0;
};

// What a lane of a tensor-core operand holds of one row of a strip: word i has columns 8i + 2 * member and the next.
using RowWords = u32[STRIP / 8];

// A lane's first 16 bytes of a unit.
__device__ inline const uint4* lane_bytes(const char* unit, u32 row, u32 member) {
  return reinterpret_cast<const uint4*>(unit) + (row ^ (row >> 1 & 1)) * 4 + member;
}

// Unpacks ROWS neighbouring rows of a unit. spills() gives the matrix's, or null if they must not be read. Few units ask.
template <int ROWS, class Spills>
__device__ inline void unpack_lossless(const char* unit, u32 first_row, u32 member, RowWords* words, Spills spills) {
  constexpr u32 KEPT = 0x87878787;
  const char* const header = unit + UNIT_WEIGHTS * 3 / 2;
  u64 exceptions = *reinterpret_cast<const u64*>(header + TILE);
  u32 low[ROWS][8], high[ROWS][8];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const uint4* const lanes = lane_bytes(unit, first_row + r, member);
    const uint4 first = lanes[0], second = lanes[32], four = lanes[64];
    const u32 lows[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    const u32 codes[] = {four.x, four.y, four.z, four.w};
    const u32 base = reinterpret_cast<const u8*>(header)[first_row + r] * 0x01010101u;
#pragma unroll
    for (int i = 0; i < 8; ++i) low[r][i] = lows[i], high[r][i] = ((i % 2 ? codes[i / 2] >> 4 | codes[i / 2] << 28 : codes[i / 2]) & KEPT) + base;
  }

  if (exceptions) {
    const u32 first_word = (first_row * 4 + member) * 8;  // of the unit's high bytes, which have 32 for each row
    if (i64(exceptions) >= 0) {
#pragma unroll 1
      for (; exceptions; exceptions >>= 16) {
        const u32 record = u16(exceptions), word = (record >> 2 & 255) - first_word, drop = record >> 10 << (3 + record % 4 * 8);
        const u32 which = word & ~(32 * (ROWS - 1) + 7) ? 0 : 1 << (word % 8 + word / 32 * 8);
#pragma unroll
        for (int i = 0; i < 8 * ROWS; ++i) ptx::subtract_if(high[i / 8][i % 8], drop, which & 1 << i);
      }
    } else if (const u32* const all = spills()) {
      const u32* const spilled = all + u64(u32(exceptions)) * (UNIT_WEIGHTS / 4) + first_word;
#pragma unroll
      for (int i = 0; i < 8 * ROWS; ++i) high[i / 8][i % 8] = __ldg(spilled + i / 8 * 32 + i % 8);
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
#pragma unroll
    for (int i = 0; i < 8; ++i) words[r][2 * i] = __byte_perm(low[r][i], high[r][i], 0x5140), words[r][2 * i + 1] = __byte_perm(low[r][i], high[r][i], 0x7362);
}

// A quantised weight is its level times its group's scale in float32, rounded to bf16. The scales end the unit.
template <class F>
struct alignas(4 * STRIP / F::GROUP) RowScales {
  float values[STRIP / F::GROUP];

  __device__ static RowScales of(const char* unit, u32 row) { return (reinterpret_cast<const RowScales*>(unit + F::UNIT_BYTES) - TILE)[row]; }
  __device__ u32 times(float2 levels, int word) const {
    const float scale = values[word * 8 / F::GROUP];
    return ptx::pack_bf16(levels.x * scale, levels.y * scale);
  }
};

template <class F>
__device__ inline void unpack_e4m3(const char* unit, u32 row, u32 member, RowWords& words) {
  const uint4 first = lane_bytes(unit, row, member)[0], second = lane_bytes(unit, row, member)[32];
  const u32 codes[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
  const auto scales = RowScales<F>::of(unit, row);
#pragma unroll
  for (int i = 0; i < STRIP / 8; ++i) words[i] = scales.times(ptx::unpack_e4m3(codes[i / 2] >> i % 2 * 16), i);
}

__device__ inline float nf4_level(u32 code) { return __uint_as_float(NF4_LEVEL_BITS[code % 16]); }

// Each of these gives the two levels of a word's byte.

// Lane l holds level l % 16, so that a shuffle looks a code up and ignores the bits above it.
struct LevelsInLanes {
  const float level = nf4_level(lane_id());

  __device__ float2 operator()(u32 word, int byte) const {
    return make_float2(__shfl_sync(ALL_LANES, level, word >> (8 * byte + 4)), __shfl_sync(ALL_LANES, level, word >> 8 * byte));
  }
};

// Faster, where there is room. Each lane has its own copy of each pair, in its own banks, and one instruction makes the address.
using LevelTable = float2[256][32];

struct LevelsInTable {
  const u32 own;  // this lane's first pair

  __device__ explicit LevelsInTable(u32 table) : own(table + lane_id() * 8) {}

  __device__ static void fill(LevelTable& table, int threads) {
    for (u32 byte = warp_id(); byte < 256; byte += threads / 32) table[byte][lane_id()] = make_float2(nf4_level(byte >> 4), nf4_level(byte));
  }

  __device__ float2 operator()(u32 word, int byte) const { return ptx::load_shared_pair(__byte_perm(word, own, 0x7604 + 16 * byte)); }
};

template <class F, class Levels>
__device__ inline void unpack_nf4(const char* unit, u32 row, u32 member, RowWords& words, const Levels& levels) {
  const uint4 four = *lane_bytes(unit, row, member);
  const u32 codes[] = {four.x, four.y, four.z, four.w};
  const auto scales = RowScales<F>::of(unit, row);
#pragma unroll
  for (int i = 0; i < STRIP / 8; ++i) words[i] = scales.times(levels(codes[i / 4], i % 4), i);
}
