// Thread t adds to slot t % slots. Address and amount are known only at run time, so the compiler cannot merge a warp's adds.
#include "probe.cuh"

template <bool IS_FLOAT> struct Counter { using Type = u32; };
template <> struct Counter<true> { using Type = float; };
using Word = Counter<FLOAT>::Type;

__device__ inline void add(u32* slot, u32 amount) { asm volatile("red.global.add.u32 [%0], %1;" ::"l"(slot), "r"(amount) : "memory"); }
__device__ inline void add(float* slot, float amount) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(slot), "f"(amount) : "memory"); }
__device__ inline void add(u32 slot, u32 amount) { asm volatile("red.shared.add.u32 [%0], %1;" ::"r"(slot), "r"(amount) : "memory"); }
__device__ inline void add(u32 slot, float amount) { asm volatile("red.shared.add.f32 [%0], %1;" ::"r"(slot), "f"(amount) : "memory"); }

template <class Slot>
__device__ inline void keep_adding(Slot slot, Word amount, int rounds) {
#pragma unroll 1
  for (int round = 0; round < rounds; ++round)
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) add(slot, amount);
}

extern "C" __global__ void __launch_bounds__(1024) add_global(Word* words, u32 slots, u32 stride, Word amount, int rounds) {
  keep_adding(words + global_thread() % slots * stride, amount, rounds);
}

// Each block has its own slots, and adds them to the global ones at the end.
extern "C" __global__ void __launch_bounds__(1024) add_shared(Word* words, u32 slots, u32 stride, Word amount, int rounds) {
  Word* own = reinterpret_cast<Word*>(ptx::dynamic_shared());
  for (u32 i = threadIdx.x; i < slots; i += blockDim.x) own[i * stride] = 0;
  __syncthreads();
  keep_adding(ptx::shared_address(own + threadIdx.x % slots * stride), amount, rounds);
  __syncthreads();
  for (u32 i = threadIdx.x; i < slots; i += blockDim.x) atomicAdd(words + i * stride, own[i * stride]);
}
