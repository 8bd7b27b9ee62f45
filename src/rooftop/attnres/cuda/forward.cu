// A block for each token. There is no loop: the hardware hands out tokens as multiprocessors come free.
#include "step.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) forward(const __grid_constant__ Arguments args) {
  BlockSums sums = {*reinterpret_cast<Tables*>(ptx::dynamic_shared())};
  step(args, blockIdx.x, sums);
}
