// Householder QR of up to 64 columns: a whole narrow matrix, or a panel of a wide one.
//
// The textbook step has two sums over the rows, one after the other: the column's norm, then v's products
// with the other columns. But v is a multiple of the column x, so one pass takes x's products with all the
// columns, its own included, and the multiple is applied to the totals. x becomes v only on its way out.
//
// WARPS, RUNS, GROUPS: the shape of a block's tile.
// TEAMED: several blocks share a panel. The launch is cooperative, and each team takes matrices in turn.
// STREAMED: a block has several tiles, so each pass brings them from memory.
#include "reflector.cuh"
#include "team.cuh"

static_assert(!TEAMED || RUN_STRIDE >= COLUMNS, "a team's pivot rows are all in its first run");
static_assert(TEAMED || !STREAMED);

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
  Real beta[COLUMNS], to_v[COLUMNS];
  int shift[COLUMNS];
};

enum Effect { READS, CHANGES };

struct Panel {
  const Arguments& args;
  Shared& shared;
  Team team;
  int matrix;
  Tile tile;

  template <int FIRST_GROUP>
  __device__ void load(bool from_source) {
    const bool aligned = from_source ? args.source_aligned : args.target_aligned;
    tile.load<FIRST_GROUP>(from_source ? args.source : args.target, aligned, matrix, args.rows, args.columns);
  }

  template <int FIRST_GROUP>
  __device__ void store() {
    tile.store<FIRST_GROUP>(args.target, args.target_aligned, matrix, args.rows, args.columns);
  }

  // Runs `body` on each of the block's tiles.
  template <int FIRST_GROUP, Effect EFFECT, class Body>
  __device__ __forceinline__ void pass(Body body, bool from_source = false) {
    if constexpr (STREAMED) {
      for (int index = team.member; index < ceil_div(args.rows, TILE_ROWS); index += team.size) {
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
    team.add_up<0>(shared.exchange, sizes);
    if (threadIdx.x < COLUMNS) shared.shift[threadIdx.x] = taming_shift(shared.exchange.totals[threadIdx.x].sum);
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

  // The columns of group G, and then of those after it.
  template <int G>
  __device__ __forceinline__ void eliminate() {
    constexpr int PIVOT_RUN = 4 * (8 * G / RUN_STRIDE);  // the rows before it are finished
    if constexpr (G < GROUPS && PIVOT_RUN < ROWS) {
      const int end = min(8 * G + 8, min(args.rows, args.columns));
      bool lifted = false;
#pragma unroll 1
      for (int j = 8 * G; j < end;) {
        const bool done = step<G, PIVOT_RUN>(j, lifted);
        j += done, lifted = !done;
      }
      eliminate<G + 1>();
    }
  }

  // Eliminates column j, or else lifts it for a second try.
  template <int G, int PIVOT_RUN>
  __device__ __forceinline__ bool step(int j, bool lifted) {
    const auto is_below = [&](int r) { return r >= PIVOT_RUN + 4 || tile.row(r) > j; };
    Real x[ROWS];
    const auto share_column = [&] {
#pragma unroll
      for (int r = PIVOT_RUN; r < ROWS; ++r) {
        const Real entry = __shfl_sync(ALL_LANES, tile.at[G][r], j % 8 * 4 + lane_id() % 4);
        x[r] = is_below(r) ? entry : 0;
      }
    };
    // Hands `visit` the pivot row's entry in each column, in the threads that hold them.
    const auto in_pivot_row = [&](auto visit) {
      if (tile.row(PIVOT_RUN) != (j & ~3)) return;
#pragma unroll
      for (int r = PIVOT_RUN; r < PIVOT_RUN + 4; ++r) {
#pragma unroll
        for (int g = G; g < GROUPS; ++g) {
          // Blackwell's compiler makes an index of r % 4 == j % 4, and then keeps the tile in memory.
          if (1 << j % 4 & 1 << r % 4) visit(g, tile.at[g][r]);
        }
      }
    };

    Real products[GROUPS] = {};
    pass<G, READS>([&] {
      share_column();
      in_pivot_row([&](int g, Real& entry) { shared.exchange.pivot_row[column_in(g)] = entry; });
#pragma unroll
      for (int r = PIVOT_RUN; r < ROWS; ++r) {
#pragma unroll
        for (int g = G; g < GROUPS; ++g) products[g] = fma(x[r], tile.at[g][r], products[g]);
      }
    });
    team.add_up<G>(shared.exchange, products);

    const Total own = shared.exchange.totals[j];
    Total totals[GROUPS];
#pragma unroll
    for (int g = G; g < GROUPS; ++g) totals[g] = shared.exchange.totals[column_in(g)];
    Reflector reflector = plain_reflector(own.pivot, own.sum);
    if (lifted) {
      reflector = lifted_reflector(own.pivot, own.sum);
    } else if (own.sum < UNDERFLOWING_SQUARES) {
      pass<G, CHANGES>([&] {
#pragma unroll
        for (int r = PIVOT_RUN; r < ROWS; ++r) tile.at[G][r] *= column_in(G) == j && is_below(r) ? LIFT : 1;
      });
      return false;
    }

    Real weights[GROUPS];  // each column loses v times its weight
#pragma unroll
    for (int g = G; g < GROUPS; ++g) {
      const Real weight = reflector.tau * fma(totals[g].sum, reflector.to_v, totals[g].pivot);
      weights[g] = g > G || column_in(G) > j ? weight : 0;
    }
    pass<G, CHANGES>([&] {
      if constexpr (STREAMED) share_column();
#pragma unroll
      for (int g = G; g < GROUPS; ++g) {
        const Real multiple = weights[g] * reflector.to_v;
#pragma unroll
        for (int r = PIVOT_RUN; r < ROWS; ++r) tile.at[g][r] = fma(-multiple, x[r], tile.at[g][r]);
      }
      in_pivot_row([&](int g, Real& entry) { entry -= weights[g]; });
    });
    if (threadIdx.x == THREADS - 1) {
      shared.beta[j] = reflector.beta, shared.to_v[j] = reflector.to_v;
      if (team.member == 0) *args.tau.at(matrix, j, 0) = reflector.tau;
    }
    return true;
  }

  // R gets its scale back, and x becomes v.
  __device__ __forceinline__ void finish() {
    __syncthreads();
    pass<0, CHANGES>([&] {
#pragma unroll
      for (int g = 0; g < GROUPS; ++g) {
        const int column = column_in(g);
        const Real unscale = power_of_two(-shared.shift[column]), beta = shared.beta[column], to_v = shared.to_v[column];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
          Real& entry = tile.at[g][r];
          const bool is_below = r / 4 * RUN_STRIDE >= 8 * g + 8 || tile.row(r) > column;
          entry = is_below ? entry * to_v : (tile.row(r) == column ? beta : entry) * unscale;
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

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE) panel(const __grid_constant__ Arguments args) {
  const int size = TEAMED ? args.team_size : 1, index = blockIdx.x / size;
  Letter* const mailbox = reinterpret_cast<Letter*>(args.mailboxes.data) + index * 2 * (size + 1) * COLUMNS;
  Panel panel = {args, shared_as<Shared>(), {mailbox, size, int(blockIdx.x % size), args.first_number, false}, index};
  do {
    panel.factor();
  } while (TEAMED && (panel.matrix += gridDim.x / size) < args.batch);
}
