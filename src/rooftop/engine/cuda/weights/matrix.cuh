// Reading a matrix, in any of the FORMATS that the kernel is compiled for. matrix.py has the layout.
#pragma once
#include "weights/pairs.cuh"

constexpr int SLAB = WARPS * STRIP;
constexpr bool HAS_QUANTISED = CODES & ~(1 << BF16 | 1 << PACKED);

struct Matrix {
  const char* data;
  int tiles;   // of TILE rows
  u16 strips;  // of STRIP columns
  u16 format;  // its number among the kernel's

  // Calls act(Format<...>()) for its own.
  template <int CANDIDATE = FORMATS - 1, class Act>
  __device__ auto with_format(Act act) const {
    if constexpr (CANDIDATE > 0)
      if (format != CANDIDATE) return with_format<CANDIDATE - 1>(act);
    return act(Format<CANDIDATE>());
  }

  __device__ bool is_packed() const { return with_format([](auto f) { return decltype(f)::CODE == PACKED; }); }
  __device__ bool is_quantised() const { return with_format([](auto f) { return bool(decltype(f)::IS_QUANTISED); }); }
  __device__ u32 unit_bytes() const { return with_format([](auto f) { return u32(decltype(f)::UNIT_BYTES); }); }
  __device__ int columns() const { return strips * STRIP; }
  __device__ int segments() const { return min(WARPS, int(strips)); }
  __device__ u32 slab_strips(int slab) const { return min(WARPS, strips - slab * WARPS); }

  // A packed matrix's last unit is followed by the address of its spills.
  __device__ const u32* spills() const { return *reinterpret_cast<const u32* const*>(data + u64(tiles) * strips * unit_bytes()); }

  __device__ u64 slab_bytes() const { return u64(tiles) * (WARPS * unit_bytes()); }  // of any but the last

  __device__ const char* unit(int tile, u32 strip) const {
    const u32 slab = strip / WARPS;
    return data + u64(slab * WARPS * tiles + tile * slab_strips(slab) + strip % WARPS) * unit_bytes();
  }
};

// In a bf16 unit the even rows come first.
__device__ inline u32 place_of_row(u32 row) { return row % 2 * 4 + row / 2; }

// A lane's words of an upper and a lower row, as the first operand of a product, in steps of 16 columns.
template <class F, int STEPS>
__device__ inline void interleave(const u32 (&words)[2][2 * STEPS], uint4 (&operand)[STEPS]) {
#pragma unroll
  for (int i = 0; i < STEPS; ++i) operand[i] = make_uint4(words[0][2 * i], words[1][2 * i], words[0][2 * i + 1], words[1][2 * i + 1]);
  if constexpr (F::CODE == PACKED) __syncwarp();  // exceptions part the lanes
}

// Two neighbouring weights of a table's row, straight from memory. A packed matrix may hold anything in its padding.
__device__ inline float2 weight_pair(const Matrix& matrix, u32 row, u32 column, u32 width) {
  const char* const unit = matrix.unit(row / TILE, column / STRIP);
  const u32 word = column % STRIP / 8, member = column % 8 / 2;
  u32 pair = 0;
  if (matrix.is_packed()) {
    u32 words[STRIP / 8];
    Coded<Lossless>(unit, row % TILE, member).unpack(&words, nullptr, [&] { return matrix.spills(); });
#pragma unroll
    for (u32 i = 0; i < STRIP / 8; ++i) pair |= i == word ? words[i] : 0;
  } else {
    pair = reinterpret_cast<const u32*>(unit)[word * 32 + place_of_row(row % TILE) * 4 + member];
  }
  return unpack_bf16(column + 1 < width ? pair : column < width ? u16(pair) : 0);
}

__device__ inline float2 embedded(const Matrix& table, int token, int column, int width, float scale) {
  const float2 pair = weight_pair(table, token, column, width);
  return make_float2(pair.x * scale, pair.y * scale);
}
