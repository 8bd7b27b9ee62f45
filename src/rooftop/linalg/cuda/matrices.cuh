// A batch of float32 matrices with any strides, seen from some entry of its first matrix.
#pragma once
#include <constants.cuh>
#include <warp.cuh>

struct Matrices {
  float* data;
  i64 matrix_stride, row_stride, column_stride;

  __device__ float* at(int matrix, int row, int column) const {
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
struct alignas(4 * COUNT) Floats {
  float at[COUNT];
};

template <int COUNT>
__device__ inline Floats<COUNT>& floats_at(float* address) {
  return *reinterpret_cast<Floats<COUNT>*>(address);
}

template <class Layout>
__device__ inline Layout& shared_as() {
  return *reinterpret_cast<Layout*>(ptx::dynamic_shared());
}
