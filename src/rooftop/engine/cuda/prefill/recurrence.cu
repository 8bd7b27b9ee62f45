// The Gated DeltaNet in a pass. A decoding row takes one kernel, as in the persistent one.
//
// A prompt's tokens must go one after another, so all that need not is moved out of that loop: `convolve` comes before
// the `scan`, and `gate_outputs` after it.
#include "common/delta.cuh"
#include "prefill/tiles.cuh"
#include "sampler/sequences.cuh"

// The consecutive rows of one prompt. A list of them is in the order of their rows, and ends in some that have none.
struct Chunk {
  int row, count, position, state;
  int snapshot, saved_rows;  // that state gets this one after so many of the rows; 0: none
};

struct Arguments {
  const PassRow* rows;
  const Sequence* sequences;  // of the decoding rows
  const int* decoders;
  const Chunk* chunks;
  const float* products;  // [rows][PROJECTED]
  const float* aside;     // [rows][RATES]
  const float* vectors;
  char* states;           // of the layer
  char* convolved;        // a ConvolvedRow for each
  char* gated;            // swizzled
  float epsilon;
  int row_count, chunk_count, capacity;
};

struct ConvolvedRow {
  float channels[CHANNELS];  // the scan's outputs take the place of the values
  Rates rates[DELTA_HEADS];
};
static_assert(sizeof(ConvolvedRow) == CONVOLVED_BYTES);

__device__ inline ConvolvedRow& convolved(const Arguments& args, int row) { return reinterpret_cast<ConvolvedRow*>(args.convolved)[row]; }
__device__ inline const DeltaVectors& vectors_of(const Arguments& args) { return *reinterpret_cast<const DeltaVectors*>(args.vectors); }
__device__ inline float4 projection(const Arguments& args, int row, int kind, int head) { return own_quad(args.products + u64(row) * PROJECTED + projection_of(kind, head)); }

__device__ inline void store_gated(const Arguments& args, int row, int head, uint2 outputs) {
  *reinterpret_cast<uint2*>(args.gated + swizzled_offset(row, head * DELTA_SIZE + 4 * lane_id(), args.capacity)) = outputs;
}

// Up to TAPS - 1 rows before the chunk's first, which its state remembers.
__device__ inline float4 projection_in(const Arguments& args, const Chunk& chunk, int row, int kind, int head) {
  return row >= 0 ? projection(args, chunk.row + row, kind, head) : recall(head_state(args.states, chunk.state, head), kind, chunk.position + row);
}

// A block to a head of a row.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) recur_decoders(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const int row = blockIdx.x / DELTA_HEADS, head = blockIdx.x % DELTA_HEADS;
  if (row >= *args.decoders || args.rows[row].position == NO_POSITION) return;
  const DeltaRows rows = {args.products + u64(row) * PROJECTED, args.aside + row * RATES, args.rows[row].position, 1};
  recur_in_block(head_state(args.states, args.sequences[row].state, head), vectors_of(args), head, rows, args.epsilon, *reinterpret_cast<DeltaScratch<1>*>(ptx::dynamic_shared()),
                 [] { return true; }, [] { __syncthreads(); }, [&](int, uint2 outputs) { store_gated(args, row, head, outputs); });
}

// A warp takes one vector through CONVOLVED_ROWS rows, so that it loads most of them only once.
extern "C" __global__ void __launch_bounds__(32 * WARPS) convolve(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  constexpr int VECTORS = CHANNELS / DELTA_SIZE;
  const int number = blockIdx.x * WARPS + warp_id(), vector = number % VECTORS, first = number / VECTORS * CONVOLVED_ROWS;
  const int kind = min(vector / DELTA_KEY_HEADS, int(VALUE)), head = (vector - kind * DELTA_KEY_HEADS) * (kind == VALUE ? 1 : DELTA_GROUP);
  int ended = 0;
  for (int i = 0; i < args.chunk_count; i += 32) {
    const Chunk* const chunk = args.chunks + i + lane_id();
    ended += __popc(__ballot_sync(ALL_LANES, i + lane_id() < args.chunk_count && chunk->count && chunk->row + chunk->count <= first));
  }
  Convolution convolution(vectors_of(args), kind, head);
#pragma unroll 1
  for (int i = ended; i < args.chunk_count; ++i) {
    const Chunk chunk = args.chunks[i];
    const int begin = max(first - chunk.row, 0), end = min(first + CONVOLVED_ROWS - chunk.row, chunk.count);
    if (begin >= end) return;
    float4 projections[CONVOLVED_ROWS];
#pragma unroll
    for (int j = 0; j < CONVOLVED_ROWS; ++j) projections[j] = projection(args, chunk.row + min(begin + j, end - 1), kind, head);
#pragma unroll
    for (int back = TAPS - 1; back > 0; --back) convolution.push(projection_in(args, chunk, begin - back, kind, head));
#pragma unroll
    for (int j = 0; j < CONVOLVED_ROWS; ++j)
      if (begin + j < end) reinterpret_cast<float4*>(convolved(args, chunk.row + begin + j).channels + vector * DELTA_SIZE)[lane_id()] = convolution(projections[j]);
    if (const int row = chunk.row + begin + lane_id(); kind == VALUE && begin + lane_id() < end)
      convolved(args, row).rates[head] = rates_of(args.aside + row * RATES, vectors_of(args), head);
  }
}

constexpr int SCANNING_THREADS = 4 * SCANNED_COLUMNS;

struct StagedRow {
  float4 query[DELTA_SIZE / 4], key[DELTA_SIZE / 4];
  alignas(16) float values[SCANNED_COLUMNS];
  Rates rates;
};
static_assert(2 * STAGED_ROWS * sizeof(StagedRow) == SCAN_SHARED_BYTES && SCANNING_THREADS > 3 * 32);

// Takes some columns through the rows [begin, end). While it works on STAGED_ROWS of them, the next are on their way.
__device__ inline void scan_rows(const Arguments& args, Columns<2>& columns, int head, int begin, int end) {
  auto& stages = *reinterpret_cast<StagedRow(*)[2][STAGED_ROWS]>(ptx::dynamic_shared());
  // A thread copies the same 16 bytes of every row.
  constexpr int QUADS = DELTA_SIZE / 4, PIECES = sizeof(StagedRow) / 16;
  const int piece = threadIdx.x, kind = min(piece / QUADS, int(VALUE)), first_column = columns.first / SCANNED_COLUMNS * SCANNED_COLUMNS;
  const int source = piece == PIECES - 1 ? CHANNELS + 4 * head : channel_of(kind, head) + 4 * (piece - kind * QUADS) + (kind == VALUE ? first_column : 0);
  const auto ask_for = [&](int first, int stage) {
#pragma unroll 4
    for (int i = 0; piece < PIECES && i < min(STAGED_ROWS, end - first); ++i)
      ptx::copy_async(ptx::shared_address(&stages[stage][i]) + 16 * piece, reinterpret_cast<const float*>(&convolved(args, first + i)) + source);
  };
  __syncthreads();
  ask_for(begin, 0);
#pragma unroll 1
  for (int first = begin, stage = 0; first < end; first += STAGED_ROWS, stage ^= 1) {
    ptx::wait_copies(), __syncthreads();
    ask_for(first + STAGED_ROWS, stage ^ 1);
    const auto& rows = stages[stage];
    const int last = min(STAGED_ROWS, end - first) - 1, own = columns.first % SCANNED_COLUMNS;
    float outputs[2];
    const auto store = [&](int i) {
      if (lane_id() % 8 == 0) *reinterpret_cast<float2*>(convolved(args, first + i).channels + channel_of(VALUE, head) + columns.first) = make_float2(outputs[0], outputs[1]);
    };
    columns.write(rows[0].key, rows[0].values + own, rows[0].rates);
#pragma unroll 3
    for (int i = 0; i < last; ++i) columns.read_and_write(rows[i].query, outputs, rows[i + 1].key, rows[i + 1].values + own, rows[i + 1].rates), store(i);
    columns.read(rows[last].query, outputs), store(last);
  }
}

// A block to SCANNED_COLUMNS of a head of a chunk, so that a single prompt fills the card.
extern "C" __global__ void __launch_bounds__(SCANNING_THREADS) scan(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  constexpr int PARTS = DELTA_SIZE / SCANNED_COLUMNS;
  const Chunk chunk = args.chunks[blockIdx.x / (PARTS * DELTA_HEADS)];
  const int head = blockIdx.x / PARTS % DELTA_HEADS, part = blockIdx.x % PARTS;
  if (chunk.count == 0) return;
  Columns<2> columns(head_state(args.states, chunk.state, head), part * SCANNED_COLUMNS + threadIdx.x / 8 * 2, chunk.position);
#pragma unroll 1
  for (int done = 0; done < chunk.count;) {
    const bool saves = done < chunk.saved_rows;
    const int end = saves ? chunk.saved_rows : chunk.count;
    scan_rows(args, columns, head, chunk.row + done, chunk.row + end);
    HeadState& target = head_state(args.states, saves ? chunk.snapshot : chunk.state, head);
    columns.store(target);
    if (part == 0 && warp_id() <= VALUE)
#pragma unroll
      for (int back = TAPS; back > 0; --back) past_of(target, warp_id(), chunk.position + end - back) = projection_in(args, chunk, end - back, warp_id(), head);
    if (part == 0 && threadIdx.x == 0) target.taken = chunk.position + end;
    done = end;
  }
}

// A warp to a head of a prompt's row.
extern "C" __global__ void __launch_bounds__(32 * WARPS) gate_outputs(const __grid_constant__ Arguments args) {
  ptx::follow_previous();
  const int number = blockIdx.x * WARPS + warp_id(), row = number / DELTA_HEADS, head = number % DELTA_HEADS;
  if (row >= args.row_count) return;
  const float4 outputs = own_quad(convolved(args, row).channels + channel_of(VALUE, head)), gates = projection(args, row, OUTPUT_GATE, head);
  if (row < *args.decoders || args.rows[row].position == NO_POSITION) return;
  store_gated(args, row, head, gated_outputs(outputs, __ldg(&vectors_of(args).gains[lane_id()]), gates, args.epsilon));
}
