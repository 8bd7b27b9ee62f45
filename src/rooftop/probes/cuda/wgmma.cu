// Hopper's warpgroup product of the type KIND: 64 x 256 sums, the left operand in registers and the
// right one in shared memory, as 256 swizzled rows of 128 bytes. One instruction takes 32 bytes of each row.
#include "probe.cuh"

enum { FP16, BF16, TF32, INT8, FP8 };
constexpr int TILE_BYTES = 256 * 128;

// The sums are PTX registers d0 to d127, which spares an operand list of that length.
#define SEVEN(f, tens) f(tens##0) f(tens##1) f(tens##2) f(tens##3) f(tens##4) f(tens##5) f(tens##6)
#define TEN(f, tens) SEVEN(f, tens) f(tens##7) f(tens##8) f(tens##9)
#define ALL_BUT_LAST(f) TEN(f, ) TEN(f, 1) TEN(f, 2) TEN(f, 3) TEN(f, 4) TEN(f, 5) TEN(f, 6) TEN(f, 7) TEN(f, 8) TEN(f, 9) TEN(f, 10) TEN(f, 11) SEVEN(f, 12)
#define LISTED(number) "d" #number ","
#define ZEROED(number) "mov.b32 d" #number ", 0;"
#define SUMS ALL_BUT_LAST(LISTED) "d127"
#define WGMMA(shape_and_types, modifiers)                                                                          \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; wgmma.mma_async.sync.aligned." shape_and_types " {" SUMS "}," \
               "{%0,%1,%2,%3}, %4, p" modifiers ";}"                                                               \
               ::"r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(descriptor), "r"(adds))

__device__ inline void multiply(Words<16> a, u32 b, int adds) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = u64(1024 >> 4) << 32;
  const u64 descriptor = SWIZZLE_128 | EIGHT_ROWS_APART | 1 << 16 | (b & 0x3ffff) >> 4;
  if constexpr (KIND == FP16) WGMMA("m64n256k16.f32.f16.f16", ", 1, 1, 0");
  if constexpr (KIND == BF16) WGMMA("m64n256k16.f32.bf16.bf16", ", 1, 1, 0");
  if constexpr (KIND == TF32) WGMMA("m64n256k8.f32.tf32.tf32", ", 1, 1");
  if constexpr (KIND == INT8) WGMMA("m64n256k32.s32.s8.s8", "");
  if constexpr (KIND == FP8) WGMMA("m64n256k32.f32.e4m3.e4m3", ", 1, 1");
}

// Each thread's first sum goes to `results`, where the host can check that all products were done.
extern "C" __global__ void __launch_bounds__(256) warpgroups(const Words<16>* left, const Words<16>* right, int rounds, u32* results) {
  __shared__ __align__(1024) Words<16> tile[TILE_BYTES / 16];
  for (int i = threadIdx.x; i < TILE_BYTES / 16; i += blockDim.x) tile[i ^ i / 8 % 8] = right[i];
  Words<16> a[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) a[k] = left[k * 128 + threadIdx.x % 128];
  ptx::fence_before_bulk();
  __syncthreads();

  asm volatile(".reg .b32 d<128>;" ALL_BUT_LAST(ZEROED) ZEROED(127));  // or NVRTC 12.6 would wait after each product
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) multiply(a[i % 4], ptx::shared_address(tile) + i % 4 * 32, i > 0 || round > 0);
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  }
  asm volatile("mov.b32 %0, d0;" : "=r"(results[global_thread()]));
}
