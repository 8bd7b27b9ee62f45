// From the units of packing.py to bf16 in registers.
#pragma once
#include <constants.cuh>
#include <warp.cuh>

constexpr int UNIT_WEIGHTS = TILE * STRIP;

// What a lane of a tensor-core operand holds of one row of a strip: word i has columns 8i + 2 * member and the next.
using RowWords = u32[STRIP / 8];

// A lane's first 16 bytes of a unit.
__device__ inline const uint4* lane_bytes(const char* unit, u32 row, u32 member) {
  return reinterpret_cast<const uint4*>(unit) + (row ^ (row >> 1 & 1)) * 4 + member;
}

// Once `is_late` is set the unit may not have arrived, and an address in it must not be followed.
__device__ inline void unpack_lossless(const char* unit, u32 row, u32 member, RowWords& words, const volatile bool* is_late) {
  constexpr u32 CODES = 0x87878787;
  const uint4* const lanes = lane_bytes(unit, row, member);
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
    } else if (!is_late || !*is_late) {
      const u32* const spilled = reinterpret_cast<const u32*>(exceptions << 1 >> 1) + lane * 8;
#pragma unroll
      for (int i = 0; i < 8; ++i) high[i] = __ldg(spilled + i);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) words[2 * i] = __byte_perm(low[i], high[i], 0x5140), words[2 * i + 1] = __byte_perm(low[i], high[i], 0x7362);
}

// A quantised weight is its level times its block's scale in float32, rounded to bf16.

__device__ inline void unpack_fp8(const char* unit, u32 row, u32 member, RowWords& words) {
  const uint4 first = lane_bytes(unit, row, member)[0], second = lane_bytes(unit, row, member)[32];
  const u32 codes[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
  const float scale = reinterpret_cast<const float*>(unit + UNIT_WEIGHTS)[row];
#pragma unroll
  for (int i = 0; i < STRIP / 8; ++i) {
    const float2 levels = ptx::unpack_e4m3(codes[i / 2] >> i % 2 * 16);
    words[i] = ptx::pack_bf16(levels.x * scale, levels.y * scale);
  }
}

__device__ inline float nf4_level(u32 code) {
  static constexpr int BITS[] = {NF4_0, NF4_1, NF4_2, NF4_3, NF4_4, NF4_5, NF4_6, NF4_7, NF4_8, NF4_9, NF4_10, NF4_11, NF4_12, NF4_13, NF4_14, NF4_15};
  return __uint_as_float(BITS[code % 16]);
}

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

template <class Levels>
__device__ inline void unpack_nf4(const char* unit, u32 row, u32 member, RowWords& words, const Levels& levels) {
  const uint4 four = *lane_bytes(unit, row, member);
  const u32 codes[] = {four.x, four.y, four.z, four.w};
  const float2 scales = reinterpret_cast<const float2*>(unit + UNIT_WEIGHTS / 2)[row];
#pragma unroll
  for (int i = 0; i < STRIP / 8; ++i) {
    const float2 pair = levels(codes[i / 4], i % 4);
    const float scale = i < STRIP / 16 ? scales.x : scales.y;
    words[i] = ptx::pack_bf16(pair.x * scale, pair.y * scale);
  }
}
