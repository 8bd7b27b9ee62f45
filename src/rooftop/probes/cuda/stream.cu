// One pass over arrays in memory. Constants: WIDTH bytes an access, UNROLL accesses in flight, and KIND.
#include "probe.cuh"

enum { READ, WRITE, COPY, TRIAD };
using Vector = Words<WIDTH>;

extern "C" __global__ void __launch_bounds__(1024)
stream(Vector* __restrict__ out, const Vector* a, const Vector* b, u64 count, float scale, u32* sink) {
  const u64 tile = u64(blockDim.x) * UNROLL;
  u32 digest = 0;
  for (u64 first = blockIdx.x * tile + threadIdx.x; first < count; first += gridDim.x * tile) {
    Vector x[UNROLL] = {}, y[UNROLL] = {};
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (const u64 at = first + i * blockDim.x; at < count) {
        if (KIND != WRITE) x[i] = load_global(a + at);
        if (KIND == TRIAD) y[i] = load_global(b + at);
      }
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const u64 at = first + i * blockDim.x;
#pragma unroll
      for (int w = 0; w < WIDTH / 4; ++w) {
        if (KIND == WRITE) x[i].at[w] = (u32(at) * (WIDTH / 4) + w) * 0x9e3779b1u;
        if (KIND == TRIAD) x[i].at[w] = __float_as_uint(fmaf(scale, __uint_as_float(y[i].at[w]), __uint_as_float(x[i].at[w])));
      }
      if (KIND == READ) digest ^= x[i].digest();
      else if (at < count) out[at] = x[i];
    }
  }
  keep(digest, sink);
}
