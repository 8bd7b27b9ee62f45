// Float32 products on tensor cores.
//
// An operand is the sum of two TF32 numbers, and three of their four products matter. The low one is kept
// 2^12 times too large, so that it loses no bits near underflow. With TF32 set, only the high one is used.
#pragma once
#include "matrices.cuh"

constexpr float LOW_SCALE = 0x1p12f;

template <int COUNT>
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

// A lane's four entries of a 16 x 8 product. Tensor cores round their sums toward zero, and that bias
// grows with every step. So the small terms are summed apart, and `high` is taken out every few steps.
struct Product {
  float high[4], low[4];

  __device__ void add(const Operand<4>& a, const Operand<2>& b) {
    if constexpr (!TF32) ptx::mma_tf32(low, a.low, b.high);
    ptx::mma_tf32(high, a.high, b.high);
    if constexpr (!TF32) ptx::mma_tf32(low, a.high, b.low);
  }

  __device__ float plus_low(int i, float sum) const { return TF32 ? sum : fmaf(low[i], 1 / LOW_SCALE, sum); }
};
