// Warp-level tensor-core products of the type KIND, in CHAINS independent sums.
#include "probe.cuh"

enum { FP16, FP16_SUM_IN_FP16, BF16, TF32, INT8, FP8, FP64 };

// Sized for the widest kind; the others use the front of it.
struct Fragment {
  Words<16> front, back;

  __device__ double real(int i) const {
    const u32* words = (i < 2 ? front : back).at + i % 2 * 2;
    return __hiloint2double(words[1], words[0]);
  }
};

struct Sum {
  u32 words[4];
  double reals[4];
};

#define MMA(shape_and_types)                                                                                  \
  asm volatile("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

__device__ inline void multiply(Sum& sum, const Fragment& left, const Fragment& right) {
  const u32 *a = left.front.at, *b = right.front.at;
  u32* c = sum.words;
  double* d = sum.reals;
  if constexpr (KIND == FP16) MMA("m16n8k16.row.col.f32.f16.f16.f32");
  if constexpr (KIND == BF16) MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  if constexpr (KIND == TF32) MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  if constexpr (KIND == INT8) MMA("m16n8k32.row.col.s32.s8.s8.s32");
  if constexpr (KIND == FP8) MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
  if constexpr (KIND == FP16_SUM_IN_FP16)
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
                 : "+r"(c[0]), "+r"(c[1]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  if constexpr (KIND == FP64) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
                 : "d"(left.real(0)), "d"(left.real(1)), "d"(left.real(2)), "d"(left.real(3)), "d"(right.real(0)), "d"(right.real(1)));
#else  // the same product from the only shape that older cards have
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
                   : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1]) : "d"(left.real(i)), "d"(right.real(i / 2)));
#endif
  }
}

__device__ inline void keep(const Sum (&sums)[CHAINS], u32* sink) {
  u32 digest = 0;
#pragma unroll
  for (const Sum& sum : sums)
#pragma unroll
    for (int i = 0; i < 4; ++i) digest ^= sum.words[i] ^ __double2loint(sum.reals[i]);
  keep(digest, sink);
}

// `operands` is [2 + CHAINS][32]. The second is the negative of the first, so that the sums stay in range.
extern "C" __global__ void __launch_bounds__(512) from_registers(const Fragment* operands, int rounds, u32 zero, u32* sink) {
  Fragment mine[2 + CHAINS];
#pragma unroll
  for (int i = 0; i < 2 + CHAINS; ++i) mine[i] = operands[i * 32 + threadIdx.x % 32];
  // Hopper holds fp8 operands widened. Sharing half of each spares the registers that NVRTC 12.6 would spill.
  if constexpr (KIND == FP8)
    for (int i = 1; i < CHAINS; ++i) mine[2 + i].front.at[1] = mine[2].front.at[1];
  Sum sums[CHAINS] = {};
#pragma unroll 1
  for (int round = 0; round < rounds; ++round)
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      Fragment& left = mine[i / CHAINS % 2];
      // Hopper emulates fp8 by a product from zero and an add, and the compiler would hoist a product that repeats.
      if (KIND == FP8 && i % CHAINS == 0)
        for (u32& word : left.front.at) word += zero;
      multiply(sums[i % CHAINS], left, mine[2 + i % CHAINS]);
    }
  keep(sums, sink);
}

// Each product takes a new 512-byte left operand from global memory, as a matrix-vector kernel does.
extern "C" __global__ void __launch_bounds__(512) from_memory(const Words<16>* data, u32 tiles, int rounds, u32* sink) {
  const Fragment right = {load_global(data + threadIdx.x)};
  Sum sums[CHAINS] = {};
  u32 tile = u64(blockIdx.x) * tiles / gridDim.x;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    Fragment left[CHAINS] = {};
#pragma unroll
    for (Fragment& each : left) {
      each.front = load_global(data + u64(tile) * blockDim.x + threadIdx.x);
      tile = tile + 1 == tiles ? 0 : tile + 1;
    }
#pragma unroll
    for (int i = 0; i < CHAINS; ++i) multiply(sums[i], left[i], right);
  }
  keep(sums, sink);
}

// c = a @ b.T for row-major 16 x 16 matrices of a 16-bit type, by one warp.
extern "C" __global__ void one_tile(const u32 (*a)[8], const u32 (*b)[8], u32 (*c)[16]) {
  const int row = threadIdx.x / 4, pair = threadIdx.x % 4;
  const Fragment left = {{a[row][pair], a[row + 8][pair], a[row][pair + 4], a[row + 8][pair + 4]}};
#pragma unroll
  for (int column = 0; column < 16; column += 8) {
    Sum sum = {};
    multiply(sum, left, {{b[column + row][pair], b[column + row][pair + 4]}});
#pragma unroll
    for (int i = 0; i < 4; ++i) c[row + i / 2 * 8][column + pair * 2 + i % 2] = sum.words[i];
  }
}
