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
  float* terms;          // [term][rows][expert_tiles * TILE], if blocks share a sum
  u32* batons;           // whether each block of a relay has handed on; zero between launches
  int tokens;            // rows of a piece
  int across, down;      // clusters that cover all rows, and all of an expert's tiles
  int shares, together;  // blocks that share a sum, which is a power of two, and the segments of each
  int leg;               // segments of each cluster in a relay; 0: none
  int units, parked;     // places in shared memory, which starts with the input
  int barriers[3];       // the place of each ring's, two to a stage, and their end
  int is_read_once;
  int epilogue, rows, capacity, width, expert_tiles;
  float scale, cap;
};

// A lane holds two neighbouring outputs of the rows 2m, 2m + 1, 2m + 8 and so on, where m is its place in its quad.

__device__ inline int first_of_lane() { return ptx::settled(threadIdx.x) % 4u * 2; }  // anew each time, so that no register keeps it

template <int SUMS>
__device__ inline float2 pair_of(const float (&total)[SUMS], int i) { return make_float2(total[i / 2 * 4 + i % 2], total[i / 2 * 4 + i % 2 + 2]); }

template <int SUMS>
__device__ inline void set_pair(float (&total)[SUMS], int i, float2 pair) { total[i / 2 * 4 + i % 2] = pair.x, total[i / 2 * 4 + i % 2 + 2] = pair.y; }

// Calls visit(i, distance from its first row, whether it exists), in whole sets of 32 rows.
template <int SUMS, class Visit>
__device__ inline void for_each_row(Group group, Visit visit) {
  const int rows_left = group.count() - first_of_lane();
#pragma unroll
  for (int i = 0; i < SUMS / 2; ++i) {
    if (i % 8 == 0 && 4 * i >= group.count()) break;
    visit(i, i / 2 * 8 + i % 2, i / 2 * 8 + i % 2 < rows_left);
  }
}

struct Column {
  const float* start;
  u32 width;
};

// Calls visit(i, its place in a column of float32) for those that exist.
template <int SUMS, class Visit>
__device__ inline void for_each_row(Group group, Column column, Visit visit) {
  const char* const first = reinterpret_cast<const char*>(column.start + u64(group.first_row + first_of_lane()) * column.width);
  const u32 stride = ptx::settled(4 * column.width);
  for_each_row<SUMS>(group, [&](int i, u32 distance, bool exists) {
    float* const at = reinterpret_cast<float*>(const_cast<char*>(first) + u64(distance) * stride);
    if (exists) visit(i, at);
  });
}

__device__ inline Column term_of(const Arguments& args, int term, int column) {
  return {args.terms + term * args.rows * args.expert_tiles * TILE + column, u32(args.expert_tiles * TILE)};
}

__device__ inline float2 bias_of(const Arguments& args, int column) { return args.bias ? __ldg(reinterpret_cast<const float2*>(args.bias + column)) : make_float2(0, 0); }

template <int SUMS>
__device__ inline void load_sums(Column column, Group group, float (&total)[SUMS]) {
  for_each_row<SUMS>(group, column, [&](int i, const float* at) { set_pair(total, i, __ldcg(reinterpret_cast<const float2*>(at))); });
}

template <int SUMS>
__device__ inline void store_sums(Column column, Group group, const float (&total)[SUMS]) {
  for_each_row<SUMS>(group, column, [&](int i, float* at) { *reinterpret_cast<float2*>(at) = pair_of(total, i); });
}

template <int SUMS>
__device__ inline void add_bias(const Arguments& args, int column, float (&total)[SUMS]) {
  const float2 bias = bias_of(args, column);
#pragma unroll
  for (int i = 0; i < SUMS / 2; ++i) set_pair(total, i, added(pair_of(total, i), bias));
}

// All loads come before the first store, which would otherwise hold up each of them.
template <class E, int SUMS>
__device__ inline void store_outputs(const Arguments& args, int column, Group group, const float (&total)[SUMS]) {
  const int row = group.first_row + first_of_lane();
  const float2 bias = bias_of(args, column + (EXPERT_BIASES ? group.expert * args.expert_tiles * TILE : 0));
  float2 scales[SUMS / 4];
#pragma unroll
  for (int i = 0; i < SUMS / 4; ++i)
    scales[i] = E::IS_SCALED && args.scales && 8 * i < group.count() ? reinterpret_cast<const float2*>(args.scales + row)[4 * i] : make_float2(args.scale, args.scale);
  const auto result = [&](int i, float2 operand = {}) { return E::apply(pair_of(total, i), i % 2 ? scales[i / 2].y : scales[i / 2].x, bias, operand, {GELU, CAPS ? args.cap : 0}); };

  using Result = decltype(result(0));
  if constexpr (sizeof(Result) == sizeof(float2)) {
    const Column output = {static_cast<float*>(args.output) + column, u32(args.width)};
    if (E::KIND == LOGITS && args.width % 2)
      for_each_row<SUMS>(group, output, [&](int i, float* at) {
        if (column < args.width) at[0] = result(i).x;
        if (column + 1 < args.width) at[1] = result(i).y;
      });
    else if (column < args.width) for_each_row<SUMS>(group, output, [&](int i, float* at) { *reinterpret_cast<float2*>(at) = result(i); });
  } else {
    const int at = sizeof(Result) == sizeof(u16) ? column / 2 : column;
    char* const starts[] = {static_cast<char*>(args.output) + swizzled_offset(row, at, args.capacity),
                            static_cast<char*>(args.output) + swizzled_offset(row + 1, at, args.capacity)};
    for_each_row<SUMS>(group, [&](int i, int distance, bool exists) {
      float2 operand = {};
      if (E::HAS_OPERAND && exists) operand = __ldcg(reinterpret_cast<const float2*>(args.operand + u64(row + distance) * args.width + column));
      const Result value = result(i, operand);
      if (exists) *reinterpret_cast<Result*>(starts[i % 2] + i / 2 * 8 * 128) = value;
    });
  }
}

template <int SUMS>
__device__ inline void finish(const Arguments& args, int column, Group group, const float (&total)[SUMS]) {
  with_epilogue<EPILOGUES>(args.epilogue, [&](auto epilogue) { store_outputs<decltype(epilogue)>(args, column, group, total); });
}
