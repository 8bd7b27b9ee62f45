// LAPACK's reflector for a column (alpha, x), from alpha and the plain sum of x's squares.
//
// Two powers of two make that sum safe. Each column is first scaled into a tame range, so that nothing
// overflows. What elimination leaves of it may still underflow; then x is lifted and summed again.
#pragma once
#include "matrices.cuh"

constexpr int TAME_EXPONENT = 30;
constexpr float UNDERFLOWING_SQUARES = 0x1p-104f;
constexpr float LIFT = 0x1p96f;           // takes any such x, if not zero, to between 2^-53 and 2^44
constexpr float DWARFS_LIFTED = 0x1p-36f;  // beside a larger alpha, such an x adds nothing to the norm

// The power of two nearest to 1 that takes a column of this size to between 2^-30 and 2^31.
__device__ inline float taming_scale(float size) {
  const int exponent = int(__float_as_uint(size) >> 23 & 0xff) - 127;
  const int shift = min(max(exponent, -TAME_EXPONENT), TAME_EXPONENT) - exponent;
  return __uint_as_float(u32(127 + shift) << 23);
}

struct Reflector {
  float beta;  // R's diagonal entry
  float tau;
  float to_v;  // v = x * to_v, lifted or not
};

// The fast root and reciprocal, each with a Newton step: this is on every column's critical path.
__device__ inline Reflector plain_reflector(float alpha, float squares) {
  const float size = fabsf(alpha), sum = fmaf(alpha, alpha, squares), inverse = ptx::reciprocal_root(sum);
  float norm = sum * inverse;
  norm = fmaf(fmaf(-norm, norm, sum), 0.5f * inverse, norm);
  float cosine = size * inverse;
  cosine = fmaf(fmaf(-cosine, norm, size), inverse, cosine);
  float to_v = ptx::reciprocal(size + norm);
  to_v = fmaf(fmaf(-to_v, size + norm, 1), to_v, to_v);
  return alpha >= 0 ? Reflector{-norm, 1 + cosine, to_v} : Reflector{norm, 1 + cosine, -to_v};
}

__device__ inline Reflector lifted_reflector(float alpha, float lifted_squares) {
  if (lifted_squares == 0) return {alpha, 0, 0};
  if (fabsf(alpha) >= DWARFS_LIFTED) return {-alpha, 2, ptx::reciprocal(alpha) * (0.5f / LIFT)};
  Reflector reflector = plain_reflector(alpha * LIFT, lifted_squares);
  reflector.beta *= 1 / LIFT;
  return reflector;
}
