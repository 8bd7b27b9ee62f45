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
  static constexpr int SCALE = FORMAT_SCALES[NUMBER];
  static constexpr bool IS_QUANTISED = GROUP > 0;
};

struct Lossless {
  static constexpr int CODE = PACKED, GROUP = 0;
  static constexpr bool IS_QUANTISED = false;
};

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

// A lane's 16 bytes of a row, in the first of a unit's planes of 32 such.
__device__ inline const uint4* lanes_bytes(const char* unit, u32 row, u32 member) {
  return reinterpret_cast<const uint4*>(unit) + (row ^ (row >> 1 & 1)) * 4 + member;
}

// What a lane of a tensor-core operand reads of ROWS neighbouring rows of a unit. It stands for WORDS words of each,
// from FIRST on, where word i has the columns 8i + 2 * member and the next. All reading is done at its making.
// pairs.cuh has the same for the codes from E2M1 on.
template <class F, int ROWS = 1, int FIRST = 0, int WORDS = STRIP / 8, bool = (F::CODE >= E2M1)>
class Coded {
  static constexpr int BYTE_PLANES = F::CODE == NF4 ? 0 : 2, SCALES = F::IS_QUANTISED ? STRIP / F::GROUP : 1;
  struct alignas(WORDS) Nibbles { u32 words[WORDS / 4]; };
  struct alignas(4 * SCALES) Scales { float values[SCALES]; };

  u32 first_word;  // of the unit's high bytes, which have 32 for each row
  uint4 bytes[ROWS][WORDS / 8];
  Nibbles nibbles[ROWS];
  Scales scales[ROWS];
  u32 bases[ROWS];
  u64 exceptions;

  __device__ u32 four_bytes(int r, int i) const { return reinterpret_cast<const u32*>(bytes[r])[i]; }

  // A quantised weight is its level times its group's scale in float32, rounded to bf16.
  __device__ u32 scaled(float2 levels, int r, int word) const {
    const float scale = scales[r].values[(FIRST + word) * 8 * SCALES / STRIP];
    return ptx::pack_bf16(levels.x * scale, levels.y * scale);
  }

  template <class Spills>
  __device__ void find_high_bytes(u32 (&high)[ROWS][WORDS / 2], Spills spills) const {
    constexpr u32 KEPT = 0x87878787, OWN = WORDS / 2;
#pragma unroll
    for (int i = 0; i < ROWS * OWN; ++i) {
      const u32 codes = nibbles[i / OWN].words[i % OWN / 2];
      high[i / OWN][i % OWN] = ((i % 2 ? codes >> 4 | codes << 28 : codes) & KEPT) + bases[i / OWN] * 0x01010101u;
    }
    if (!exceptions) return;
    if (i64(exceptions) >= 0) {
#pragma unroll 1
      for (u64 left = exceptions; left; left >>= 16) {
        const u32 record = u16(left), word = (record >> 2 & 255) - first_word, drop = record >> 10 << (3 + record % 4 * 8);
        const u32 which = word & ~(32 * (ROWS - 1) + OWN - 1) ? 0 : 1 << (word % OWN + word / 32 * OWN);
#pragma unroll
        for (int i = 0; i < ROWS * OWN; ++i) ptx::subtract_if(high[i / OWN][i % OWN], drop, which & 1 << i);
      }
    } else if (const u32* const all = spills()) {
      const u32* const spilled = all + u64(u32(exceptions)) * (UNIT_WEIGHTS / 4) + first_word;
#pragma unroll
      for (int i = 0; i < ROWS * OWN; ++i) high[i / OWN][i % OWN] = __ldg(spilled + i / OWN * 32 + i % OWN);
    }
  }

 public:
  __device__ Coded(const char* unit, u32 first_row, u32 member) : first_word((first_row * 4 + member) * 8 + FIRST / 2) {
    const char* const header = unit + UNIT_WEIGHTS * 3 / 2;
    if constexpr (F::CODE == PACKED) exceptions = *reinterpret_cast<const u64*>(header + TILE);
#pragma unroll
    for (u32 r = 0; r < ROWS; ++r) {
      const u32 row = first_row + r;
      const uint4* const own = lanes_bytes(unit, row, member);
#pragma unroll
      for (int i = 0; BYTE_PLANES && i < WORDS / 8; ++i) bytes[r][i] = own[(FIRST / 8 + i) * 32];
      if constexpr (F::CODE != E4M3) nibbles[r] = reinterpret_cast<const Nibbles*>(own + BYTE_PLANES * 32)[FIRST / WORDS];
      if constexpr (F::CODE == PACKED) bases[r] = reinterpret_cast<const u8*>(header)[row];
      else scales[r] = (reinterpret_cast<const Scales*>(unit + F::UNIT_BYTES) - TILE)[row];
    }
  }

  // Fills words[row][word]. spills() gives the matrix's, or null if they must not be read. Few units ask.
  template <class Levels, class Spills>
  __device__ void unpack(u32 (*words)[WORDS], const Levels& levels, Spills spills) const {
    u32 high[ROWS][WORDS / 2];
    if constexpr (F::CODE == PACKED) find_high_bytes(high, spills);
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
      for (int i = 0; i < WORDS; ++i) {
        if constexpr (F::CODE == PACKED) words[r][i] = __byte_perm(four_bytes(r, i / 2), high[r][i / 2], i % 2 ? 0x7362 : 0x5140);
        if constexpr (F::CODE == E4M3) words[r][i] = scaled(ptx::unpack_e4m3(four_bytes(r, i / 2), i % 2), r, i);
        if constexpr (F::CODE == NF4) words[r][i] = scaled(levels(nibbles[r].words[i / 4], i % 4), r, i);
      }
  }
};
