// The arguments of gemm.cu, and what it does with its sums.
#pragma once
#include "common/arithmetic.cuh"
#include "prefill/tiles.cuh"
#include "weights/matrix.cuh"

constexpr int SUMS = TOKENS / 2;  // of a lane

struct Arguments {
  Matrix matrix;
  const char* input;       // swizzled
  void* output;            // swizzled if gated, else float32 [rows][width]
  const float* scales;     // of each row's norm; null: `scale` for all
  const float* bias;       // or null
  const float* own;        // [rows][width], for OWN_GATED
  const Group* groups;     // null: one expert takes all rows
  const int* group_count;
  int ending;              // what becomes of the sums
  int rows, capacity, width, expert_tiles, is_gelu;
  float scale, cap;
};

// All loads come before the first store, which would otherwise hold up each of them.
__device__ inline void store_outputs(const Arguments& args, int column, Group group, const float (&total)[SUMS]) {
  const int row = group.first_row + lane_id() % 4 * 2, rows_left = group.end_row - row;
  // Calls visit(i, distance from `row`) for each of this lane's rows that exists.
  const auto for_each_row = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < SUMS / 2; ++i)
      if (i / 2 * 8 + i % 2 < rows_left) visit(i, i / 2 * 8 + i % 2);
  };
  const auto sums = [&](int i) { return make_float2(total[i / 2 * 4 + i % 2], total[i / 2 * 4 + i % 2 + 2]); };
  float* const output = static_cast<float*>(args.output) + u64(row) * args.width + column;
  const auto pair = [&](int distance) { return reinterpret_cast<float2*>(output + distance * args.width); };
  float2 bias = make_float2(0, 0), y[SUMS / 2] = {};
  if (args.bias) bias = __ldg(reinterpret_cast<const float2*>(args.bias + column));

  if (args.ending == ADDED) {
    for_each_row([&](int i, int distance) { y[i] = __ldcg(pair(distance)); });
    for_each_row([&](int i, int distance) { *pair(distance) = added(y[i], sums(i), bias); });
    return;
  }
#pragma unroll
  for (int i = 0; i < SUMS / 2; i += 2) {
    float2 scales = make_float2(args.scale, args.scale);
    if (args.scales) scales = __ldcg(reinterpret_cast<const float2*>(args.scales + row + i * 4));
    y[i] = scaled(sums(i), scales.x, bias), y[i + 1] = scaled(sums(i + 1), scales.y, bias);
  }
  if (args.ending == STORED) {
    for_each_row([&](int i, int distance) { *pair(distance) = y[i]; });
  } else if (args.ending == LOGITS) {  // whose rows need not be aligned or whole tiles
    if (column < args.width) for_each_row([&](int i, int distance) { output[distance * args.width] = capped(y[i].x, args.cap); });
    if (column + 1 < args.width) for_each_row([&](int i, int distance) { output[distance * args.width + 1] = capped(y[i].y, args.cap); });
  } else {
    const int at = args.ending == GATED ? column / 2 : column;
    char* const starts[] = {static_cast<char*>(args.output) + swizzled_offset(row, at, args.capacity),
                            static_cast<char*>(args.output) + swizzled_offset(row + 1, at, args.capacity)};
    const auto target = [&](int i) { return starts[i % 2] + i / 2 * 8 * 128; };
    if (args.ending == GATED) {
      u16 values[SUMS / 2];
#pragma unroll
      for (int i = 0; i < SUMS / 2; ++i) values[i] = gated(y[i], args.is_gelu);
      for_each_row([&](int i, int) { *reinterpret_cast<u16*>(target(i)) = values[i]; });
    } else {
      for_each_row([&](int i, int distance) {
        *reinterpret_cast<u32*>(target(i)) = gated(y[i], __ldcg(reinterpret_cast<const float2*>(args.own + u64(row + distance) * args.width + column)), args.is_gelu);
      });
    }
  }
}
