// Reads that revisit a footprint, in order or at random.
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
