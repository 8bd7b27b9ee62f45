// Time stamps in a kernel of your own: which block is the slow one, and in which part?
//
//   nvcc -arch=native -I "$(python -c 'import rooftop; print(rooftop.probes.include_folder())')" stamps.cu -o stamps
//   ./stamps
#include <cstdio>
#include <rooftop/stamps.cuh>

enum { START, SUMMED, STORED, EVENTS };
constexpr int BLOCKS = 4, THREADS = 128;

// Block b has b + 1 times the work of block 0.
__global__ void uneven(float* out, unsigned long long* stamps) {
  if (threadIdx.x == 0) rooftop::stamp(stamps, START);
  float sum = 0;
  for (int i = 0; i < 1000 * (blockIdx.x + 1); ++i) sum = sinf(sum + threadIdx.x);
  __syncthreads();  // so that the stamp speaks for the whole block
  if (threadIdx.x == 0) rooftop::stamp(stamps, SUMMED);
  out[blockIdx.x * THREADS + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x == 0) rooftop::stamp(stamps, STORED);
}

int main() {
  float* out;
  unsigned long long *table, stamps[EVENTS][BLOCKS];
  cudaMalloc(&out, BLOCKS * THREADS * sizeof(float));
  cudaMalloc(&table, sizeof stamps);
  uneven<<<BLOCKS, THREADS>>>(out, table);
  cudaMemcpy(stamps, table, sizeof stamps, cudaMemcpyDeviceToHost);
  if (const cudaError_t error = cudaGetLastError()) return std::fprintf(stderr, "%s\n", cudaGetErrorString(error)), 1;

  for (int b = 0; b < BLOCKS; ++b)
    std::printf("block %d: sum %llu ns, store %llu ns\n", b, stamps[SUMMED][b] - stamps[START][b], stamps[STORED][b] - stamps[SUMMED][b]);
}
