// Integers and e2m1 codes become bf16 two at a time. pairs.py lays out their bits and their groups' records.
//
// Masked into place, a code is a tiny bf16 number: an integer times 2^-133, or a level times 2^-126. Every step from
// there is exact but the last, so a weight is rounded once, as if float32 had been used.
#pragma once
#include "weights/unpacking.cuh"

__device__ constexpr u32 twice(u32 half) { return half * 0x10001u; }
__device__ constexpr u32 two_to_the(int power) { return twice((127 + power) << 7); }
__device__ inline u32 times(u32 pair, u32 factors) { return ptx::fma_bf16(pair, factors, twice(0x8000)); }

// For a factor that has more bits than bf16. `low` must have so few that its product is exact.
__device__ inline u32 times_sum(u32 pair, u32 high, u32 low) { return ptx::fma_bf16(pair, high, times(pair, low)); }

// A code's bits go to 15, 8, 7 and 6. Three such patterns fit a half, and one product gathers the bits that they leave.
__device__ inline u32 e2m1_pair(u32 word, int pair) {
  if (pair == 3) word = (word & twice(0x1b)) * (1 << 12 | 1 << 7 | 1 << 2);
  else if (pair) word = word >> 3 * pair | word << (32 - 3 * pair);
  return word & twice(0x81c0);
}

template <class F, int ROWS, int FIRST, int WORDS>
class Coded<F, ROWS, FIRST, WORDS, true> {
  static constexpr int PLANES = F::CODE == UINT8 ? 2 : 1, CODE_WORDS = PLANES * WORDS / 4, IN_PLANE = CODE_WORDS < 4 ? CODE_WORDS : 4;
  static constexpr int RECORD_COLUMNS = F::CODE == E2M1 ? 2 * F::GROUP : F::GROUP;  // that a word of records serves
  static constexpr int RECORDS = ceil_div(8 * WORDS, RECORD_COLUMNS);
  struct alignas(4 * IN_PLANE) Codes { u32 words[IN_PLANE]; };
  struct alignas(RECORDS < 4 ? 4 * RECORDS : 16) Records { u32 words[RECORDS]; };

  Codes codes[ROWS][CODE_WORDS / IN_PLANE];
  Records records[ROWS];

  __device__ u32 four_bytes(int r, int i) const { return codes[r][i / IN_PLANE].words[i % IN_PLANE]; }

  __device__ u32 from_e2m1(int r, int i, u32 record) const {
    const u32 tiny = e2m1_pair(four_bytes(r, i / 4), i % 4);
    const auto own = [&](u32 both) { return i * 8 / F::GROUP % 2 ? ptx::high_twice(both) : ptx::low_twice(both); };
    if constexpr (F::SCALE == BFLOAT16) return times(times(tiny, two_to_the(126)), own(record));
    // Without bit 13 the nudge is too small to matter.
    const u32 scale = ptx::and_or(record, twice(0x7fff), twice(0x2000)), nudge = times(record & twice(0xff80), twice(NUDGE_BITS));
    return times_sum(tiny, own(scale), own(nudge));
  }

  __device__ u32 from_integers(int r, int i, u32 record) const {
    const bool is_high_nibble = F::CODE == UINT4 && i % 2;
    const u32 tiny = F::CODE == UINT8 ? __byte_perm(four_bytes(r, i / 2), 0, i % 2 ? 0x4342 : 0x4140)
                                      : four_bytes(r, i / 4) >> i % 4 / 2 * 8 & twice(is_high_nibble ? 0xf0 : 0x0f);
    const u32 minus_zero = F::SCALE == BFLOAT16  ? ptx::low_twice(record)
                           : F::SCALE == FLOAT16 ? ptx::low_twice(times(record & 0xff, two_to_the(127) | twice(0x8000)))
                                                 : two_to_the(F::CODE == UINT8 ? 1 : -3) | twice(0x8000);
    const u32 steps = ptx::fma_bf16(tiny, two_to_the(is_high_nibble ? 123 : 127), minus_zero);  // (code - zero) / 64
    const float scale = __uint_as_float(F::SCALE == FLOAT16 ? record & ~0xffu : record);
    if constexpr (F::SCALE == BFLOAT16) {
      return times(steps, ptx::high_twice(record));
    } else if constexpr (F::SCALE == FLOAT16 && F::CODE == UINT4) {  // three bits more than bf16, times four
      return times_sum(steps, ptx::high_twice(record), ptx::high_twice(__float_as_uint(scale - unpack_bf16(record).y)));
    } else {
      const float2 wide = unpack_bf16(steps);
      return ptx::pack_bf16(wide.x * scale, wide.y * scale);
    }
  }

 public:
  __device__ Coded(const char* unit, u32 first_row, u32 member) {
#pragma unroll
    for (u32 r = 0; r < ROWS; ++r) {
      const u32 row = first_row + r;
      const uint4* const own = lanes_bytes(unit, row, member);
#pragma unroll
      for (int i = 0; i < CODE_WORDS / IN_PLANE; ++i)
        codes[r][i] = reinterpret_cast<const Codes*>(own + (PLANES * FIRST / 16 + i) * 32)[PLANES == 1 ? FIRST / WORDS : 0];
      records[r] = *reinterpret_cast<const Records*>(unit + PLANES * UNIT_WEIGHTS / 2 + (row * (STRIP / RECORD_COLUMNS) + 8 * FIRST / RECORD_COLUMNS) * 4);
    }
  }

  template <class Levels, class Spills>
  __device__ void unpack(u32 (*words)[WORDS], const Levels&, Spills) const {
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
      for (int i = 0; i < WORDS; ++i) {
        const u32 record = records[r].words[i * 8 / RECORD_COLUMNS];
        if constexpr (F::CODE == E2M1) words[r][i] = from_e2m1(r, i, record);
        else words[r][i] = from_integers(r, i, record);
      }
  }
};
