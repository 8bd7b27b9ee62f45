// The arguments of gemm.cu, and where the results of its epilogues go.
#pragma once
#include "common/epilogue.cuh"
#include "prefill/tiles.cuh"
#include "weights/matrix.cuh"

struct Arguments {
  Matrix matrix;
  const char* input;     // swizzled
  void* output;          // swizzled if it is bf16, else [rows][width]
  const float* scales;   // of each row's norm; null: `scale` for all
  const float* bias;     // or null
  const float* operand;  // [rows][width], for an epilogue that has one
  const Group* groups;   // null: one expert takes all rows
  const int* group_count;
  float* segments;       // if set: [segment][rows][expert_tiles * TILE], for `add_segments` to finish
  int epilogue, rows, capacity, width, expert_tiles, is_gelu;
  float scale, cap;
};

// A lane holds two neighbouring outputs of the rows 2m, 2m + 1, 2m + 8 and so on, where m is its place in its quad.
// Calls visit(i, distance from its first row) for each of those that exists.
template <int SUMS, class Visit>
__device__ inline void for_each_row(Group group, Visit visit) {
  const int rows_left = group.end_row - group.first_row - lane_id() % 4 * 2;
#pragma unroll
  for (int i = 0; i < SUMS / 2; ++i)
    if (i / 2 * 8 + i % 2 < rows_left) visit(i, i / 2 * 8 + i % 2);
}

__device__ inline float2* segment_pair(const Arguments& args, int segment, int row, int column) {
  return reinterpret_cast<float2*>(args.segments + (segment * args.rows + row) * (args.expert_tiles * TILE) + column);
}

// All loads come before the first store, which would otherwise hold up each of them.
template <class E, int SUMS>
__device__ inline void store_outputs(const Arguments& args, int column, Group group, const float (&total)[SUMS]) {
  const int row = group.first_row + lane_id() % 4 * 2;
  const u64 first = u64(row) * args.width + column;
  float2 bias = make_float2(0, 0), operands[SUMS / 2] = {};
  if (args.bias) bias = __ldg(reinterpret_cast<const float2*>(args.bias + column));
  if constexpr (E::HAS_OPERAND)
    for_each_row<SUMS>(group, [&](int i, int distance) { operands[i] = __ldcg(reinterpret_cast<const float2*>(args.operand + first + distance * args.width)); });

  using Result = decltype(E::apply({}, 1, {}, {}, {}));
  Result results[SUMS / 2];
#pragma unroll
  for (int i = 0; i < SUMS / 2; i += 2) {
    float2 scales = make_float2(args.scale, args.scale);
    if (E::IS_SCALED && args.scales) scales = __ldcg(reinterpret_cast<const float2*>(args.scales + row + i * 4));
#pragma unroll
    for (int j = 0; j < 2; ++j)
      results[i + j] = E::apply(make_float2(total[2 * i + j], total[2 * i + j + 2]), j ? scales.y : scales.x, bias, operands[i + j], {bool(args.is_gelu), args.cap});
  }

  float* const output = static_cast<float*>(args.output) + first;
  if constexpr (E::KIND == LOGITS) {  // whose rows need not be aligned or whole tiles
    if (column < args.width) for_each_row<SUMS>(group, [&](int i, int distance) { output[distance * args.width] = results[i].x; });
    if (column + 1 < args.width) for_each_row<SUMS>(group, [&](int i, int distance) { output[distance * args.width + 1] = results[i].y; });
  } else if constexpr (sizeof(Result) == sizeof(float2)) {
    for_each_row<SUMS>(group, [&](int i, int distance) { *reinterpret_cast<float2*>(output + distance * args.width) = results[i]; });
  } else {
    const int at = sizeof(Result) == sizeof(u16) ? column / 2 : column;
    char* const starts[] = {static_cast<char*>(args.output) + swizzled_offset(row, at, args.capacity),
                            static_cast<char*>(args.output) + swizzled_offset(row + 1, at, args.capacity)};
    for_each_row<SUMS>(group, [&](int i, int) { *reinterpret_cast<Result*>(starts[i % 2] + i / 2 * 8 * 128) = results[i]; });
  }
}

template <int SUMS>
__device__ inline void finish(const Arguments& args, int column, Group group, const float (&total)[SUMS]) {
  with_epilogue<EPILOGUES>(args.epilogue, [&](auto epilogue) { store_outputs<decltype(epilogue)>(args, column, group, total); });
}
