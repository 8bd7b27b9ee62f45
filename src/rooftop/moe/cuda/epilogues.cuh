// What becomes of a warp's 16 rows of sums. They leave in pieces of 64 columns.
#pragma once
#include "activations.cuh"
#include "stages.cuh"

constexpr int PART_SUMS = 128 / PARTS;  // of a thread

__device__ inline u32 pack(float low, float high) { return BF16 ? ptx::pack_bf16(low, high) : ptx::pack_fp16(low, high); }
__device__ inline float2 unpack(u32 pair) { return BF16 ? unpack_bf16(pair) : make_float2(ptx::unpack_fp16(pair), ptx::unpack_fp16(pair >> 16)); }

// Where a lane points, to move a piece's columns from 16j to 16j + 15 in the order of the sums.
__device__ inline u32 matrices_at(int j) { return swizzled(lane_id() % 16, 2 * j + lane_id() / 16); }

// One warp's results leave through two buffers, 16 rows of 64 columns at a time.
class Writer {
  const u32 buffers;
  u32 count = 0;

 public:
  __device__ explicit Writer(int warp) : buffers(shared_base() + sizeof(Shared::stages) + warp * 2 * PIECE_BYTES) {}

  // `value(i)` is the result in the place of sum i.
  template <class Value>
  __device__ __forceinline__ void write(const TensorMap& map, const Tile& tile, int top, Value value) {
    const auto pair = [&](int i) { return pack(value(i), value(i + 1)); };
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      uint4 matrices[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = 32 * piece + 8 * j;
        matrices[j] = make_uint4(pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
      }
      const u32 buffer = buffers + count++ % 2 * PIECE_BYTES;
      if (lane_id() == 0) ptx::wait_box_stores<1>();
      __syncwarp();
#pragma unroll
      for (int j = 0; j < 4; ++j) ptx::store_matrices(buffer + matrices_at(j), matrices[j]);
      ptx::fence_shared_for_async();
      __syncwarp();
      const int left = tile.left + BOX * piece;
      // Under ?: NVRTC 13.0 leaves a member that is not named undefined, so the zero is written out.
      if (lane_id() == 0) ptx::store_box(map, TRANSPOSED ? ptx::Corner{left, top, tile.group, 0} : clipped(left, top, tile.end), buffer);
    }
  }
};

__device__ __forceinline__ void store_activation(const Arguments& args, const Tile& tile, int warp, Writer& writer, const float (&sums)[128]) {
  const int top = tile.top + 16 * warp;
  if (top >= tile.bottom) return;
#pragma unroll
  for (int part = 0; part < (KEEPS_PRE ? PARTS : 0); ++part)
    writer.write(args.pre[part], tile, top, [&](int i) { return sums[part * PART_SUMS + i]; });
  writer.write(args.out, tile, top, [&](int i) {
    if constexpr (PARTS == 2) return activate_gated(sums[i], sums[PART_SUMS + i], args.alpha, args.limit).value;
    else return activate(sums[i]).value;
  });
}

// Those of a thread's two rows.
__device__ inline float2 scales_of(const Arguments& args, const Tile& tile, int warp) {
  const int row = tile.top + 16 * warp + lane_id() / 4;
  return make_float2(row < tile.end ? args.scales[row] : 0, row + 8 < tile.end ? args.scales[row + 8] : 0);
}

// The backward of one piece, in place: the gradients of gate and up replace them, and the scaled activation follows.
__device__ __forceinline__ void differentiate(const Arguments& args, u32 rows, const float* sums, float2 scales, float (&d_scales)[2]) {
  constexpr int PART_BYTES = 2 * BOX_BYTES;
  uint4 gates[4], ups[4] = {};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    gates[j] = ptx::load_matrices(rows + matrices_at(j));
    if constexpr (PRE_PARTS == 2) ups[j] = ptx::load_matrices(rows + PART_BYTES + matrices_at(j));
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    uint4 d_gate, d_up, scaled;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto word = [&](uint4& words) -> u32& { return (&words.x)[i]; };
      const auto at = [&](float gate, float up) { return PRE_PARTS == 2 ? activate_gated(gate, up, args.alpha, args.limit) : activate(gate); };
      const float2 gate = unpack(word(gates[j])), up = unpack(word(ups[j]));
      const Activated x = at(gate.x, up.x), y = at(gate.y, up.y);
      const float scale = i % 2 ? scales.y : scales.x, sum_x = sums[8 * j + 2 * i], sum_y = sums[8 * j + 2 * i + 1];
      const float d_x = scale * sum_x, d_y = scale * sum_y;
      d_scales[i % 2] = fmaf(sum_y, y.value, fmaf(sum_x, x.value, d_scales[i % 2]));
      word(scaled) = pack(scale * x.value, scale * y.value);
      word(d_gate) = pack(d_x * x.slope, d_y * y.slope), word(d_up) = pack(d_x * x.up_slope, d_y * y.up_slope);
      if constexpr (INTERLEAVED) {
        const u32 place = j / 2 * PART_BYTES + swizzled(i % 2 * 8 + lane_id() / 4, j % 2 * 4 + i / 2 * 2 + lane_id() / 2 % 2) + lane_id() % 2 * 8;
        *(uint2*)ptx::shared_pointer(rows + place) = make_uint2(pack(d_x * x.slope, d_x * x.up_slope), pack(d_y * y.slope, d_y * y.up_slope));
      }
    }
    if constexpr (!INTERLEAVED) ptx::store_matrices(rows + matrices_at(j), d_gate);
    if constexpr (!INTERLEAVED && PRE_PARTS == 2) ptx::store_matrices(rows + PART_BYTES + matrices_at(j), d_up);
    ptx::store_matrices(rows + 2 * PART_BYTES + matrices_at(j), scaled);
  }
}

// Releases the stage before this one, once the copy engine has taken the gradients from it.
template <int LATER_STORES>
__device__ inline void release_stored(const Stage& stage) {
  if (lane_id() == 0) ptx::wait_box_stores<LATER_STORES>();
  __syncwarp();
  Stage{stage.count - 1}.release();
}

// The sums are the activation's gradient, before each row's scale. The next stages bring the pre-activation, and take
// the results away. The last of them is left for the next tile to release.
__device__ __forceinline__ void store_gradients(const Arguments& args, const Tile& tile, int warp, Stage& stage, const float (&sums)[128], float2 scales) {
  const int top = tile.top + 16 * warp, row = top + lane_id() / 4;
  float d_scales[2] = {};
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece, ++stage.count) {
    const u32 own = warp * PIECE_BYTES;
    stage.wait_until_filled();
    differentiate(args, stage.box(0) + own, sums + 32 * piece, scales, d_scales);
    ptx::fence_shared_for_async();
    __syncwarp();
    if (lane_id() == 0) {
      const int left = tile.left + BOX * piece;
#pragma unroll
      for (int part = 0; part < PRE_PARTS; ++part)
        ptx::store_box(args.d_pre[INTERLEAVED ? 0 : part], clipped(INTERLEAVED ? 2 * left + BOX * part : left, top, tile.end), stage.box(2 * part) + own);
      ptx::store_box(args.out, clipped(left, top, tile.end), stage.box(4) + own);
    }
    if (piece > 0) release_stored<PRE_PARTS + 1>(stage);
  }

  // Each column of tiles leaves its own term of a scale's gradient, so that no atomics are needed.
  float* const terms = args.d_scale_terms + tile.left / TILE_WIDTH * args.terms_stride;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float term = lanes_sum<4>(d_scales[r]);
    if (lane_id() % 4 == 0 && row + 8 * r < tile.end && tile.left < args.width) terms[row + 8 * r] = term;
  }
}
