// A cluster for each token, when there are too few to fill the card: one multiprocessor would be bound by its own
// instructions. The same warps hold the same columns as in `forward.cu`, and add in the same order, so the bits are equal.
#include "step.cuh"

static_assert(WARPS % SPLIT == 0 && !ALONE);

// `BlockSums` for a cluster. Each warp sends its sums to the table of every block.
struct ClusterSums {
  struct Shared {
    Tables tables;
    u64 barriers[2];
  };
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  int calls = 0;

  __device__ ClusterSums() {
    if (threadIdx.x == 0) {
      for (u64& barrier : shared.barriers) ptx::mbarrier_init(ptx::shared_address(&barrier), 1);
      ptx::publish_mbarriers();
    }
    ptx::cluster_arrive_relaxed();
  }

  template <int N>
  __device__ float operator()(const float (&values)[N]) {
    Table& table = shared.tables[calls % 2];
    const u32 barrier = ptx::shared_address(&shared.barriers[calls % 2]);
    const u32 entry = ptx::shared_address(&table[thread_of_row() / 32][lane_id()]);
    const u32 sum = __float_as_uint(scattered_sums(values));
    if (calls == 0) ptx::cluster_wait();  // every block has started and has its barriers, long since
    if (threadIdx.x == 0) ptx::arrive_and_expect_words(barrier, WARPS * N);
    if (lane_id() < N) EACH(block, SPLIT) ptx::send_word(block, entry, sum, barrier);
    ptx::mbarrier_wait_or_trap(barrier, calls++ / 2 % 2);
    return sum_of_warps<N>(table);
  }
};

extern "C" __global__ void __cluster_dims__(SPLIT, 1, 1) __launch_bounds__(THREADS / SPLIT, 1) forward(const __grid_constant__ Arguments args) {
  ClusterSums sums;
  step(args, blockIdx.x / SPLIT, sums);
}
