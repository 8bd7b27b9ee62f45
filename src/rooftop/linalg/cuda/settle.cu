// LAPACK's gelsy, by one block for each matrix whose rank is in doubt. The matrix is not tall.
//
// A QR with column pivoting goes on while the triangle's estimated condition is within 1 / rcond. Reflectors from
// the right then fold the other columns into the triangle, which makes the solution the one of least norm.
// Squares are summed in double, where those of floats neither overflow nor underflow.
#include "reflector.cuh"

constexpr int GROUPS = THREADS / LANES;  // each takes one vector at a time
constexpr double NOT_FINITE = 1e300;
constexpr double LEAST_SQUARES = DOUBLE ? 0x1p-1000 : 0x1p-252;  // of a pivot, so that they and its reciprocal are normal

struct Arguments {
  Matrices a, b, x;
  Ranks ranks;
  Vectors scratch;  // none if the work fits shared memory
  double rcond;
  int rows, columns, solutions;
  int only_upper;
};

struct Vector {
  Real* data;
  i64 stride;

  __device__ Real& operator[](int i) const { return data[i * stride]; }
};

// Its size is that of `plan.settle`.
struct Work {
  int rows, columns, pitch;
  double* squares;                  // of what is left of each column, and later of each row's part past the rank
  double* extremes;                 // the estimates of the least and the largest singular value
  int* order;                       // of the columns
  Reflector *pivots, *folds;        // of each row, with the triangle's diagonal before and after folding
  Real *least, *largest, *a, *y;   // two unit vectors; the matrix; b, which becomes the solutions

  __device__ Work(Real* memory, int rows, int columns) : rows(rows), columns(columns), pitch(rows | 1) {
    squares = reinterpret_cast<double*>(memory), extremes = squares + columns, order = reinterpret_cast<int*>(extremes + 2);
    pivots = reinterpret_cast<Reflector*>(memory + 3 * columns + 4), folds = pivots + rows;
    least = reinterpret_cast<Real*>(folds + rows), largest = least + rows, a = largest + rows, y = a + i64(pitch) * columns;
  }

  // Those of y follow the matrix's.
  __device__ Vector column(int j, int first_row = 0) const {
    return {first_row + (j < columns ? a + i64(pitch) * j : y + i64(columns) * (j - columns)), 1};
  }
  __device__ Vector row(int i, int first_column) const { return {a + i64(pitch) * first_column + i, pitch}; }
};

// Calls `visit(index, exists)` with a group of lanes for each index. Those without one keep their warps whole.
template <class Visit>
__device__ inline void by_groups(int first, int end, Visit visit) {
  const int own = lane_id() / LANES;
  for (int i = first + warp_id() * (32 / LANES); i < end; i += GROUPS) visit(i + own < end ? i + own : first, i + own < end);
}

__device__ inline double squares_of(Vector v, int length, bool exists) {
  double sum = 0;
  for (int i = threadIdx.x % LANES; exists && i < length; i += LANES) sum += double(v[i]) * v[i];
  return min(NOT_FINITE, lanes_sum<LANES>(sum));
}

// Takes (alpha, x) to (beta, 0), given the squares of both together.
__device__ inline Reflector reflector_of(double alpha, double squares) {
  const double inverse = alpha >= 0 ? rsqrt(squares) : -rsqrt(squares);
  const Real tau = fma(alpha, inverse, 1.0);
  return {Real(-squares * inverse), tau, Real(inverse) * reciprocal(tau)};
}

// Applies the reflector of x to (head, tail), and returns the new tail's squares.
__device__ inline double reflect(Reflector reflector, Vector x, Real& head, Vector tail, int length, bool exists) {
  const int lane = threadIdx.x % LANES, end = exists ? length : 0;
  Real product = exists && lane == 0 ? head : 0;
#pragma unroll 1
  for (int first = lane; first < end; first += 8 * LANES) {
#pragma unroll
    for (int k = 0, i = first; k < 8; ++k, i += LANES) product = fma(i < end ? x[i] * reflector.to_v : 0, i < end ? tail[i] : 0, product);
  }
  const Real weight = reflector.tau * lanes_sum<LANES>(product);
  if (exists && lane == 0) head -= weight;
  double squares = 0;
#pragma unroll 1
  for (int first = lane; first < end; first += 8 * LANES) {
    Real entries[8];  // all are loaded before any is stored, which the compiler cannot know to be safe
#pragma unroll
    for (int k = 0, i = first; k < 8; ++k, i += LANES) entries[k] = i < end ? fma(-weight, x[i] * reflector.to_v, tail[i]) : 0;
#pragma unroll
    for (int k = 0, i = first; k < 8; ++k, i += LANES) {
      if (i < end) tail[i] = entries[k];
      squares += double(entries[k]) * entries[k];
    }
  }
  return min(NOT_FINITE, lanes_sum<LANES>(squares));
}

// A warp extends an estimate of the triangle's least or largest singular value to column j, as xLAIC1 does.
// The estimate is the norm of u'R. The new u mixes the old with the new axis, by an eigenvector of [[p, q], [q, r]].
__device__ inline double extend(double estimate, Real* u, Vector column, int j, double gamma, bool is_least) {
  Real alpha = 0;
  for (int i = lane_id(); i < j; i += 32) alpha = fma(u[i], column[i], alpha);
  alpha = lanes_sum(alpha);
  const double p = estimate * estimate + double(alpha) * alpha, q = alpha * gamma, r = gamma * gamma;
  const double larger = (p + r) / 2 + sqrt((p - r) * (p - r) / 4 + q * q);
  const double first = p >= r ? larger - r : q, second = p >= r ? q : larger - p, squares = first * first + second * second;
  const Real cosine = squares > 0 ? first * rsqrt(squares) : 1, sine = squares > 0 ? second * rsqrt(squares) : 0;
  for (int i = lane_id(); i < j; i += 32) u[i] *= is_least ? -sine : cosine;
  if (lane_id() == j % 32) u[j] = j == 0 ? 1 : is_least ? cosine : sine;
  return (is_least && j > 0 ? estimate * fabs(gamma) : larger) * rsqrt(larger);
}

// Scales both sides alike, so that the matrix's largest entry is near 1. Floats need only be raised.
__device__ inline void normalise(const Work& work, int solutions) {
  by_groups(0, work.columns, [&](int j, bool exists) {
    Real largest = 0;
    for (int i = threadIdx.x % LANES; i < work.rows; i += LANES) largest = max(largest, fabs(work.column(j)[i]));
    largest = lanes_max<LANES>(largest);
    if (exists && threadIdx.x % LANES == 0) work.squares[j] = largest;
  });
  __syncthreads();
  double largest = 0;
  for (int j = lane_id(); j < work.columns; j += 32) largest = max(largest, work.squares[j]);
  const Real scale = power_of_two(max(-exponent_of(lanes_max(largest)), DOUBLE ? -1022 : 0));
  for (i64 e = threadIdx.x; e < i64(work.rows) * (work.columns + solutions); e += THREADS) work.column(e / work.rows)[e % work.rows] *= scale;
  __syncthreads();
}

// Numbers that are not negative have the order of their bits, which one instruction compares across a warp.
__device__ inline double warps_largest(double value) {
  const u64 bits = __double_as_longlong(value);
  const u32 high = __reduce_max_sync(ALL_LANES, u32(bits >> 32)), low = __reduce_max_sync(ALL_LANES, bits >> 32 == high ? u32(bits) : 0);
  return __longlong_as_double(u64(high) << 32 | low);
}

// Returns the rank, or IN_DOUBT if the matrix is not finite.
__device__ inline int factor(const Work& work, int solutions, double rcond) {
  double estimate = 0;  // the last two warps, which have the fewest columns, keep one each
  for (int j = 0; j < work.rows; ++j) {
    double squares = 0;
    int pivot = j;
    for (int c = j + lane_id(); c < work.columns; c += 32) {
      if (work.squares[c] > squares) squares = work.squares[c], pivot = c;
    }
    const double most = warps_largest(squares);
    pivot = ~__reduce_max_sync(ALL_LANES, squares == most ? ~u32(pivot) : 0);
    if (most == NOT_FINITE) return IN_DOUBT;
    if (most < LEAST_SQUARES) return j;

    const Vector own = work.column(j), other = work.column(pivot);
    for (int i = threadIdx.x; i < work.rows; i += THREADS) {
      const Real entry = own[i];
      own[i] = other[i], other[i] = entry;
    }
    if (threadIdx.x == 0) {
      const int entry = work.order[j];
      work.order[j] = work.order[pivot], work.order[pivot] = entry;
    }
    __syncthreads();

    const Reflector reflector = reflector_of(own[j], most);
    if (threadIdx.x == 0) work.pivots[j] = reflector;
    if (const int which = THREADS / 32 - 1 - warp_id(); which < 2) {
      estimate = extend(estimate, which ? work.largest : work.least, own, j, reflector.beta, which == 0);
      if (lane_id() == 0) work.extremes[which] = estimate;
    }
    by_groups(j + 1, work.columns + solutions, [&](int c, bool exists) {
      const double left = reflect(reflector, work.column(j, j + 1), work.column(c)[j], work.column(c, j + 1), work.rows - j - 1, exists);
      if (exists && c < work.columns && threadIdx.x % LANES == 0) work.squares[c] = left;
    });
    __syncthreads();
    if (j > 0 && !(work.extremes[1] * rcond <= work.extremes[0])) return j;
  }
  return work.rows;
}

// Zeroes the columns past the rank, from the last row up, as xTZRZF does.
__device__ inline void fold(const Work& work, int rank) {
  const int length = work.columns - rank;
  const auto keep = [&](int i, bool exists, double squares) {
    if (exists && threadIdx.x % LANES == 0) work.squares[i] = squares;
  };
  __syncthreads();  // every warp has looked for the last pivot
  by_groups(0, rank, [&](int i, bool exists) { keep(i, exists, squares_of(work.row(i, rank), length, exists)); });
  __syncthreads();
  for (int j = rank - 1; j >= 0; --j) {
    const double alpha = work.pivots[j].beta;
    const Reflector reflector = reflector_of(alpha, alpha * alpha + work.squares[j]);
    if (threadIdx.x == 0) work.folds[j] = reflector;
    by_groups(0, j, [&](int i, bool exists) {
      keep(i, exists, reflect(reflector, work.row(j, rank), work.column(j)[i], work.row(i, rank), length, exists));
    });
    __syncthreads();
  }
}

// Solves with the triangle, and leaves zeros past the rank.
__device__ inline void substitute(const Work& work, const Reflector* diagonal, int rank, int solutions) {
  by_groups(work.columns, work.columns + solutions, [&](int c, bool exists) {
    const Vector y = work.column(c);
    for (int j = rank - 1; j > 0; --j) {
      const Real solved = exists ? y[j] / diagonal[j].beta : 0;
      for (int i = threadIdx.x % LANES; exists && i < j; i += LANES) y[i] = fma(-work.column(j)[i], solved, y[i]);
      __syncwarp();
    }
  });
  __syncthreads();
  for (i64 e = threadIdx.x; e < i64(work.columns) * solutions; e += THREADS) {
    work.y[e] = e % work.columns < rank ? work.y[e] / diagonal[e % work.columns].beta : 0;
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) settle(const __grid_constant__ Arguments args) {
  const int matrix = blockIdx.x, rows = args.rows, columns = args.columns, solutions = args.solutions;
  if (args.ranks.of(matrix) != IN_DOUBT) return;
  const Work work(IN_SHARED ? &shared_as<Real>() : args.scratch.at(matrix, 0, 0), rows, columns);

  by_groups(0, columns + solutions, [&](int j, bool exists) {
    const Vector source = j < columns ? Vector{args.a.at(matrix, 0, j), args.a.row_stride} : Vector{args.b.at(matrix, 0, j - columns), args.b.row_stride};
#pragma unroll 8
    for (int i = threadIdx.x % LANES; i < (exists ? rows : 0); i += LANES) work.column(j)[i] = args.only_upper && i > j ? 0 : __ldg(&source[i]);
  });
  __syncthreads();
  normalise(work, solutions);
  by_groups(0, columns, [&](int j, bool exists) {
    const double squares = squares_of(work.column(j), rows, exists);
    if (exists && threadIdx.x % LANES == 0) work.squares[j] = squares, work.order[j] = j;
  });
  __syncthreads();

  const int found = factor(work, solutions, args.rcond), rank = max(found, 0);
  if (rank < columns) fold(work, rank);
  substitute(work, rank < columns ? work.folds : work.pivots, rank, solutions);
  if (rank < columns) {
    by_groups(columns, columns + solutions, [&](int c, bool exists) {
      for (int j = 0; j < rank; ++j) reflect(work.folds[j], work.row(j, rank), work.column(c)[j], work.column(c, rank), columns - rank, exists);
    });
    __syncthreads();
  }

  for (i64 e = threadIdx.x; e < i64(columns) * solutions; e += THREADS) {
    *args.x.at(matrix, work.order[e % columns], e / columns) = found == IN_DOUBT ? not_a_number() : work.y[e];
  }
  if (threadIdx.x == 0) args.ranks.of(matrix) = rank;
}
