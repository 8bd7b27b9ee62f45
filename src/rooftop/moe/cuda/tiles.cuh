// The arguments, and the order in which a block takes its tiles of 128 x 256 sums.
#pragma once
#include <constants.cuh>
#include <hopper.cuh>
#include <warp.cuh>

enum Operand { NEITHER, A, B };

constexpr int BOX = 64;  // every copy moves rows of 64 elements
constexpr int BLOCKS = SHARED == NEITHER ? 1 : 2;  // of a cluster
constexpr int TILE_HEIGHT = 2 * BOX, TILE_WIDTH = 4 * BOX / PARTS, PIECES = TILE_WIDTH / BOX;
constexpr int CLUSTER_HEIGHT = TILE_HEIGHT * (SHARED == B ? 2 : 1), CLUSTER_WIDTH = TILE_WIDTH * (SHARED == A ? 2 : 1);
constexpr int BAND = 2048 / CLUSTER_HEIGHT;

struct Arguments {
  TensorMap a, b[2];    // gate and up, or b and nothing
  TensorMap out, pre[2], d_pre[2];
  const int* offsets;
  const int* sources;
  const char* gathered;  // the operand that has no map
  i64 gathered_stride;   // in bytes
  const u16* bias;
  i64 bias_strides[3];  // of a group, a part and a column
  const float* scales;
  float* d_scale_terms;
  i64 terms_stride;
  int groups;
  int a_width, width;  // the lengths of a's rows and of out's
  float alpha, limit;
};
static_assert(sizeof(Arguments) == ARGUMENTS_BYTES);

// A map of sorted rows lets the copy engine itself keep a box inside its group. It has MAP_ROWS rows, and
// z moves the last of them to the group's end. That takes an offset of -MAP_ROWS rows, which w wraps around to.
__device__ inline ptx::Corner clipped(int column, int row, int end) { return {column, MAP_ROWS - (end - row), end, MAP_ROWS}; }

struct Tile {
  int group, first, end;  // and its sorted rows
  int top, bottom, left;  // of the result; `bottom` is its edge, which may lie before or beyond the tile
  int steps;
  bool is_apart;  // the cluster shares nothing for this tile
};

__device__ inline int cluster_rank() { return blockIdx.x % BLOCKS; }

// Tiles are dealt to the clusters in turn. They go down a band of rows and then across, so that those in flight share the L2.
// Blocks that share b lie one above the other. In a last, odd row of tiles, they lie side by side, so that neither idles.
class Schedule {
  int group = 0, index = blockIdx.x / BLOCKS;  // among that group's tiles

 public:
  __device__ bool next(const Arguments& args, Tile& tile) {
    const int across = ceil_div(args.width, CLUSTER_WIDTH);
    for (; group < args.groups; ++group) {
      const int first = __ldg(args.offsets + group), end = __ldg(args.offsets + group + 1);
      const int top = TRANSPOSED ? 0 : first, bottom = TRANSPOSED ? args.a_width : end;
      const int odd = SHARED == B ? ceil_div(bottom - top, TILE_HEIGHT) % 2 : 0;
      const int down = ceil_div(bottom - top, CLUSTER_HEIGHT) - odd, count = down * across + odd * ceil_div(across, 2);
      if (index >= count) {
        index -= count;
        continue;
      }
      // Bands are of even height, since a thin one would read all of b for little work.
      const int most = max(ceil_div(down, max((down + BAND / 2) / BAND, 1)), 1);
      const int band = min(index / (most * across), max(down - 1, 0) / most) * most, height = min(most, down - band);
      // In the last band, the odd row has its turn between each two columns.
      const int extra = band + height == down ? odd : 0, within = index - band * across;
      const int turn = within % (2 * height + extra), is_second = turn >= height + extra, is_apart = extra && turn == height;
      const int row = band + turn - is_second * (height + extra), column = within / (2 * height + extra) * 2 + is_second;
      tile = {
          group, first, end,
          top + row * CLUSTER_HEIGHT + (SHARED == B && !is_apart) * cluster_rank() * TILE_HEIGHT,
          bottom,
          column * CLUSTER_WIDTH + (SHARED == A || is_apart) * cluster_rank() * TILE_WIDTH,
          ceil_div(TRANSPOSED ? end - first : args.a_width, BOX),
          bool(is_apart),
      };
      index += gridDim.x / BLOCKS;
      return true;
    }
    return false;
  }
};
