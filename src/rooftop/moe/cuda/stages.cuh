// The ring of stages in shared memory, and the warpgroup that fills it. A stage is two boxes of a and four of b.
#pragma once
#include "tiles.cuh"

constexpr int STAGES = 4, CONSUMER_WARPS = 8;
constexpr int BOX_BYTES = BOX * 128, STAGE_BYTES = 6 * BOX_BYTES;
constexpr int PIECE_BYTES = 16 * 128;  // a warp's rows of one box of results

struct Shared {
  char stages[STAGES][STAGE_BYTES];
  char pieces[CONSUMER_WARPS][2][PIECE_BYTES];
  u64 filled[STAGES], drained[STAGES];
};
static_assert(sizeof(Shared) + 1024 <= SHARED_BYTES);

// The swizzle repeats every 1024 bytes.
__device__ inline u32 shared_base() { return ptx::shared_address(ptx::dynamic_shared()) + 1023 & ~1023u; }
__device__ inline u32 swizzled(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

struct Stage {
  u32 count = 0;  // of stages used before it

  __device__ u32 index() const { return count % STAGES; }
  __device__ u32 box(int number) const { return shared_base() + index() * STAGE_BYTES + number * BOX_BYTES; }
  __device__ u32 filled() const { return shared_base() + sizeof(Shared::stages) + sizeof(Shared::pieces) + 8 * index(); }
  __device__ u32 drained() const { return filled() + sizeof(Shared::filled); }

  __device__ void wait_until_filled() const { ptx::mbarrier_wait_or_trap(filled(), count / STAGES % 2); }
  __device__ void wait_until_drained() const { ptx::mbarrier_wait_or_trap(drained(), count / STAGES % 2 ^ 1); }

  // By every consuming warp. Each block of a cluster writes to all of them, so each must hear from all.
  __device__ void release() const {
    if (lane_id() >= BLOCKS) return;
    if constexpr (BLOCKS == 1) ptx::mbarrier_arrive(drained(), 1);
    else ptx::mbarrier_arrive_in(lane_id(), drained());
  }
};

__device__ inline void init_stages() {
  for (Stage stage; stage.count < STAGES; ++stage.count) {
    ptx::mbarrier_init(stage.filled(), GATHERED == NEITHER ? 1 : 1 + 128);
    ptx::mbarrier_init(stage.drained(), CONSUMER_WARPS * BLOCKS);
  }
  ptx::publish_mbarriers();
}

// The blocks of a cluster each load half of the operand that they share.
template <Operand OPERAND>
__device__ inline void load_box(const Tile& tile, const Stage& stage, int number, const TensorMap& map, ptx::Corner corner) {
  if (OPERAND != SHARED || tile.is_apart) ptx::load_box(stage.box(number), map, corner, stage.filled());
  else if (number % 2 == cluster_rank()) ptx::load_box_for_pair(stage.box(number), map, corner, stage.filled());
}

// By one thread.
__device__ inline void load_boxes(const Arguments& args, const Tile& tile, int step, const Stage& stage) {
  ptx::mbarrier_arrive_and_expect(stage.filled(), STAGE_BYTES - (GATHERED == A ? 2 : GATHERED == B ? 4 : 0) * BOX_BYTES);
  const int k = step * BOX;
#pragma unroll
  for (int i = 0; i < (GATHERED == A ? 0 : 2); ++i) {
    const int m = tile.top + i * BOX;
    load_box<A>(tile, stage, i, args.a, TRANSPOSED ? clipped(m, tile.first + k, tile.end) : clipped(k, m, tile.end));
  }
#pragma unroll
  for (int i = 0; i < (GATHERED == B ? 0 : 4); ++i) {
    const int n = tile.left + i * BOX % TILE_WIDTH;
    const ptx::Corner in_weights = {B_ALONG_K ? k : n, B_ALONG_K ? n : k, tile.group, 0};
    load_box<B>(tile, stage, 2 + i, args.b[i * BOX / TILE_WIDTH], TRANSPOSED ? clipped(n, tile.first + k, tile.end) : in_weights);
  }
}

// The backward's epilogue gets the pre-activation through the ring too, so that it arrives during the last products.
__device__ inline void load_pre(const Arguments& args, const Tile& tile, int piece, const Stage& stage) {
  ptx::mbarrier_arrive_and_expect(stage.filled(), 2 * PRE_PARTS * BOX_BYTES);
#pragma unroll
  for (int i = 0; i < 2 * PRE_PARTS; ++i)
    ptx::load_box(stage.box(i), args.pre[i / 2], clipped(tile.left + piece * BOX, tile.top + i % 2 * BOX, tile.end), stage.filled());
}

// Rows that the copy engine cannot fetch, since they lie anywhere. Eight threads share a row of a box.
class Gather {
  static constexpr int ROWS = (TRANSPOSED ? BOX : TILE_HEIGHT) / 16;  // of a thread
  static constexpr int BOXES_ACROSS = !TRANSPOSED ? 1 : GATHERED == A ? 2 : 4;
  const Arguments& args;
  const Tile& tile;
  int sources[ROWS];

  __device__ void look_up(int first) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const int row = first + 16 * i + threadIdx.x / 8;
      sources[i] = row < tile.end ? __ldg(args.sources + row) : -1;
    }
  }

 public:
  __device__ Gather(const Arguments& args, const Tile& tile) : args(args), tile(tile) {
    if constexpr (GATHERED != NEITHER) look_up(TRANSPOSED ? tile.first : tile.top);
  }

  __device__ void fetch(int step, const Stage& stage) {
    const int column = (!TRANSPOSED ? step * BOX : GATHERED == A ? tile.top : tile.left) + threadIdx.x % 8 * 8;
    const int columns_left = (GATHERED == A ? args.a_width : args.width) - column;
    const u32 target = stage.box(GATHERED == A ? 0 : 2) + swizzled(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const char* const row = args.gathered + sources[i] * args.gathered_stride + 2 * column;
#pragma unroll
      for (int box = 0; box < BOXES_ACROSS; ++box)
        ptx::copy_async_or_zero<16>(target + 16 * 128 * i + BOX_BYTES * box, row + 128 * box, sources[i] >= 0 && BOX * box < columns_left);
    }
    ptx::mbarrier_arrive_after_copies(stage.filled());
    if constexpr (TRANSPOSED) look_up(tile.first + (step + 1) * BOX);
  }
};

__device__ inline void produce(const Arguments& args) {
  static_assert(GATHERED == NEITHER || GATHERED != SHARED);
  if (GATHERED == NEITHER && threadIdx.x > 0) return;
  Schedule schedule;
  Stage stage;
  for (Tile tile; schedule.next(args, tile);) {
    Gather gather(args, tile);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ++stage.count) {
      stage.wait_until_drained();
      if (threadIdx.x == 0) load_boxes(args, tile, step, stage);
      if constexpr (GATHERED != NEITHER) gather.fetch(step, stage);
    }
#pragma unroll 1
    for (int piece = 0; piece < (PRE_PARTS ? PIECES : 0); ++piece, ++stage.count) {
      stage.wait_until_drained();
      if (threadIdx.x == 0) load_pre(args, tile, piece, stage);
      if constexpr (GATHERED != NEITHER) ptx::mbarrier_arrive(stage.filled(), 1);
    }
  }
  ptx::wait_copies();
}
