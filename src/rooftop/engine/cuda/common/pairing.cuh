// A draft head's input, for decoding and prefill alike: a token's normed embedding, and the model's normed output before it.
//
// That output may be from an earlier step, or from the sequence that left a cached page. So each page keeps the output at its latest
// position. The block that has a sequence's first row in a page first reads what it needs, and then leaves the new output there.
#pragma once
#include "common/join.cuh"

// JOINING_THREADS threads take a row. `store(column, pair)` gets the results.
template <class Sync>
struct Pairing {
  const float* gains;  // of the embedding's norm and of the output's two, each padded
  int size;
  float epsilon;
  float* of_warps;
  Sync sync;

  __device__ int width() const { return ceil_div(size, STRIP) * STRIP; }

  template <class Visit>
  __device__ void for_each_pair(Visit visit) const {
#pragma unroll 2
    for (int column = 2 * ptx::settled(threadIdx.x); column < size; column += 2 * JOINING_THREADS) visit(column);
  }

  // Returns the function that gives the norm of `value`.
  template <class Value>
  __device__ auto normed(int norm, Value value) const {
    float sum_squares = 0;
    for_each_pair([&](int column) { sum_squares += squares(value(column)); });
    sync();
    const float scale = block_rms_scale(sum_squares, size, epsilon, of_warps, sync);
    return [=, own = gains + norm * width()](int column) {
      const float2 x = value(column), gain = __ldg(reinterpret_cast<const float2*>(own + column));
      return make_float2(x.x * scale * gain.x, x.y * scale * gain.y);
    };
  }

  template <class Value, class Store>
  __device__ void store_all(Value value, Store store) const {
    for_each_pair([&](int column) {
      const float2 pair = value(column);
      store(column, ptx::pack_bf16(pair.x, pair.y));
    });
  }

  template <class Store>
  __device__ void embedding(const Matrix& table, int token, float scale, Store store) const {
    store_all(normed(0, [&](int column) { return embedded(table, token, column, size, scale); }), store);
  }

  template <class Store>
  __device__ void output(const float* residual, Store store) const {
    store_all(normed(2, normed(1, [=](int column) { return __ldcg(reinterpret_cast<const float2*>(residual + column)); })), store);
  }

  // Before a sequence's first token there is no page.
  template <class Store>
  __device__ void recall(const u32* paged_outputs, int page, Store store) const {
    for_each_pair([&](int column) { store(column, page < 0 ? 0 : __ldcg(paged_outputs + (u64(page) * width() + column) / 2)); });
  }

  __device__ void leave(u32* paged_outputs, int page, const float* residual) const {
    output(residual, [&](int column, u32 pair) { paged_outputs[(u64(page) * width() + column) / 2] = pair; });
  }
};

template <class Sync>
__device__ inline Pairing<Sync> pairing_of(const float* gains, int size, float epsilon, float* of_warps, Sync sync) { return {gains, size, epsilon, of_warps, sync}; }
