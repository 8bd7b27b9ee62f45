// A block for each panel, or with MAILED a team. That launch is cooperative, and each team takes matrices in turn.
#include "panel.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE) panel(const __grid_constant__ Arguments args) {
  if constexpr (MAILED) {
    const int size = args.team_size, index = blockIdx.x / size;
    Letter* const letters = reinterpret_cast<Letter*>(args.mailboxes.data) + index * 2 * (size + 1) * COLUMNS;
    Panel<Mailbox> panel(args, index, {letters, size, int(blockIdx.x % size), args.first_number, false});
    for (; panel.matrix < args.batch; panel.matrix += gridDim.x / size) panel.factor();
  } else {
    Panel<Alone>(args, blockIdx.x, {}).factor();
  }
}
