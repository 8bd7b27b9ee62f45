// Thread t adds to slot t % slots. Address and amount are known only at run time, so the compiler cannot merge a warp's adds.
#include "probe.cuh"

extern "C" __global__ void __launch_bounds__(1024) add_global(u32* words, u32 slots, u32 stride, u32 amount, int rounds) {
  u32* slot = words + global_thread() % slots * stride;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round)
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) asm volatile("red.global.add.u32 [%0], %1;" ::"l"(slot), "r"(amount) : "memory");
}

// Each block has its own slots, and adds them to the global ones at the end.
extern "C" __global__ void __launch_bounds__(1024) add_shared(u32* words, u32 slots, u32 stride, u32 amount, int rounds) {
  u32* own = reinterpret_cast<u32*>(ptx::dynamic_shared());
  for (u32 i = threadIdx.x; i < slots; i += blockDim.x) own[i * stride] = 0;
  __syncthreads();
  const u32 slot = ptx::shared_address(own + threadIdx.x % slots * stride);
#pragma unroll 1
  for (int round = 0; round < rounds; ++round)
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) asm volatile("red.shared.add.u32 [%0], %1;" ::"r"(slot), "r"(amount) : "memory");
  __syncthreads();
  for (u32 i = threadIdx.x; i < slots; i += blockDim.x) atomicAdd(words + i * stride, own[i * stride]);
}
