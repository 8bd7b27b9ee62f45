// Products on tensor cores, 16 x 8 x 8 at a time.
//
// They take float64 as it is. A float32 is the sum of two TF32 numbers, and three of their four products matter. The
// low one is kept 2^12 times too large, so that it loses no bits near underflow. With TF32 set, only the high one is used.
#pragma once
#include "matrices.cuh"

constexpr float LOW_SCALE = 0x1p12f;

template <int COUNT, class Entry = Real>
struct Operand {
  u32 high[COUNT], low[COUNT];

  __device__ void set(int i, float value) {
    if constexpr (TF32) {
      high[i] = ptx::round_tf32(value);
    } else {
      high[i] = __float_as_uint(value) + 0x1000 & ~0x1fffu;  // may lose a NaN, which the low part keeps
      low[i] = __float_as_uint((value - __uint_as_float(high[i])) * LOW_SCALE);
    }
  }
};

template <int COUNT>
struct Operand<COUNT, double> {
  double at[COUNT];

  __device__ void set(int i, double value) { at[i] = value; }
};

// A lane's four entries of a 16 x 8 product. Tensor cores round their float32 sums toward zero, and that bias
// grows with every step. So the small terms are summed apart, and `high` is banked every few steps.
struct SplitProduct {
  float high[4], low[4], banked[4];

  __device__ void add(const Operand<4, float>& a, const Operand<2, float>& b) {
    if constexpr (!TF32) ptx::mma_tf32(low, a.low, b.high);
    ptx::mma_tf32(high, a.high, b.high);
    if constexpr (!TF32) ptx::mma_tf32(low, a.high, b.low);
  }

  __device__ void bank() {
#pragma unroll
    for (int i = 0; i < 4; ++i) banked[i] += high[i], high[i] = 0;
  }

  template <bool IS_BANKED>
  __device__ float entry(int i) const {
    const float sum = IS_BANKED ? banked[i] : high[i];
    return TF32 ? sum : fmaf(low[i], 1 / LOW_SCALE, sum);
  }
};

struct DoubleProduct {
  double sums[4];

  __device__ void add(const Operand<4, double>& a, const Operand<2, double>& b) { ptx::mma_f64(sums, a.at, b.at); }
  __device__ void bank() {}
  template <bool>
  __device__ double entry(int i) const { return sums[i]; }
};

using Product = Either<DOUBLE, DoubleProduct, SplitProduct>::Type;
