// A cluster for each panel.
#include "panel.cuh"

static_assert(WARPS == 8 && GROUPS >= PACK);

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, BLOCKS_AT_ONCE) panel(const __grid_constant__ Arguments args) {
  Panel<Cluster> panel(args, blockIdx.x / CLUSTER, Cluster(shared_as<Shared>().inboxes));
  panel.factor();
}
