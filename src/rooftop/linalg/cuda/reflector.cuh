// LAPACK's reflector for a column (alpha, x), from alpha and the plain sum of x's squares.
//
// Two powers of two make that sum safe. Each column is first scaled into a tame range, so that nothing
// overflows. What elimination leaves of it may still underflow; then x is lifted and summed again.
#pragma once
#include "matrices.cuh"

constexpr int TAME_EXPONENT = DOUBLE ? 250 : 30;
constexpr Real UNDERFLOWING_SQUARES = DOUBLE ? 0x1p-960 : 0x1p-104;
constexpr Real LIFT = DOUBLE ? 0x1p700 : 0x1p96;             // after which the squares of any such x are safe
constexpr Real DWARFS_LIFTED = DOUBLE ? 0x1p-440 : 0x1p-36;  // beside a larger alpha, such an x adds nothing to the norm

__device__ inline int exponent_of(Real size) {
  return DOUBLE ? int(__double_as_longlong(size) >> 52 & 0x7ff) - 1023 : int(__float_as_uint(size) >> 23 & 0xff) - 127;
}

__device__ inline Real power_of_two(int exponent) {
  return DOUBLE ? Real(__longlong_as_double(i64(1023 + exponent) << 52)) : Real(__uint_as_float(u32(127 + exponent) << 23));
}

// The least power of two that takes a column of this size into the tame range.
__device__ inline int taming_shift(Real size) { return min(max(exponent_of(size), -TAME_EXPONENT), TAME_EXPONENT) - exponent_of(size); }

// The card's estimates have 20 bits or more, and each Newton step doubles them.
__device__ inline Real reciprocal(Real x) {
  Real y = ptx::reciprocal(x);
#pragma unroll
  for (int step = 0; step < 1 + DOUBLE; ++step) y = fma(fma(-y, x, Real(1)), y, y);
  return y;
}

struct Reflector {
  Real beta;  // R's diagonal entry
  Real tau;
  Real to_v;  // v = x * to_v, lifted or not
};

// No root or division is exact at once, since this is on every column's critical path.
__device__ inline Reflector plain_reflector(Real alpha, Real squares) {
  const Real size = fabs(alpha), sum = fma(alpha, alpha, squares);
  Real inverse = ptx::reciprocal_root(sum);
  if constexpr (DOUBLE) inverse = fma(fma(-sum * inverse, inverse, Real(1)), inverse / 2, inverse);
  Real norm = sum * inverse;
  norm = fma(fma(-norm, norm, sum), inverse / 2, norm);
  Real cosine = size * inverse;
  cosine = fma(fma(-cosine, norm, size), inverse, cosine);
  const Real to_v = reciprocal(size + norm);
  return alpha >= 0 ? Reflector{-norm, 1 + cosine, to_v} : Reflector{norm, 1 + cosine, -to_v};
}

__device__ inline Reflector lifted_reflector(Real alpha, Real lifted_squares) {
  if (lifted_squares == 0) return {alpha, 0, 0};
  if (fabs(alpha) >= DWARFS_LIFTED) return {-alpha, 2, reciprocal(alpha) * (0.5f / LIFT)};
  Reflector reflector = plain_reflector(alpha * LIFT, lifted_squares);
  reflector.beta *= 1 / LIFT;
  return reflector;
}
