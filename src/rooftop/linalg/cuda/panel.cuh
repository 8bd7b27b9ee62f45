// Householder QR of up to 64 columns: a whole narrow matrix, or a panel of a wide one.
//
// The textbook step has two sums over the rows, one after the other: the column's norm, then v's products
// with the other columns. But v is a multiple of the column x, so one pass takes x's products with all the
// columns, its own included, and the multiple is applied to the totals. The tile keeps x, which becomes v on its way out.
//
// WARPS, RUNS, GROUPS: the shape of a block's tile.
// CLUSTER, MAILED: a team of blocks may share a panel, as a cluster or through a mailbox.
// STREAMED: a block has several tiles, so each pass brings them from memory.
#pragma once
#include "exchange.cuh"
#include "reflector.cuh"

constexpr bool TEAMED = CLUSTER > 1 || MAILED;
static_assert(!TEAMED || TILE_ROWS >= COLUMNS, "a team's pivot rows are all in its first tile");
static_assert(MAILED || !STREAMED);

struct Arguments {
  Matrices source, target;  // which may be the same
  Vectors tau;
  Vectors mailboxes;
  int batch, rows, columns, team_size;
  int source_aligned, target_aligned;
  u32 first_number;  // above any that an earlier launch left in the mailboxes
};

struct Shared {
  Exchange exchange;
  Reflector reflectors[COLUMNS];
  int shift[COLUMNS];
  Cluster::Inbox inboxes[CLUSTER > 1 ? 2 : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

enum Effect { READS, CHANGES };

template <class Team>
struct Panel {
  const Arguments& args;
  int matrix;
  Team team;
  Shared& shared = shared_as<Shared>();
  Exchange& exchange = shared.exchange;
  Tile tile;

  __device__ Panel(const Arguments& args, int matrix, Team team) : args(args), matrix(matrix), team(team) {}

  template <int FIRST_GROUP>
  __device__ void load(bool from_source) {
    const bool aligned = from_source ? args.source_aligned : args.target_aligned;
    tile.load<FIRST_GROUP>(from_source ? args.source : args.target, aligned, matrix, args.rows, args.columns);
  }

  template <int FIRST_GROUP>
  __device__ void store() {
    tile.store<FIRST_GROUP>(args.target, args.target_aligned, matrix, args.rows, args.columns);
  }

  // Runs `body` on each of the block's tiles. A last, partial round is dealt from the team's end, since the first tile is the slowest.
  template <int FIRST_GROUP, Effect EFFECT, class Body>
  __device__ __forceinline__ void pass(Body body, bool from_source = false) {
    if constexpr (STREAMED) {
      const int tiles = ceil_div(args.rows, TILE_ROWS);
      for (int first = 0; first < tiles; first += team.size) {
        const int index = first + (first + team.size <= tiles ? team.member : team.size - 1 - team.member);
        if (index >= tiles) break;
        tile.move_to(index);
        load<FIRST_GROUP>(from_source);
        body();
        if constexpr (EFFECT == CHANGES) store<FIRST_GROUP>();
      }
    } else {
      body();
    }
  }

  __device__ __forceinline__ void tame() {
    Real sizes[GROUPS] = {};
    pass<0, READS>([&] {
#pragma unroll
      for (int g = 0; g < GROUPS; ++g) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) sizes[g] += fabs(tile.at[g][r]);
      }
    }, true);
    exchange.add_up<0>(team, sizes);
    if (threadIdx.x < COLUMNS) shared.shift[threadIdx.x] = taming_shift(exchange.sums[slot_of(threadIdx.x)]);
    __syncthreads();
    pass<0, CHANGES>([&] {
#pragma unroll
      for (int g = 0; g < GROUPS; ++g) {
        const Real scale = power_of_two(shared.shift[column_in(g)]);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) tile.at[g][r] *= scale;
      }
    }, true);
  }

  // Eliminates the columns from FIRST on. Each loop takes those whose pivots share a group and a register.
  template <int FIRST>
  __device__ __forceinline__ void eliminate() {
    constexpr int COUNT = ROW_LANES < 8 ? ROW_LANES : 8;
    if constexpr (FIRST < COLUMNS && FIRST < TILE_ROWS) {
      const int end = min(FIRST + COUNT, min(args.rows, args.columns));
#pragma unroll 1
      for (int j = FIRST; j < end; ++j) step<FIRST / 8, FIRST / ROW_LANES>(j);
      eliminate<FIRST + COUNT>();
    }
  }

  template <int G, int PIVOT>
  __device__ __forceinline__ void step(int j) {
    constexpr int LIVE = TEAMED ? 0 : PIVOT;  // a lone block's rows before it are finished
    const auto is_below = [&](int r) { return r > PIVOT || tile.row(r) > j; };
    Real x[ROWS];
    const auto share_column = [&] {
#pragma unroll
      for (int r = LIVE; r < ROWS; ++r) {
        const Real entry = __shfl_sync(ALL_LANES, tile.at[G][r], j % 8 * 4 + lane_id() % 4);
        x[r] = is_below(r) ? entry : 0;
      }
    };

    Total own;
    Reals<GROUPS> sums, pivots;
    const auto multiply = [&] {
      Real products[GROUPS] = {};
      pass<G, READS>([&] {
        share_column();
#pragma unroll
        for (int g = G; g < GROUPS; ++g) {
          if (tile.row(PIVOT) == j) exchange.set_pivot(g, tile.at[g][PIVOT]);
#pragma unroll
          for (int r = LIVE; r < ROWS; ++r) products[g] = fma(x[r], tile.at[g][r], products[g]);
        }
      });
      exchange.add_up<G>(team, products);
      const int slot = j % 8 * GROUPS + G;
      own = {exchange.sums[slot], exchange.pivots[slot]};
      sums = reals_at<GROUPS>(&exchange.sums[quad_id() * GROUPS]), pivots = reals_at<GROUPS>(&exchange.pivots[quad_id() * GROUPS]);
    };

    multiply();
    Reflector reflector = plain_reflector(own.pivot, own.sum);
    if (__builtin_expect(own.sum < UNDERFLOWING_SQUARES, false)) {
      pass<G, CHANGES>([&] {
#pragma unroll
        for (int r = LIVE; r < ROWS; ++r) tile.at[G][r] *= column_in(G) == j && is_below(r) ? LIFT : 1;
      });
      multiply();
      reflector = lifted_reflector(own.pivot, own.sum);
    }

    pass<G, CHANGES>([&] {
      if constexpr (STREAMED) share_column();
#pragma unroll
      for (int r = LIVE; r < ROWS; ++r) x[r] = r == PIVOT && tile.row(r) == j ? 1 : x[r] * reflector.to_v;
#pragma unroll
      for (int g = G; g < GROUPS; ++g) {
        const Real weight = g > G || column_in(G) > j ? reflector.tau * fma(sums.at[g], reflector.to_v, pivots.at[g]) : 0;
#pragma unroll
        for (int r = LIVE; r < ROWS; ++r) tile.at[g][r] = fma(-weight, x[r], tile.at[g][r]);
      }
    });
    if (threadIdx.x == 0) shared.reflectors[j] = reflector;
  }

  // R gets its scale back, and x becomes v.
  __device__ __forceinline__ void finish() {
    __syncthreads();
    if (const int j = threadIdx.x; team.member == 0 && j < min(args.rows, args.columns)) *args.tau.at(matrix, j, 0) = shared.reflectors[j].tau;
    pass<0, CHANGES>([&] {
#pragma unroll
      for (int g = 0; g < GROUPS; ++g) {
        const int column = column_in(g);
        const Reflector reflector = shared.reflectors[column];
        const Real unscale = power_of_two(-shared.shift[column]);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
          Real& entry = tile.at[g][r];
          const bool is_below = r * ROW_LANES >= 8 * g + 8 || tile.row(r) > column;
          entry = is_below ? entry * reflector.to_v : (tile.row(r) == column ? reflector.beta : entry) * unscale;
        }
      }
    });
  }

  __device__ __forceinline__ void factor() {
    tile.move_to(team.member);
    if constexpr (!STREAMED) load<0>(true);
    tame();
    eliminate<0>();
    finish();
    if constexpr (!STREAMED) store<0>();
  }
};
