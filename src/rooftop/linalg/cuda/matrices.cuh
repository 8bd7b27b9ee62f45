// A batch of float32 or float64 matrices with any strides, seen from some entry of its first matrix.
#pragma once
#include <constants.cuh>
#include <warp.cuh>

template <bool FIRST, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };

constexpr bool DOUBLE = ITEMSIZE == 8;
using Real = Either<DOUBLE, double, float>::Type;
constexpr int PACK = 16 / ITEMSIZE;  // the entries that one instruction can move

__device__ inline Real not_a_number() { return __uint_as_float(0x7fc00000); }

struct Matrices {
  Real* data;
  i64 matrix_stride, row_stride, column_stride;

  __device__ Real* at(int matrix, int row, int column) const {
    return data + matrix * matrix_stride + row * row_stride + column * column_stride;
  }
};

// A batch of vectors is a batch of matrices with one column.
using Vectors = Matrices;

constexpr int IN_DOUBT = -1;  // in place of a rank

// One 64-bit integer for each matrix.
struct Ranks {
  Vectors words;

  __device__ i64& of(int matrix) const { return *reinterpret_cast<i64*>(words.at(matrix, 0, 0)); }
};

template <int COUNT>
struct alignas(COUNT < PACK ? ITEMSIZE * COUNT : 16) Reals {
  Real at[COUNT];
};

template <int COUNT>
__device__ inline Reals<COUNT>& reals_at(Real* address) {
  return *reinterpret_cast<Reals<COUNT>*>(address);
}

template <int COUNT>
__device__ inline Real sum_of(Reals<COUNT> terms) {
#pragma unroll
  for (int half = COUNT / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) terms.at[i] += terms.at[i + half];
  }
  return terms.at[0];
}

template <class Layout>
__device__ inline Layout& shared_as() {
  return *reinterpret_cast<Layout*>(ptx::dynamic_shared());
}
