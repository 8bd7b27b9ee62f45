// Accesses that revisit a footprint, in order or at random.
#include "probe.cuh"

// The grid sweeps the footprint again and again. `stride` has no factor in common with `tiles`, so that
// every block meets every tile, and the footprint is that of each L1 and of the L2 alike.
extern "C" __global__ void __launch_bounds__(1024) passes(const Words<16>* data, u32 tiles, u32 stride, int rounds, u32* sink) {
  u32 tile = blockIdx.x % tiles, digest = 0;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    Words<16> words[UNROLL];
#pragma unroll
    for (auto& each : words) {
      each = load_global(data + u64(tile) * blockDim.x + threadIdx.x);
      tile = min(tile + stride, tile + stride - tiles);
    }
#pragma unroll
    for (const auto& each : words) digest ^= each.digest();
  }
  keep(digest, sink);
}

// The same sweep, writing. A triad reads two more arrays of `tiles`, past the L1, which writes pass anyway.
template <bool IS_TRIAD>
__device__ inline void write_passes(float4* data, u32 tiles, u32 stride, int rounds, float scale) {
  const u64 length = u64(tiles) * blockDim.x;
  u32 tile = blockIdx.x % tiles;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    float4 *targets[UNROLL], a[UNROLL], b[UNROLL];
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      targets[i] = data + u64(tile) * blockDim.x + threadIdx.x;
      if (IS_TRIAD) a[i] = __ldcg(targets[i] + length), b[i] = __ldcg(targets[i] + 2 * length);
      tile = min(tile + stride, tile + stride - tiles);
    }
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const float noise = __uint_as_float((u32(u64(targets[i])) + round) * 0x9e3779b1u);
      __stcg(targets[i], !IS_TRIAD ? make_float4(noise, noise, noise, noise)
                                   : make_float4(fmaf(scale, b[i].x, a[i].x), fmaf(scale, b[i].y, a[i].y),
                                                 fmaf(scale, b[i].z, a[i].z), fmaf(scale, b[i].w, a[i].w)));
    }
  }
}

extern "C" __global__ void __launch_bounds__(1024) writes(float4* data, u32 tiles, u32 stride, int rounds, float scale) {
  write_passes<false>(data, tiles, stride, rounds, scale);
}

extern "C" __global__ void __launch_bounds__(1024) triads(float4* data, u32 tiles, u32 stride, int rounds, float scale) {
  write_passes<true>(data, tiles, stride, rounds, scale);
}

// Each `lanes` neighbouring threads read one record at random.
extern "C" __global__ void __launch_bounds__(1024) gather(const Words<16>* data, u32 records, u32 lanes, int rounds, u32* sink) {
  const u32 groups = gridDim.x * blockDim.x / lanes;
  u32 draw = u32(global_thread()) / lanes, digest = 0;
  data += threadIdx.x % lanes;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    Words<16> words[UNROLL];
#pragma unroll
    for (auto& each : words) each = load_global(data + u64(__umulhi(mix(draw), records)) * lanes), draw += groups;
#pragma unroll
    for (const auto& each : words) digest ^= each.digest();
  }
  keep(digest, sink);
}

// The same for a list of records, which the grid goes through once.
extern "C" __global__ void __launch_bounds__(1024) gather_listed(const Words<16>* data, const u32* list, u64 count, u32 lanes, u32* sink) {
  const u32 groups = gridDim.x * blockDim.x / lanes;
  u32 digest = 0;
  data += threadIdx.x % lanes;
#pragma unroll 1
  for (u64 first = u32(global_thread()) / lanes; first < count; first += u64(groups) * UNROLL) {
    u32 records[UNROLL];
    Words<16> words[UNROLL];
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) records[i] = list[min(first + u64(groups) * i, count - 1)];
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) words[i] = load_global(data + u64(records[i]) * lanes);
#pragma unroll
    for (const auto& each : words) digest ^= each.digest();
  }
  keep(digest, sink);
}
