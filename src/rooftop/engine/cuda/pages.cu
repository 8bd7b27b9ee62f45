// Brings the slots' page tables up to date. A thread takes a change, straight from the host's memory.
#include <constants.cuh>
#include <ptx.cuh>

struct Change {
  int place, page;
};

struct Arguments {
  int* page_tables;
  const Change* changes;
  int count;
};

extern "C" __global__ void __launch_bounds__(THREADS) change_pages(const __grid_constant__ Arguments args) {
  if (const int i = blockIdx.x * THREADS + threadIdx.x; i < args.count) args.page_tables[args.changes[i].place] = args.changes[i].page;
}
